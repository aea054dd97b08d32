//go:build cgo

package rdk

import (
	"context"

	"github.com/confluentinc/confluent-kafka-go/v2/kafka"
)

// Consumer is a librdkafka consumer with its Link. One goroutine must own Poll
// and Close, since a call that overlaps Close crashes the process, and must
// pass each event that is not a message to Observe.
type Consumer struct {
	*Link
	*kafka.Consumer
}

// Consumer creates a Consumer without waiting for a connection.
func (c *Config) Consumer() (*Consumer, error) {
	c.Force("allow.auto.create.topics", "false")
	if c.err != nil {
		return nil, c.err
	}
	link, m := c.newLink()
	consumer, err := kafka.NewConsumer(&m)
	if err != nil {
		link.Release()
		return nil, err
	}
	link.handle = consumer
	link.connected.Store(true)
	return &Consumer{Link: link, Consumer: consumer}, nil
}

// Close leaves the group and frees the consumer. It has no deadline, and after
// a fatal error it may never return: call only Release then.
func (c *Consumer) Close() error {
	c.Release()
	return c.Consumer.Close()
}

// Offsets gives the input positions to commit with a transaction's output.
type Offsets func() ([]kafka.TopicPartition, *kafka.ConsumerGroupMetadata, error)

type offsetsKey struct{}

// WithOffsets makes producer.Transactional.Do, given the returned context, call
// offsets once its function has succeeded, and add the result to the
// transaction. It keeps the binding's types out of that package's API.
func WithOffsets(ctx context.Context, offsets Offsets) context.Context {
	return context.WithValue(ctx, offsetsKey{}, offsets)
}

// TakeOffsets returns what WithOffsets put in ctx, or nil, and a context
// without it, so that a transaction started inside another cannot commit them.
func TakeOffsets(ctx context.Context) (context.Context, Offsets) {
	offsets, _ := ctx.Value(offsetsKey{}).(Offsets)
	if offsets != nil {
		ctx = WithOffsets(ctx, nil)
	}
	return ctx, offsets
}
