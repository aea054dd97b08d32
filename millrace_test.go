package millrace_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/millrace/millrace"
)

func TestNoSecretShows(t *testing.T) {
	cluster := millrace.Cluster{
		Brokers:    []string{"kafka:9092"},
		TLS:        &millrace.TLS{KeyPassword: "hunter2"},
		SASL:       &millrace.SASL{Username: "app", Password: "hunter2"},
		Properties: millrace.Properties{"sasl.password": "hunter2", "ssl.key.pem": "hunter2", "sasl.oauthbearer.client.secret": "hunter2", "linger.ms": "77"},
	}
	var out bytes.Buffer
	for _, value := range []any{cluster, &cluster, *cluster.SASL, cluster.SASL, cluster.TLS, cluster.Properties, cluster.SASL.Password} {
		for _, verb := range []string{"%s", "%v", "%+v", "%#v", "%q", "%d"} {
			fmt.Fprintf(&out, verb, value)
		}
		slog.New(slog.NewTextHandler(&out, nil)).Info("", "v", value)
		slog.New(slog.NewJSONHandler(&out, nil)).Info("", "v", value)
		require.NoError(t, json.NewEncoder(&out).Encode(value))
	}
	assert.NotContains(t, out.String(), "hunter2")
	assert.Contains(t, out.String(), "linger.ms:77")
}

func TestBackoffGrowsWithinItsBounds(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		b := millrace.Backoff{Min: time.Duration(rapid.Int64Range(1, 1<<40).Draw(t, "min"))}
		b.Max = b.Min + time.Duration(rapid.Int64Range(0, 1<<62).Draw(t, "span"))
		failures := rapid.IntRange(1, 1<<30).Draw(t, "failures")
		require.GreaterOrEqual(t, b.Delay(failures), b.Min)
		require.LessOrEqual(t, b.Delay(failures), b.Max)
		require.LessOrEqual(t, b.Delay(1), b.Min+b.Min/4)
		require.GreaterOrEqual(t, b.Delay(100), b.Max-b.Max/5)
	})
}

func TestDirStoreStaysInItsDirectory(t *testing.T) {
	dir := t.TempDir()
	store := millrace.DirStore(filepath.Join(dir, "store"))
	require.NoError(t, store.Put(t.Context(), "name", []byte("payload")))
	data, err := store.Get(t.Context(), "name")
	require.NoError(t, err)
	assert.Equal(t, "payload", string(data))

	outside := filepath.Join(dir, "outside")
	require.NoError(t, os.WriteFile(outside, []byte("private"), 0o600))
	require.NoError(t, os.Symlink(outside, filepath.Join(dir, "store", "link")))
	for _, name := range []string{"../outside", outside, "link"} {
		_, err := store.Get(t.Context(), name)
		assert.Error(t, err, name)
	}
	require.Error(t, store.Put(t.Context(), "../escaped", nil))
	left, err := os.ReadDir(string(store))
	require.NoError(t, err)
	assert.Len(t, left, 2, "a failed Put leaves no part behind")
}
