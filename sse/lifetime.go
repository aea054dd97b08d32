package sse

import (
	"context"
	"errors"
	"time"
)

var errDrainTimeout = errors.New("the drain ran out of time (Source.DrainTimeout)")

// A lifetime holds the two contexts of one Run.
type lifetime struct {
	read context.Context // ends when Run is cancelled, or must stop reading
	work context.Context // ends DrainTimeout later

	stopReading context.CancelFunc
	stopWork    context.CancelCauseFunc
	ended       chan struct{}
}

type lifetimeKey struct{}

func newLifetime(ctx context.Context, drain time.Duration) *lifetime {
	l := &lifetime{ended: make(chan struct{})}
	l.read, l.stopReading = context.WithCancel(ctx)
	l.work, l.stopWork = context.WithCancelCause(context.WithValue(context.WithoutCancel(ctx), lifetimeKey{}, l))
	go func() {
		defer close(l.ended)
		<-l.read.Done()
		if sleep(l.work, drain) {
			l.stopWork(errDrainTimeout)
		}
	}()
	return l
}

func (l *lifetime) end() {
	l.stopReading()
	l.stopWork(nil)
	<-l.ended
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-ctx.Done():
		return false
	}
}
