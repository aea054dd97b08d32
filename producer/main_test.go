package producer

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kversion"
	"go.uber.org/goleak"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/internal/peek"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const patience, tick = 30 * time.Second, 5 * time.Millisecond

func open(t testing.TB, cluster millrace.Cluster, options *Options) *Producer {
	t.Helper()
	p, err := New(t.Context(), cluster, options)
	require.NoError(t, err)
	t.Cleanup(func() { _ = p.Close() })
	return p
}

// faulty returns a broker with the topic "t", for faults that kafkatest lacks.
func faulty(t *testing.T) (*kfake.Cluster, millrace.Cluster) {
	fake, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(1, "t"), kfake.MaxVersions(kversion.V4_0_0()))
	require.NoError(t, err)
	t.Cleanup(fake.Close)
	return fake, millrace.Cluster{Brokers: fake.ListenAddrs()}
}

func message(value string) millrace.Message {
	return millrace.Message{Topic: "t", Value: []byte(value)}
}

// values returns what is committed in the topic "t".
func values(t *testing.T, cluster millrace.Cluster) (all []string) {
	t.Helper()
	messages, err := peek.Messages(t.Context(), cluster, "t")
	require.NoError(t, err)
	for _, m := range messages {
		all = append(all, string(m.Value))
	}
	return all
}

func within(t *testing.T, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return ctx
}
