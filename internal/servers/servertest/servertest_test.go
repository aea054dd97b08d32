package servertest_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/millrace/millrace/internal/servers"
	"github.com/millrace/millrace/internal/servers/servertest"
)

func TestMain(m *testing.M) { servertest.Main(m) }

func TestEnvironmentNamesTheServers(t *testing.T) {
	t.Setenv("MILLRACE_KAFKA", "127.0.0.1:1,127.0.0.1:2")
	t.Setenv("MILLRACE_DRUID", "http://127.0.0.1:3")
	t.Setenv("MILLRACE_DRUID_OVERLORD", "http://127.0.0.1:4")
	t.Setenv("MILLRACE_DRUID_BROKER", "")

	assert.Equal(t, []string{"127.0.0.1:1", "127.0.0.1:2"}, servertest.Kafka(t).Cluster().Brokers)
	want := &servers.Druid{URL: "http://127.0.0.1:3", OverlordURL: "http://127.0.0.1:4", BrokerURL: "http://127.0.0.1:3"}
	assert.Equal(t, want, servertest.Druid(t))
}

func TestName(t *testing.T) {
	t.Run("Ünusual, and far longer than anyone wants a topic's name to be", func(t *testing.T) {
		name := servertest.Name(t)
		assert.Regexp(t, `^testname-[a-z0-9-]{42}$`, name)
		assert.NotEqual(t, name, servertest.Name(t))
	})
}
