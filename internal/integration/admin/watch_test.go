//go:build integration

package admin_test

import (
	"encoding/base64"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/admin"
	"github.com/millrace/millrace/internal/peek"
)

func TestWatchOnABrokerThatAutoCreates(t *testing.T) {
	cluster, name := shared(t)
	// A background refresh is what brings back a topic that was asked about.
	cluster.Properties = config{"topic.metadata.refresh.interval.ms": "100"}
	// The witness asks every 10 ms, and must keep asking until the broker has created the topic.
	w := newWitness(t, cluster, kgo.AllowAutoTopicCreation(), kgo.MetadataMinAge(10*time.Millisecond),
		kgo.UnknownTopicRetries(-1), kgo.RecordDeliveryTimeout(wait))
	info := func(partitions int) millrace.TopicInfo {
		id := w.describe(1, name).TopicID
		return millrace.TopicInfo{Name: name, ID: base64.RawURLEncoding.EncodeToString(id[:]), Partitions: partitions}
	}
	converge(t, cluster, admin.Topic{Name: name, Partitions: 2}, admin.Topic{Name: name + "-excluded"})
	next := changes(t, admin.Watcher{Cluster: cluster, Include: prefix(name), Exclude: regexp.MustCompile("excluded$")})
	first := info(2)
	require.Equal(t, admin.Change{Kind: admin.Existing, Topic: first}, next())

	converge(t, cluster, admin.Topic{Name: name, Partitions: 3})
	grown := info(3)
	require.Equal(t, admin.Change{Kind: admin.PartitionsAdded, Topic: grown, Before: first}, next())

	// A producer brings the topic back, with the broker's one partition.
	w.delete(name)
	require.Eventually(t, func() bool { return !w.exists(name) }, wait, time.Millisecond)
	require.NoError(t, w.ProduceSync(t.Context(), &kgo.Record{Topic: name}).FirstErr())
	w.PurgeTopicsFromClient(name)
	second := info(1)
	require.NotEqual(t, first.ID, second.ID)
	require.Equal(t, admin.Change{Kind: admin.Recreated, Topic: second, Before: grown}, next())

	// This time only the id differs.
	w.delete(name)
	w.create(name, nil)
	change := next()
	third := info(1)
	require.Equal(t, admin.Change{Kind: admin.Recreated, Topic: third, Before: second}, change)

	w.delete(name)
	require.Equal(t, admin.Change{Kind: admin.Deleted, Topic: third, Before: third}, next())
	converge(t, cluster, admin.Topic{Name: name + "-last"})
	change = next()
	assert.Equal(t, admin.Created, change.Kind)
	assert.Equal(t, name+"-last", change.Topic.Name)
	assert.False(t, w.exists(name), "watching created the topic")
}

func TestGroupLag(t *testing.T) {
	cluster, name := shared(t)
	converge(t, cluster, admin.Topic{Name: name, Partitions: 3})
	for partition, count := range []int{5, 2} {
		for range count {
			require.NoError(t, peek.Send(t.Context(), cluster, millrace.Message{Topic: name, Partition: int32(partition), Pinned: true, Value: []byte("v")}))
		}
	}
	_, err := admin.GroupLag(t.Context(), cluster, name)
	require.ErrorContains(t, err, "no committed offsets")

	newWitness(t, cluster).commit(name, name, 0, 2)
	lags, err := admin.GroupLag(t.Context(), cluster, name)
	require.NoError(t, err)
	assert.Equal(t, []admin.PartitionLag{
		{Topic: name, Partition: 0, Committed: 2, Lag: 3},
		{Topic: name, Partition: 1, Committed: -1, Lag: 2},
		{Topic: name, Partition: 2, Committed: -1, Lag: 0},
	}, lags)

	// The commit has made sure that an internal topic exists.
	include := regexp.MustCompile("^(__consumer_offsets|" + name + ")$")
	health, err := admin.Check(t.Context(), cluster, &admin.CheckOptions{Include: include})
	require.NoError(t, err)
	assert.Equal(t, []admin.Health{{Topic: "__consumer_offsets"}, {Topic: name}}, health)
	assert.Equal(t, name, changes(t, admin.Watcher{Cluster: cluster, Include: include})().Topic.Name)
}
