//go:build integration

package producer_test

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/internal/servers/servertest"
	"github.com/millrace/millrace/producer"
)

func (c trio) transactional(t *testing.T, id string, options *producer.Options) *producer.Transactional {
	out, err := producer.NewTransactional(t.Context(), c.Cluster(), id, options)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, out.Close()) })
	return out
}

func commit(t *testing.T, out *producer.Transactional, messages ...millrace.Message) error {
	return out.Do(t.Context(), func(tx *producer.Tx) error { return tx.Send(t.Context(), messages...) })
}

// write returns once the message is in the log, inside the open transaction.
func write(t *testing.T, out *producer.Transactional, tx *producer.Tx, m millrace.Message) {
	before := out.Stats().Written
	require.NoError(t, tx.Send(t.Context(), m))
	require.Eventually(t, func() bool { return out.Stats().Written > before }, patience, time.Millisecond)
}

func (c trio) failedTransactionsLeaveNothing(t *testing.T) {
	topic := c.topic(t, 1)
	out := c.transactional(t, topic, nil)

	mine := errors.New("mine")
	require.Equal(t, mine, out.Do(t.Context(), func(tx *producer.Tx) error { write(t, out, tx, text(topic, "aborted")); return mine }))
	require.NoError(t, commit(t, out, text(topic, "after an error")))

	require.PanicsWithValue(t, "boom", func() {
		_ = out.Do(t.Context(), func(tx *producer.Tx) error { write(t, out, tx, text(topic, "aborted")); panic("boom") })
	})
	require.NoError(t, commit(t, out, text(topic, "after a panic")))

	err := commit(t, out, text(topic, "aborted"), millrace.Message{Topic: topic, Time: time.Now().Add(48 * time.Hour)})
	require.ErrorContains(t, err, "Message.Time")
	assert.NotErrorIs(t, err, producer.ErrOutcomeUnknown)
	require.NoError(t, commit(t, out, text(topic, "after a refusal")))

	c.awaitValues(t, topic, "after an error", "after a panic", "after a refusal")
}

func (c trio) fencedProducerSaysSo(t *testing.T) {
	topic := c.topic(t, 1)
	old := c.transactional(t, topic, nil)
	var newer *producer.Transactional
	err := old.Do(t.Context(), func(tx *producer.Tx) error {
		write(t, old, tx, text(topic, "old"))
		newer = c.transactional(t, topic, nil)
		return nil
	})
	require.ErrorIs(t, err, producer.ErrFenced)
	err = commit(t, old, text(topic, "old"))
	require.ErrorIs(t, err, producer.ErrFenced)
	require.ErrorIs(t, err, producer.ErrFatal)
	require.NoError(t, commit(t, newer, text(topic, "new")))
	c.awaitValues(t, topic, "new")
}

func (c trio) checkpointed(t *testing.T, name string, options *producer.CheckpointOptions) (*producer.Checkpointed, string) {
	sink, err := producer.NewCheckpointed(c.Cluster(), name, options)
	require.NoError(t, err)
	t.Cleanup(func() { _ = sink.Close() })
	checkpoint, err := sink.Open(t.Context())
	require.NoError(t, err)
	return sink, string(checkpoint)
}

// The batch has a record that is too large and one from the future, and is over
// the topic's limit as a whole too.
func (c trio) culpritIsFound(t *testing.T) {
	topic := c.topic(t, 1, "max.message.bytes", "100000")
	var batch []millrace.Message
	var want []string
	for i := range 32 {
		m := random(topic, 5000)
		switch i {
		case 7:
			m = random(topic, 150_000)
		case 20:
			m.Time = time.Now().Add(48 * time.Hour)
		default:
			want = append(want, string(m.Value))
		}
		batch = append(batch, m)
	}
	sink, _ := c.checkpointed(t, topic, nil)
	for _, culprit := range []int{7, 19} {
		err := sink.Commit(t.Context(), batch, []byte("done"))
		refused, ok := errors.AsType[*millrace.RefusedError](err)
		require.True(t, ok, err)
		require.Equal(t, culprit, refused.Index)
		batch = slices.Delete(batch, culprit, culprit+1)
	}
	require.NoError(t, sink.Commit(t.Context(), batch, []byte("done")))
	c.awaitValues(t, topic, want...)
}

func (c trio) hiddenCheckpointIsWaitedFor(t *testing.T) {
	options := &producer.CheckpointOptions{Topic: servertest.Name(t)}
	sink, _ := c.checkpointed(t, "feed", options)
	require.NoError(t, sink.Commit(t.Context(), nil, []byte("stale")))

	// This transaction stays open until the broker times it out, which fences it too.
	other := c.transactional(t, options.Topic, &producer.Options{TransactionTimeout: 5 * time.Second})
	err := other.Do(t.Context(), func(tx *producer.Tx) error {
		write(t, other, tx, millrace.Message{Topic: options.Topic, Key: []byte("checkpoint/other"), Value: []byte("x")})
		require.NoError(t, sink.Commit(t.Context(), nil, []byte("newest")))
		_, checkpoint := c.checkpointed(t, "feed", options)
		assert.Equal(t, "newest", checkpoint)
		return nil
	})
	require.ErrorIs(t, err, producer.ErrFenced)
}
