package producer

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/confluentinc/confluent-kafka-go/v2/kafka"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/internal/rdk"
)

// Errors to test for with [errors.Is], beside those of package millrace.
var (
	// ErrOutcomeUnknown marks a record or a transaction that may have been
	// written all the same, as after a timeout. Sending it again may repeat it.
	// An error without this mark means that it was not written.
	ErrOutcomeUnknown = errors.New("outcome unknown")

	// ErrBufferFull means that no room came free within Options.BufferTimeout.
	ErrBufferFull = errors.New("buffer full")

	// ErrClosed means that the producer was closed.
	ErrClosed = errors.New("closed")

	// ErrFatal means that the producer can write no more. Every later call
	// fails with the same cause. Close it, and create another.
	ErrFatal = errors.New("the producer has failed for good")

	// ErrFenced is the fatal error of a transactional producer whose id was
	// taken by a newer one, or whose transaction outlived its timeout.
	// Kafka reports the two alike. A [Checkpointed] tells them apart, and returns
	// millrace.ErrSuperseded for the first.
	ErrFenced = errors.New("fenced by a newer producer with the same id, or by the transaction timeout")
)

// refusal reports whether Kafka or the client turned a record down for what it
// is, so that sending it again cannot help.
func refusal(err error) bool {
	switch rdk.Code(err) {
	case kafka.ErrMsgSizeTooLarge, kafka.ErrRecordListTooLarge, kafka.ErrInvalidTimestamp,
		kafka.ErrInvalidRecord, kafka.ErrInvalidMsg, kafka.ErrUnknownPartition, kafka.ErrInvalidArg,
		kafka.ErrTopicException, kafka.ErrPolicyViolation:
		return true
	}
	return false
}

// unsupported reports whether Kafka turned a record down for the producer's
// settings, so that no record can pass.
func unsupported(err error) bool {
	switch rdk.Code(err) {
	case kafka.ErrUnsupportedCompressionType, kafka.ErrUnsupportedForMessageFormat, kafka.ErrInvalidRequiredAcks:
		return true
	}
	return false
}

// purged reports whether a record failed only because something else had.
func purged(err error) bool {
	code := rdk.Code(err)
	return code == kafka.ErrPurgeQueue || code == kafka.ErrPurgeInflight
}

// fatal returns why the producer is finished, or nil. The error of a failed
// record or call does not tell.
func (p *Producer) fatal() error {
	cause := p.client.Producer.GetFatalError()
	switch rdk.Code(cause) {
	case kafka.ErrNoError:
		return nil
	case kafka.ErrFenced, kafka.ErrProducerFenced, kafka.ErrInvalidProducerEpoch:
		return fmt.Errorf("%w: %w: %w", ErrFatal, ErrFenced, cause)
	}
	return fmt.Errorf("%w: %w", ErrFatal, p.client.Explain(cause))
}

// explainReport turns a failed delivery report into the record's outcome.
func (p *Producer) explainReport(report kafka.TopicPartition) error {
	topic, err := *report.Topic, p.client.Explain(report.Error)
	switch code := rdk.Code(err); {
	case errors.Is(err, millrace.ErrTooLarge):
		err = fmt.Errorf("%w: the record or its batch is over the topic's max.message.bytes; raise that, or lower Options.BatchBytes (%d) below it", err, p.batchBytes)
	case code == kafka.ErrInvalidTimestamp:
		err = fmt.Errorf("%w: a Message.Time in its batch is further from the broker's clock than the topic's message.timestamp settings allow", err)
	case code == kafka.ErrInvalidRecord:
		err = fmt.Errorf("%w: a record in its batch does not suit the topic, such as one without a key for a compacted topic", err)
	case code == kafka.ErrUnsupportedCompressionType:
		err = fmt.Errorf("%w: choose another Options.Compression", err)
	case refusal(err), unsupported(err), errors.Is(err, millrace.ErrUnknownTopic), errors.Is(err, millrace.ErrNotAuthorized):
	default:
		// Even a record that is purged from the queue may have been waiting
		// there for a retry, after a first try that reached the log.
		if fatal := p.fatal(); fatal != nil {
			err = fatal
		} else if purged(err) {
			err = fmt.Errorf("given up before Kafka answered: %w", err)
		} else if cause := p.replicaShortage(topic, report.Partition); cause != "" {
			err = fmt.Errorf("%w; %s", err, cause)
		}
		err = fmt.Errorf("%w: %w", ErrOutcomeUnknown, err)
	}
	return sendError(topic, err)
}

func sendError(topic string, err error) error {
	return fmt.Errorf("producer: sending to %.260q: %w", topic, err)
}

// diagnosis is what one look at a topic found, by partition.
type diagnosis struct {
	at     time.Time
	causes map[int32]string
}

// replicaShortage says whether a partition has too few in-sync replicas, which
// librdkafka reports as a bare timeout. Only the goroutine that reads reports
// calls it, and it asks the cluster seldom, since other reports wait meanwhile.
func (p *Producer) replicaShortage(topic string, partition int32) string {
	const lifetime = 3 * time.Second
	found := p.diagnoses[topic]
	if time.Since(found.at) > lifetime && time.Since(p.unreachableAt) > lifetime {
		causes, err := p.diagnose(topic)
		if err != nil {
			p.unreachableAt = time.Now()
		}
		found = diagnosis{at: time.Now(), causes: causes}
		p.diagnoses[topic] = found
	}
	return found.causes[partition]
}

func (p *Producer) diagnose(topic string) (map[int32]string, error) {
	ctx, cancel := context.WithTimeout(p.alive, time.Second)
	defer cancel()
	metadata, err := p.client.Metadata(ctx, topic)
	if err != nil {
		return nil, err
	}
	// Reading the setting takes an ACL that a producer may not have.
	setting, _ := p.client.Setting(ctx, kafka.ResourceTopic, topic, "min.insync.replicas")
	least, _ := strconv.Atoi(setting)
	causes := map[int32]string{}
	for _, part := range metadata.Topics[topic].Partitions {
		state := fmt.Sprintf("partition %d has %d of %d replicas in sync", part.ID, len(part.Isrs), len(part.Replicas))
		switch {
		case part.Leader < 0:
			causes[part.ID] = fmt.Sprintf("partition %d has no leader; bring its brokers back", part.ID)
		case len(part.Isrs) < least:
			causes[part.ID] = fmt.Sprintf("too few in-sync replicas: %s and min.insync.replicas is %d; bring its brokers back", state, least)
		case least == 0 && len(part.Isrs) < len(part.Replicas):
			causes[part.ID] = "perhaps too few in-sync replicas for min.insync.replicas: " + state
		}
	}
	return causes, nil
}
