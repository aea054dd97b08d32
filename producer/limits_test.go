package producer

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/producer/kafkatest"
)

func TestKeysAndHeadersFillTheBuffer(t *testing.T) {
	t.Parallel()
	broker := kafkatest.New(t, "t")
	p := open(t, broker.Cluster(), &Options{BufferBytes: 64 << 10, BufferTimeout: -1})
	end := broker.Outage()
	m := millrace.Message{Topic: "t", Key: make([]byte, 20<<10), Headers: []millrace.Header{{Key: "h", Value: make([]byte, 20<<10)}}}
	require.NoError(t, p.SendAsync(t.Context(), m, nil))
	assert.ErrorIs(t, p.SendAsync(t.Context(), m, nil), ErrBufferFull)
	end()
	require.NoError(t, p.Flush(t.Context()))
	for range 3 {
		require.NoError(t, p.Send(t.Context(), m), "a report frees the room")
	}
}

func TestATimeThatWouldWrapAroundIsRefused(t *testing.T) {
	t.Parallel()
	p := open(t, kafkatest.New(t, "t").Cluster(), nil)
	millisAsSeconds := time.Unix(1_700_000_000_123, 0)
	assert.ErrorContains(t, p.Send(t.Context(), millrace.Message{Topic: "t", Time: millisAsSeconds}), "Message.Time")
}

func TestAMalformedTokenIsNotQuoted(t *testing.T) {
	t.Parallel()
	cluster := kafkatest.New(t).Cluster()
	cluster.SASL = &millrace.SASL{Token: func(context.Context) (millrace.Secret, time.Time, error) {
		return "\ufeffhunter2", time.Now().Add(time.Hour), nil
	}}
	_, err := New(t.Context(), cluster, nil)
	require.ErrorIs(t, err, millrace.ErrAuthentication)
	assert.NotContains(t, err.Error(), "hunter2")
}

func TestPrintingACheckpointedShowsNoSecret(t *testing.T) {
	t.Parallel()
	sink, err := NewCheckpointed(millrace.Cluster{Brokers: []string{"127.0.0.1:9092"}, Properties: millrace.Properties{"sasl.password": "hunter2"}}, "feed", nil)
	require.NoError(t, err)
	for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%d"} {
		assert.NotContains(t, fmt.Sprintf(verb, sink), "hunter2", verb)
	}
}

func TestATopicPrefixDoesNotHideAProperty(t *testing.T) {
	t.Parallel()
	cluster := millrace.Cluster{Brokers: []string{"127.0.0.1:9092"}, Properties: millrace.Properties{"topic.request.required.acks": "0"}}
	_, err := NewCheckpointed(cluster, "feed", &CheckpointOptions{AtLeastOnce: true, Producer: Options{DisableIdempotence: true}})
	assert.ErrorContains(t, err, `"topic.request.required.acks" is refused`)
}

func TestALastingRejectionIsNeitherUnknownNorAnOutage(t *testing.T) {
	t.Parallel()
	for _, answer := range []*kerr.Error{kerr.InvalidTopicException, kerr.UnsupportedCompressionType, kerr.PolicyViolation} {
		t.Run(answer.Message, func(t *testing.T) {
			t.Parallel()
			fake, cluster := faulty(t)
			sink, _ := reopen(t, cluster, CheckpointOptions{AtLeastOnce: true})
			fake.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Topic: "t", Err: answer, Count: -1})
			err := sink.Commit(t.Context(), []millrace.Message{message("a")}, []byte("1"))
			require.Error(t, err)
			assert.NotErrorIs(t, err, millrace.ErrUnavailable)
			assert.NotErrorIs(t, err, ErrOutcomeUnknown)
		})
	}
}

func TestAnOversizedCheckpointIsNotBlamedOnTheBatch(t *testing.T) {
	inBothModes(t, func(t *testing.T, broker *kafkatest.Broker, options CheckpointOptions) {
		sink, _ := reopen(t, broker.Cluster(), options)
		err := sink.Commit(t.Context(), []millrace.Message{message("a")}, make([]byte, 2<<20))
		require.ErrorIs(t, err, millrace.ErrTooLarge)
		assert.NotErrorIs(t, err, millrace.ErrUnavailable)
		assert.LessOrEqual(t, len(values(t, broker.Cluster())), 1)

		require.NoError(t, sink.Close())
		assert.ErrorIs(t, sink.Commit(t.Context(), nil, nil), ErrClosed)
	})
}
