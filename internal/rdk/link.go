//go:build cgo

package rdk

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/confluentinc/confluent-kafka-go/v2/kafka"

	"github.com/millrace/millrace"
)

// causeLifetime is how long a connection error still explains a timeout.
// librdkafka repeats a lasting one every 30 s.
const causeLifetime = 45 * time.Second

// Link does what every librdkafka handle needs done beside its work: it passes
// logs on, answers requests for an OAuth token, and remembers why connections
// fail, which librdkafka tells only in passing.
type Link struct {
	// Log is never nil.
	Log *slog.Logger

	brokers string
	sasl    *millrace.SASL
	handle  kafka.Handle

	ctx   context.Context
	stop  context.CancelFunc
	tasks sync.WaitGroup

	// connected is false during the first connection, whose failure is the
	// caller's to report.
	connected atomic.Bool

	mu      sync.Mutex
	cause   error
	causeAt time.Time
	token   error // why the last token could not be had
	fatal   error
}

// Logger returns the Cluster's logger, or one that is silent.
func Logger(cluster millrace.Cluster) *slog.Logger {
	return cmp.Or(cluster.Logger, slog.New(slog.DiscardHandler))
}

// newLink returns a Link, and the properties to create its handle with.
func (c *Config) newLink() (*Link, kafka.ConfigMap) {
	l := &Link{Log: Logger(c.cluster), brokers: c.Get("bootstrap.servers")}
	if c.cluster.SASL != nil {
		l.sasl = new(*c.cluster.SASL)
	}
	l.ctx, l.stop = context.WithCancel(context.Background())

	// Left alone, librdkafka writes to standard error.
	m := c.configMap()
	m["log.queue"] = true
	if c.cluster.Logger == nil {
		m["log_level"] = 0
		delete(m, "debug")
		return l, m
	}
	logs := make(chan kafka.LogEvent, 64)
	m["go.logs.channel.enable"], m["go.logs.channel"] = true, logs
	l.tasks.Go(func() {
		for {
			select {
			case entry := <-logs:
				l.log(entry)
			case <-l.ctx.Done():
				return
			}
		}
	})
	return l, m
}

func (l *Link) log(entry kafka.LogEvent) {
	level := slog.LevelDebug
	// FAIL comes again as an event. CONFWARN is about properties meant for the
	// other kinds of client that share the Cluster. GETPID is a routine retry.
	if entry.Level <= 4 && !slices.Contains([]string{"FAIL", "CONFWARN", "GETPID"}, entry.Tag) && l.connected.Load() {
		level = slog.LevelWarn
	}
	l.Log.Log(l.ctx, level, "librdkafka", "tag", entry.Tag, "client", entry.Name, "text", entry.Message)
}

// Observe takes note of a client error or a request for a token, and ignores
// other events. A Client calls it itself; a Consumer's owner must pass it every
// event that is not a message.
func (l *Link) Observe(event kafka.Event) {
	switch event := event.(type) {
	case kafka.OAuthBearerTokenRefresh:
		if l.sasl != nil && l.sasl.Token != nil && l.ctx.Err() == nil {
			l.tasks.Go(l.refreshToken)
		}
	case kafka.Error:
		l.note(event)
	}
}

func (l *Link) note(event kafka.Error) {
	level := slog.LevelDebug
	if l.connected.Load() && event.Code() != kafka.ErrAllBrokersDown {
		level = slog.LevelWarn
	}
	l.Log.Log(l.ctx, level, "kafka client error", "error", event)

	l.mu.Lock()
	defer l.mu.Unlock()
	switch code := event.Code(); {
	case event.IsFatal():
		l.fatal = cmp.Or[error](l.fatal, event)
	case code == kafka.ErrAuthentication || code == kafka.ErrSsl:
		l.cause, l.causeAt = cmp.Or(l.token, denial(event)), time.Now()
	case code == kafka.ErrTransport || code == kafka.ErrResolve:
		// A refused login is followed by a plain disconnection, which says less.
		if !isDenial(l.cause) || time.Since(l.causeAt) > causeLifetime {
			l.cause, l.causeAt = event, time.Now()
		}
	}
}

func denial(event kafka.Error) error {
	hint := "check the user name, password and mechanism in Cluster.SASL"
	if event.Code() == kafka.ErrSsl {
		hint = "check that the port speaks TLS"
		if strings.Contains(event.Error(), "verify failed") {
			hint = "the broker's certificate is not trusted or is for another host; name its authority in TLS.CAFile"
		}
	}
	return fmt.Errorf("%w (%s): %w", millrace.ErrAuthentication, hint, event)
}

func (l *Link) refreshToken() {
	ctx, cancel := context.WithTimeout(l.ctx, 30*time.Second)
	defer cancel()
	token, expires, err := l.sasl.Token(ctx)
	if err == nil {
		err = l.handle.SetOAuthBearerToken(kafka.OAuthBearerToken{
			TokenValue: string(token),
			Expiration: expires,
			Principal:  cmp.Or(l.sasl.Username, "millrace"),
			Extensions: l.sasl.Extensions,
		})
		// librdkafka quotes as much of a malformed token as fits its message.
		if err != nil && strings.Contains(err.Error(), "values must only consist") {
			err = errors.New("the token, or a value of SASL.Extensions, holds something other than visible ASCII and white space")
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.token = nil
	if err != nil {
		l.token = fmt.Errorf("%w: SASL.Token: %w", millrace.ErrAuthentication, err)
		// This raises an error event, and makes librdkafka ask again in 10 s.
		_ = l.handle.SetOAuthBearerTokenFailure(cmp.Or(err.Error(), "failed"))
	}
}

// Fatal returns the error that finished the handle for good, or nil.
func (l *Link) Fatal() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.fatal
}

// lastCause returns the latest specific connection error, if it is recent.
func (l *Link) lastCause() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if time.Since(l.causeAt) > causeLifetime {
		return nil
	}
	return l.cause
}

// Release stops the Link's goroutines. Close does it; call it directly only to
// abandon a handle that cannot be closed.
func (l *Link) Release() {
	l.stop()
	l.tasks.Wait()
}
