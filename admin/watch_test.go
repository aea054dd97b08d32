//go:build cgo

package admin_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/millrace/millrace/admin"
	"github.com/millrace/millrace/producer/kafkatest"
)

func TestEnsuredTopicIsWatched(t *testing.T) {
	cluster := kafkatest.New(t).Cluster()
	require.NoError(t, admin.Ensure(t.Context(), cluster, admin.Topic{Name: "edits"}))
	for topics, err := range (admin.Watcher{Cluster: cluster}).Snapshots(t.Context()) {
		require.NoError(t, err)
		require.Len(t, topics, 1)
		break
	}
}
