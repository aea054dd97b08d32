package kafkatest

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/internal/peek"
)

// timeout bounds a call to the broker.
const timeout = 20 * time.Second

// Send writes messages as the Java client would, for the code under test to read.
func (b *Broker) Send(messages ...millrace.Message) error {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return b.explain(peek.Send(ctx, b.Cluster(), messages...))
}

// Messages returns what a read-committed consumer would find in the topic now,
// in order of partition and then offset.
func (b *Broker) Messages(topic string) ([]millrace.Message, error) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	messages, err := peek.Messages(ctx, b.Cluster(), topic)
	return messages, b.explain(err)
}

// Unread counts the topic's records that the group has yet to commit. It
// leaves out transaction markers, so a test can wait for it to reach zero.
func (b *Broker) Unread(group, topic string) (int, error) {
	messages, err := b.Messages(topic)
	var commits map[int32]kfake.GroupCommit
	if info := b.fake.GroupInfo(group); info != nil {
		commits = info.Commits[topic]
	}
	unread := 0
	for _, m := range messages {
		if m.Offset >= commits[m.Partition].Offset {
			unread++
		}
	}
	return unread, err
}

func (b *Broker) explain(err error) error {
	switch {
	case err == nil:
		return nil
	case b.gate.isShut():
		return errors.New("kafkatest: the broker is closed, or in an Outage; end that first")
	}
	return fmt.Errorf("kafkatest: %w", err)
}
