package sse

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/millrace/millrace"
)

// A committer gets batches into the Sink, each exactly once.
type committer struct {
	reader  *reader
	sink    Sink
	stats   *counters
	backoff millrace.Backoff
	mapped  bool // a batch's events hold their own Data

	last    checkpoint // the one that the Sink holds
	started bool       // it holds one; only the reader's goroutine uses this
}

// resume opens the Sink, and moves the cursor to the stored position.
func (c *committer) resume(ctx context.Context) error {
	stored, err := c.open(ctx)
	if err != nil || stored.Sequence == 0 {
		return err
	}
	if err := c.reader.cursor.UnmarshalJSON(stored.Position); err != nil {
		return fmt.Errorf("the checkpoint's position: %w", err)
	}
	c.last, c.started = stored, true
	c.reader.Logger.Info("resuming from the checkpoint", "feed", c.reader.name, "sequence", stored.Sequence)
	return nil
}

func (c *committer) open(ctx context.Context) (checkpoint, error) {
	data, err := c.sink.Open(ctx)
	if err != nil {
		return checkpoint{}, err
	}
	return parseCheckpoint(data, c.last)
}

// commit stores b and the position after it, less what OnReject passes over.
func (c *committer) commit(ctx context.Context, b *batch, position []byte) error {
	if len(b.messages) == 0 && bytes.Equal(position, c.last.Position) {
		return nil
	}
	for {
		err := c.store(ctx, b.messages, position)
		refused, ok := errors.AsType[*millrace.RefusedError](err)
		if !ok || refused.Index < 0 || refused.Index >= len(b.messages) {
			return err
		}
		if err := c.reader.reject(ctx, c.event(b, refused.Index), refused.Err); err != nil {
			// Stop exactly at the culprit. One before it may be refused in turn.
			if position, ok := c.positionBefore(b, refused.Index); ok {
				b.messages = b.messages[:refused.Index]
				if earlier := c.commit(ctx, b, position); earlier != nil {
					return earlier
				}
			}
			return err
		}
		b.remove(refused.Index)
		c.stats.pending.Add(-1)
	}
}

func (c *committer) event(b *batch, i int) Event {
	e := b.events[i]
	if !c.mapped {
		e.Key, e.Data = string(b.messages[i].Key), string(b.messages[i].Value)
	}
	return e
}

// positionBefore works out the position between a batch's first n events and
// the rest, by walking a new cursor over them from the last checkpoint.
func (c *committer) positionBefore(b *batch, n int) (position []byte, ok bool) {
	cursor, err := c.reader.newCursor()
	if n == 0 || err != nil || cursor.UnmarshalJSON(c.last.Position) != nil {
		return nil, false
	}
	for i := range n {
		if verdict, _ := cursor.Inspect(new(c.event(b, i))); verdict != Deliver {
			return nil, false
		}
		cursor.Advance()
	}
	position, err = cursor.MarshalJSON()
	return position, err == nil
}

// store makes one commit, however long Kafka is away.
func (c *committer) store(ctx context.Context, messages []millrace.Message, position []byte) error {
	next := c.last
	next.Sequence++
	next.Position, next.Empty = position, next.Empty && len(messages) == 0
	data, err := json.Marshal(next)
	if err != nil {
		return err
	}

	outage := millrace.ErrUnavailable // the Sink's last error that was not of ctx's making
	err = c.commitOrComplain(ctx, messages, data)
	for failures := 1; err != nil; failures++ {
		_, refused := errors.AsType[*millrace.RefusedError](err)
		if ctx.Err() != nil {
			return fmt.Errorf("%w with %d events read and not known to be stored; the next start gets those that are missing "+
				"if the feed can replay, and otherwise they are lost: %w", context.Cause(ctx), c.stats.pending.Load(), outage)
		}
		if refused || !errors.Is(err, millrace.ErrUnavailable) {
			return err
		}
		outage = err
		pause := c.backoff.Delay(failures)
		c.stats.retries.Add(1)
		c.reader.report(fmt.Errorf("sse: storing in %q: %w", next.Topic, err), "retry_in", pause)
		if sleep(ctx, pause) {
			err = c.settle(ctx, messages, data)
		}
	}

	c.last = next
	c.stats.written.Add(int64(len(messages)))
	c.stats.pending.Add(-int64(len(messages)))
	c.stats.lastProgress.Store(new(time.Now()))
	return nil
}

// commitOrComplain reports a commit that is slow, since a Sink may go on trying
// for a minute before it admits to an outage.
func (c *committer) commitOrComplain(ctx context.Context, messages []millrace.Message, data []byte) error {
	const slow = 5 * time.Second
	reported := make(chan struct{})
	timer := time.AfterFunc(slow, func() {
		defer close(reported)
		c.reader.report(fmt.Errorf("sse: storing in %q: a commit has waited for %v, so Kafka may be %w", c.last.Topic, slow, millrace.ErrUnavailable))
	})
	defer func() {
		if !timer.Stop() {
			<-reported
		}
	}()
	return c.sink.Commit(ctx, messages, data)
}

// settle finds out whether a failed commit landed after all, and if not, makes
// it again.
func (c *committer) settle(ctx context.Context, messages []millrace.Message, data []byte) error {
	stored, err := c.open(ctx)
	switch {
	case err != nil:
		return err
	case stored.Sequence == c.last.Sequence+1:
		return nil
	case stored.Sequence == c.last.Sequence:
		return c.sink.Commit(ctx, messages, data)
	}
	return fmt.Errorf("the stored checkpoint is number %d, but this bridge last wrote number %d: "+
		"something else has written or removed it; start again to resume from what is stored", stored.Sequence, c.last.Sequence)
}
