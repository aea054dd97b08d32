package sse

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/millrace/millrace"
)

// Sender is what [Forward] needs of a producer. A *producer.Producer is one.
type Sender interface {
	// SendAsync queues a message, and calls done once with the outcome,
	// unless it returns an error.
	SendAsync(ctx context.Context, m millrace.Message, done func(millrace.Message, error)) error

	// Flush returns once done has been called for every earlier message.
	Flush(ctx context.Context) error
}

// Forward returns a Handler that sends each event's data to a topic, under the
// event's Key if it has one. The Handler serves one Run at a time.
//
// A failed send ends Run at once, with that event's id in the error; later
// events may have been written by then. Run waits for Kafka's answers before it
// reconnects or returns, so nil means that every event is stored. What the feed
// sends while the program is down is lost: a [Bridge] has no such hole.
func Forward(to Sender, topic string) Handler {
	var failed atomic.Pointer[error]
	failure := func(id string, err error) error {
		return fmt.Errorf("forwarding the event with id %.300q to %q: %w", id, topic, err)
	}
	return Handler{
		OnMessage: func(ctx context.Context, e Event) error {
			if err := failed.Load(); err != nil {
				return *err
			}
			m := millrace.Message{Topic: topic, Value: []byte(e.Data)}
			if e.Key != "" {
				m.Key = []byte(e.Key)
			}
			id := e.ID
			err := to.SendAsync(ctx, m, func(_ millrace.Message, err error) {
				if err == nil {
					return
				}
				failed.CompareAndSwap(nil, new(failure(id, err)))
				if life, ok := ctx.Value(lifetimeKey{}).(*lifetime); ok {
					life.stopReading() // the next event may be long in coming
				}
			})
			if err != nil {
				return failure(id, err)
			}
			return nil
		},
		OnClose: func(ctx context.Context) error {
			flushErr := to.Flush(ctx)
			if err := failed.Swap(nil); err != nil {
				return *err
			}
			if flushErr != nil {
				return fmt.Errorf("forwarding to %q: %w", topic, flushErr)
			}
			return nil
		},
	}
}
