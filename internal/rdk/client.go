//go:build cgo

package rdk

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/confluentinc/confluent-kafka-go/v2/kafka"

	"github.com/millrace/millrace"
)

// ConnectTimeout bounds the first connection to a cluster.
const ConnectTimeout = 8 * time.Second

// reportBatch is the most delivery reports that are handed over at once.
const reportBatch = 1024

// Client is a librdkafka producer whose events are always read, with the admin
// calls on the same connections. A standalone admin client would never read
// its events, and so never learn of a wrong password or an expired token.
//
// Its methods are safe for concurrent use, except that a call which overlaps
// Close crashes the process.
type Client struct {
	*Link
	Producer *kafka.Producer
	Admin    *kafka.AdminClient

	drained   chan struct{}
	hurried   atomic.Bool
	lastTopic atomic.Pointer[string] // a name that has passed CheckTopic
}

// Client creates a Client without waiting for a connection. One goroutine
// calls onReports with delivery reports; it must not keep the slice.
func (c *Config) Client(onReports func([]*kafka.Message)) (*Client, error) {
	if c.err != nil {
		return nil, c.err
	}
	link, m := c.newLink()
	// The stock channels take 24 MB, and stock reports copy each record back.
	m["go.events.channel.size"], m["go.produce.channel.size"] = reportBatch, 0
	m["go.delivery.report.fields"] = "none"
	producer, err := kafka.NewProducer(&m)
	if err != nil {
		link.Release()
		return nil, err
	}
	link.handle = producer
	client := &Client{Link: link, Producer: producer, drained: make(chan struct{})}
	go client.drain(onReports)
	if client.Admin, err = kafka.NewAdminClientFromProducer(producer); err != nil {
		client.Close()
		return nil, err
	}
	return client, nil
}

// drain ends when the Link is released, so that Close never frees the handle
// under onReports or under a token refresh that an event started.
func (c *Client) drain(onReports func([]*kafka.Message)) {
	defer close(c.drained)
	events := c.Producer.Events()
	var reports []*kafka.Message
	for {
		select {
		case <-c.ctx.Done():
			return
		case event := <-events:
			for more := len(events); ; more-- {
				if report, ok := event.(*kafka.Message); ok {
					reports = append(reports, report)
				} else {
					c.Observe(event)
				}
				if more == 0 {
					break
				}
				event = <-events
			}
		}
		if len(reports) > 0 {
			onReports(reports)
			clear(reports)
			reports = reports[:0]
		}
	}
}

// NewAdmin returns a connected Client for admin calls, none of which can
// create a topic by asking about it.
func NewAdmin(ctx context.Context, cluster millrace.Cluster) (*Client, error) {
	config := NewConfig(cluster)
	config.Force("allow.auto.create.topics", "false")
	config.Force("enable.idempotence", "false")
	client, err := config.Client(nil)
	if err != nil {
		return nil, err
	}
	if err := client.Connect(ctx); err != nil {
		client.Close()
		return nil, err
	}
	return client, nil
}

// Connect waits for a broker to answer, for at most ConnectTimeout. A refused
// login or handshake ends the wait at once.
func (c *Client) Connect(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, ConnectTimeout)
	defer cancel()
	for failures := 1; ; failures++ {
		// A try cannot be cut short, so the first ones are brief.
		try, cancel := context.WithTimeout(ctx, time.Duration(min(failures, 10))*150*time.Millisecond)
		_, err := c.Brokers(try)
		cancel()
		if err == nil {
			c.connected.Store(true)
			return nil
		}
		switch err := Pause(ctx, failures); {
		case isDenial(c.lastCause()):
			return fmt.Errorf("connecting to Kafka at %s: %w", c.brokers, c.lastCause())
		case errors.Is(err, context.Canceled):
			return err
		case err != nil:
			return c.Explain(kafka.NewError(kafka.ErrTimedOut, "no broker answered (check the address, and that Kafka is running)", false))
		}
	}
}

// Pause waits between two tries of a request to Kafka, or until ctx ends.
func Pause(ctx context.Context, failures int) error {
	select {
	case <-ctx.Done():
	case <-time.After(millrace.Backoff{Min: 20 * time.Millisecond, Max: 500 * time.Millisecond}.Delay(failures)):
	}
	return ctx.Err()
}

// Metadata asks a broker about one topic, or about all if topic is "", and
// refreshes the client's view of leaders. It cannot be cancelled, and ends
// within 5 s or at ctx's deadline. The error is already explained.
func (c *Client) Metadata(ctx context.Context, topic string) (*kafka.Metadata, error) {
	if err := ctx.Err(); err != nil {
		return nil, c.Explain(err)
	}
	var name *string
	if topic != "" {
		if err := CheckTopic(topic); err != nil {
			return nil, err
		}
		name = &topic
	}
	metadata, err := c.Producer.GetMetadata(name, name == nil, Millis(ctx, 5*time.Second))
	return metadata, c.Explain(err)
}

// Brokers returns the live brokers, of which there is at least one. Like
// Metadata it cannot be cancelled, and its error is already explained.
//
// Never use Admin.DescribeCluster for this. A broker that is fenced lists no
// brokers, and that call then aborts the process.
func (c *Client) Brokers(ctx context.Context) ([]kafka.BrokerMetadata, error) {
	metadata, err := c.Producer.GetMetadata(nil, false, Millis(ctx, 5*time.Second))
	if err == nil && len(metadata.Brokers) == 0 {
		err = kafka.NewError(kafka.ErrPartial, "the cluster lists no live broker", false)
	}
	if err != nil {
		return nil, c.Explain(err)
	}
	return metadata.Brokers, nil
}

// Millis returns the timeout for a librdkafka call that takes no context:
// limit, or less if ctx's deadline is nearer.
func Millis(ctx context.Context, limit time.Duration) int {
	if deadline, ok := ctx.Deadline(); ok {
		limit = min(limit, time.Until(deadline))
	}
	return max(1, int(limit.Milliseconds()))
}

// Setting returns one setting of a topic or broker. The error is already explained.
func (c *Client) Setting(ctx context.Context, kind kafka.ResourceType, resource, name string) (string, error) {
	results, err := c.Admin.DescribeConfigs(ctx, []kafka.ConfigResource{{Type: kind, Name: resource}})
	if err != nil || len(results) == 0 {
		return "", c.Explain(err)
	}
	return results[0].Config[name].Value, c.Explain(results[0].Error)
}

// Hurry sends lingering records now, and returns within a few milliseconds.
func (c *Client) Hurry() {
	c.Producer.Flush(5)
	c.hurried.Store(true)
}

// Close frees the client and ends its goroutines. Queued records are dropped
// without reports.
func (c *Client) Close() {
	if c.hurried.Load() {
		// The binding's Flush leaves a goroutine inside librdkafka for a few
		// milliseconds more, and gives no way to wait for it.
		time.Sleep(250 * time.Millisecond)
	}
	c.stop()
	<-c.drained
	c.Release()
	c.Producer.Close()
}
