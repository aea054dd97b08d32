package consumer

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/producer"
)

// copyOut drops 0, fails on 1, and copies the rest to "out".
func copyOut(_ context.Context, m millrace.Message) ([]millrace.Message, error) {
	m.Topic = "out"
	switch number(m) {
	case 0:
		return nil, nil
	case 1:
		return []millrace.Message{m}, errPoison
	}
	return []millrace.Message{m}, nil
}

func TestTransformWritesEachOutputOnce(t *testing.T) {
	t.Parallel()
	fault := func(key kmsg.Key, err *kerr.Error) func(*bench) func() {
		return func(b *bench) func() { return b.Fault(kfake.Fault{Keys: []kmsg.Key{key}, Err: err, Count: -1}).Remove }
	}
	for name, inject := range map[string]func(*bench) (end func()){
		"offsets refused": fault(kmsg.TxnOffsetCommit, kerr.IllegalGeneration),
		"fenced":          fault(kmsg.EndTxn, kerr.ProducerFenced),
		// The broker commits, and answers that it timed out.
		"commit unanswered": fault(kmsg.EndTxn, kerr.RequestTimedOut),
	} {
		t.Run(name, func(t *testing.T) {
			b := newBench(t, 1)
			b.fill(0, 100, 5)
			end := inject(b)
			g := b.group()
			g.BatchSize, g.Retries, g.DeadLetterTopic = 30, -1, "dead"
			var errs log[error]
			g.OnError = errs.add
			r := launch(t, func(ctx context.Context) error {
				return g.Transform(ctx, &producer.Options{TransactionTimeout: 2 * time.Second, DrainTimeout: time.Millisecond}, copyOut)
			})
			assert.ErrorContains(t, errs.await(t, 2)[1], "will try again")
			end()
			await(t, "the last commit", func() bool { return b.commit().Offset == 100 })
			require.NoError(t, r.stop())
			assert.Equal(t, count(2, 100), b.numbers("out"))
			assert.Equal(t, []int{1}, b.numbers("dead"))
			assert.EqualValues(t, 99, g.Stats().Handled)
		})
	}
}

func TestTransformStopsAtWhatItCannotDo(t *testing.T) {
	b := newBench(t, 1)
	b.fill(2, 5, 0)
	b.fill(1, 2, 0)
	assert.ErrorIs(t, b.group().Transform(t.Context(), nil, copyOut), errPoison)
	assert.Equal(t, []int{2, 3, 4}, b.numbers("out"))
	assert.EqualValues(t, 3, b.commit().Offset)

	err := b.group().Transform(t.Context(), nil, func(context.Context, millrace.Message) ([]millrace.Message, error) {
		return []millrace.Message{{Topic: "out"}, {Topic: "out", Value: make([]byte, 2<<20)}}, nil
	})
	assert.ErrorIs(t, err, millrace.ErrTooLarge)
	assert.ErrorContains(t, err, "offset 3")
	assert.Len(t, b.read("out"), 3)
	assert.EqualValues(t, 3, b.commit().Offset)

	g := b.group()
	g.Cluster.Properties["isolation.level"] = "read_uncommitted"
	assert.ErrorContains(t, g.Transform(t.Context(), nil, copyOut), `"isolation.level" is refused`)
	g.Concurrency = 2
	assert.ErrorContains(t, g.Transform(t.Context(), nil, copyOut), "Group.Concurrency")
}
