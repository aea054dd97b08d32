package kafkatest

import (
	"context"
	"fmt"
	"time"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/internal/peek"
)

// timeout bounds a call to the broker, which only an outage can use up.
const timeout = 20 * time.Second

// Send writes messages as the Java client would, for the code under test to read.
func (b *Broker) Send(messages ...millrace.Message) error {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return wrap(peek.Send(ctx, b.Cluster(), messages...))
}

// Messages returns what a read-committed consumer would find in the topic now,
// in order of partition and then offset.
func (b *Broker) Messages(topic string) ([]millrace.Message, error) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	messages, err := peek.Messages(ctx, b.Cluster(), topic)
	return messages, wrap(err)
}

func wrap(err error) error {
	if err != nil {
		return fmt.Errorf("kafkatest: %w", err)
	}
	return nil
}
