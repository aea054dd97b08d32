//go:build integration

package admin_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"
	"golang.org/x/sync/errgroup"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/admin"
	"github.com/millrace/millrace/internal/servers"
	"github.com/millrace/millrace/internal/servers/servertest"
)

func TestThreeBrokers(t *testing.T) {
	t.Parallel()
	kafka := servertest.StartKafka(t, servers.KafkaOptions{Nodes: 3, Authorizer: true, Properties: map[string]string{
		"num.partitions": "2", "default.replication.factor": "2",
	}})
	t.Run("instances ensure at once", func(t *testing.T) { ensureAtOnce(t, kafka.Cluster()) })
	t.Run("each call takes only its ACLs", func(t *testing.T) { leastACLs(t, kafka) })
	t.Run("check after a broker is killed", func(t *testing.T) { killOne(t, kafka) })
}

func ensureAtOnce(t *testing.T, cluster millrace.Cluster) {
	var instances errgroup.Group
	for i := range 6 {
		instances.Go(func() error {
			return admin.Ensure(t.Context(), cluster,
				admin.Topic{Name: "defaults"},
				admin.Topic{Name: "raced", Partitions: 1 + i, Config: config{"min.insync.replicas": "2"}})
		})
	}
	require.NoError(t, instances.Wait())
	w := newWitness(t, cluster)
	for broker := 1; broker <= 3; broker++ {
		assert.Len(t, w.describe(broker, "raced").Partitions, 6)
		assert.Equal(t, config{"min.insync.replicas": "2"}, w.overrides(broker, "raced"))
		partitions := w.describe(broker, "defaults").Partitions
		require.Len(t, partitions, 2)
		assert.Len(t, partitions[0].Replicas, 2)
	}

	converge(t, cluster, admin.Topic{Name: "raced", Config: config{"min.insync.replicas": "1"}})
	topics, err := admin.Export(t.Context(), cluster)
	require.NoError(t, err)
	plan := newPlan(t, cluster, topics...)
	assert.Empty(t, plan.Steps)
	assert.Empty(t, plan.UndeclaredTopics)

	require.NotEmpty(t, plan.ClusterID)
	plan.ClusterID = "another"
	_, err = plan.Apply(t.Context(), cluster)
	assert.ErrorIs(t, err, admin.ErrStale)
	assert.ErrorContains(t, err, "made for cluster")
}

func leastACLs(t *testing.T, kafka *servers.Kafka) {
	app, w := kafka.SecureCluster(), newWitness(t, kafka.Cluster())
	denied := func(err error, operation string) {
		t.Helper()
		require.ErrorIs(t, err, millrace.ErrNotAuthorized)
		require.ErrorContains(t, err, "the "+operation+" operation")
	}
	denied(admin.Ensure(t.Context(), app, admin.Topic{Name: "defaults"}), "Describe")
	w.allow("defaults", kmsg.ACLOperationDescribe)
	require.NoError(t, admin.Ensure(t.Context(), app, admin.Topic{Name: "defaults"}))
	require.NoError(t, admin.Ensure(t.Context(), app, admin.Topic{Name: "defaults", Partitions: 1, Replicas: 2}))
	assert.Equal(t, "defaults", changes(t, admin.Watcher{Cluster: app})().Topic.Name)

	ensure := func(topic admin.Topic) error { return admin.Ensure(t.Context(), app, topic) }
	grown := admin.Topic{Name: "mine", Partitions: 3}
	tuned := admin.Topic{Name: "mine", Config: config{"retention.ms": "8d"}}
	w.allow("mine", kmsg.ACLOperationDescribe)
	denied(ensure(admin.Topic{Name: "mine"}), "Create")
	w.allow("mine", kmsg.ACLOperationCreate)
	require.ErrorContains(t, ensure(admin.Topic{Name: "mine", Config: config{"min.insync.replicas": "2"}}), "declare its replicas")
	require.NoError(t, ensure(admin.Topic{Name: "mine"}))
	denied(ensure(grown), "Alter")
	w.allow("mine", kmsg.ACLOperationAlter)
	require.NoError(t, ensure(grown))
	denied(ensure(tuned), "DescribeConfigs")
	w.allow("mine", kmsg.ACLOperationDescribeConfigs)
	denied(ensure(tuned), "AlterConfigs")
	w.allow("mine", kmsg.ACLOperationAlterConfigs)
	require.NoError(t, ensure(tuned))
	_, err := newPlan(t, app, admin.Topic{Name: "mine", Delete: true}).Apply(t.Context(), app, admin.LosesData)
	denied(err, "Delete")
	w.allow("mine", kmsg.ACLOperationDelete)
	converge(t, app, admin.Topic{Name: "mine", Delete: true})

	app.SASL.Password = "not-the-password"
	err = ensure(admin.Topic{Name: "defaults"})
	require.ErrorIs(t, err, millrace.ErrAuthentication)
	assert.NotContains(t, err.Error(), "not-the-password")
}

func killOne(t *testing.T, kafka *servers.Kafka) {
	cluster := kafka.Cluster()
	w := newWitness(t, cluster)
	w.create("kill-1", nil, []int32{1}, []int32{2}, []int32{3})
	w.create("kill-2", config{"min.insync.replicas": "2"}, []int32{1, 2}, []int32{2, 3}, []int32{3, 1})
	w.create("kill-3", config{"min.insync.replicas": "2"}, []int32{1, 2, 3}, []int32{2, 3, 1})
	w.create("kill-spared", config{"min.insync.replicas": "1"}, []int32{1, 3})
	becomes := func(want ...admin.Health) {
		t.Helper()
		require.EventuallyWithT(t, func(c *assert.CollectT) {
			health, err := admin.Check(t.Context(), cluster, &admin.CheckOptions{Include: prefix("kill-")})
			require.NoError(c, err)
			assert.Equal(c, want, health)
		}, wait, 5*tick)
	}
	becomes(admin.Health{Topic: "kill-1"}, admin.Health{Topic: "kill-2"}, admin.Health{Topic: "kill-3", CanLose: 1}, admin.Health{Topic: "kill-spared", CanLose: 1})
	next := changes(t, admin.Watcher{Cluster: cluster, Include: prefix("kill-")})
	for range 4 {
		next()
	}

	require.NoError(t, kafka.Kill(2))
	becomes(
		admin.Health{Topic: "kill-1", Leaderless: []int32{1}, UnderReplicated: []int32{1}, UnderMinISR: []int32{1}},
		admin.Health{Topic: "kill-2", UnderReplicated: []int32{0, 1}, UnderMinISR: []int32{0, 1}},
		admin.Health{Topic: "kill-3", UnderReplicated: []int32{0, 1}},
		admin.Health{Topic: "kill-spared", CanLose: 1})

	// The dead broker's replicas still count, and its partition may hold records.
	plan := newPlan(t, cluster, admin.Topic{Name: "kill-1", Partitions: 4}, admin.Topic{Name: "kill-3", Replicas: 3})
	require.Len(t, plan.Steps, 1)
	assert.Equal(t, []admin.Risk{admin.MovesKeys}, plan.Steps[0].Risks)

	require.NoError(t, admin.Ensure(t.Context(), cluster, admin.Topic{Name: "kill-later"}))
	change := next()
	assert.Equal(t, admin.Created, change.Kind)
	assert.Equal(t, "kill-later", change.Topic.Name)
}
