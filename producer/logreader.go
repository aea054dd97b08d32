package producer

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/confluentinc/confluent-kafka-go/v2/kafka"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/internal/rdk"
)

// logReader follows the checkpoint topic from its start.
type logReader struct {
	log        *checkpointLog
	consumer   *rdk.Consumer
	position   int64
	end        int64 // of the log, when the reader was made
	owner      string
	checkpoint *millrace.Message
}

func (l *checkpointLog) newReader(ctx context.Context, isolation string) (*logReader, error) {
	config := rdk.NewConfig(*l.cluster)
	for name, value := range map[string]string{
		// The binding demands a group. The reader never joins or commits to it.
		"group.id": "millrace", "group.instance.id": "", "enable.auto.commit": "false",
		"isolation.level": isolation, "enable.partition.eof": "true", "auto.offset.reset": "earliest",
		"fetch.wait.max.ms": "50", "fetch.min.bytes": "1", "fetch.error.backoff.ms": "50",
		"fetch.queue.backoff.ms": "10", "queued.max.messages.kbytes": "4096",
	} {
		config.Force(name, value)
	}
	consumer, err := config.Consumer()
	if err != nil {
		return nil, err
	}
	r := &logReader{log: l, consumer: consumer}
	// Asked for "the beginning", librdkafka would wait half a second first.
	if err = r.findBounds(ctx); err == nil {
		err = consumer.Assign([]kafka.TopicPartition{{Topic: &l.topic, Offset: kafka.Offset(r.position)}})
	}
	if err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

// findBounds asks the leader where the log starts and ends.
func (r *logReader) findBounds(ctx context.Context) error {
	for failures := 1; ; failures++ {
		// The first poll is what fetches an OAuth token.
		_, err := r.poll(0)
		if err != nil {
			return err
		}
		wait := rdk.Millis(ctx, time.Duration(min(failures, 3))*time.Second)
		r.position, r.end, err = r.consumer.QueryWatermarkOffsets(r.log.topic, 0, wait)
		if err = r.consumer.Explain(err); err == nil {
			return nil
		}
		if errors.Is(err, millrace.ErrNotAuthorized) || rdk.Pause(ctx, failures) != nil {
			return fmt.Errorf("reading %q: %w", r.log.topic, err)
		}
	}
}

func (r *logReader) readTo(ctx context.Context, end int64) error {
	for r.position < end {
		if err := ctx.Err(); err != nil {
			return r.consumer.Explain(err)
		}
		if _, err := r.poll(100); err != nil {
			return err
		}
	}
	return nil
}

// catchUp takes in what has been fetched so far, and checks the owner.
func (r *logReader) catchUp() (err error) {
	for more := true; more; {
		if more, err = r.poll(0); err != nil {
			return err
		}
	}
	switch r.owner {
	case r.log.token:
		return nil
	case "":
		return fmt.Errorf("%w: this instance's owner token is gone from %q, so the topic was deleted or emptied; restart to begin without a checkpoint", errFormat, r.log.topic)
	}
	return millrace.ErrSuperseded
}

// poll takes in one event, and reports whether there was one.
func (r *logReader) poll(waitMillis int) (bool, error) {
	switch event := r.consumer.Poll(waitMillis).(type) {
	case nil:
		return false, nil
	case *kafka.Message:
		if event.TopicPartition.Error != nil {
			return true, r.consumer.Explain(event.TopicPartition.Error)
		}
		m := rdk.FromKafka(event)
		r.position = m.Offset + 1
		switch string(m.Key) {
		case ownerKey + r.log.name:
			r.owner = string(m.Value)
		case checkpointKey + r.log.name:
			r.checkpoint = &m
		}
	case kafka.PartitionEOF:
		r.position = int64(event.Offset)
	default:
		if cause, ok := event.(kafka.Error); ok && cause.Code() == kafka.ErrGroupAuthorizationFailed {
			break // the unused group
		} else if ok && cause.Code() == kafka.ErrTopicAuthorizationFailed {
			return true, fmt.Errorf("reading %q: %w", r.log.topic, r.consumer.Explain(cause))
		}
		r.consumer.Observe(event)
	}
	return true, nil
}

func (r *logReader) close() { r.log.closing.Go(func() { _ = r.consumer.Close() }) }
