//go:build integration && unix

package servers_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"github.com/millrace/millrace/internal/servers"
	"github.com/millrace/millrace/internal/servers/servertest"
)

const patience, poll = time.Minute, 50 * time.Millisecond

func TestMain(m *testing.M) { servertest.Main(m) }

func client(t *testing.T, brokers []string, opts ...kgo.Opt) *kgo.Client {
	c, err := kgo.NewClient(append(opts, kgo.SeedBrokers(brokers...), kgo.AllowAutoTopicCreation(),
		kgo.MetadataMinAge(100*time.Millisecond), kgo.RecordDeliveryTimeout(patience))...)
	require.NoError(t, err)
	t.Cleanup(c.Close)
	return c
}

func write(t *testing.T, c *kgo.Client, topic string) error {
	return c.ProduceSync(t.Context(), &kgo.Record{Topic: topic, Value: []byte("kept")}).FirstErr()
}

// processes lists the live processes by id, with their parent's id and name.
func processes(t assert.TestingT) map[int][]string {
	out, err := exec.Command("ps", "-A", "-o", "pid=", "-o", "stat=", "-o", "ppid=", "-o", "comm=").Output()
	assert.NoError(t, err)
	live := map[int][]string{}
	for line := range strings.Lines(string(out)) {
		if fields := strings.Fields(line); !strings.HasPrefix(fields[1], "Z") {
			pid, _ := strconv.Atoi(fields[0])
			live[pid] = fields[2:]
		}
	}
	return live
}

func TestBrokerSurvivesCtrlCButNotItsParent(t *testing.T) {
	t.Parallel()
	tmp := t.TempDir()
	parent := exec.CommandContext(t.Context(), servertest.Build(t, "./internal/integration/servers/testdata/parent"))
	parent.Env, parent.Stderr = append(os.Environ(), "TMPDIR="+tmp), os.Stderr
	parent.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // as a shell starts it
	_, err := parent.StdinPipe()
	require.NoError(t, err)
	stdout, err := parent.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, parent.Start())
	lines := bufio.NewScanner(stdout)
	require.True(t, lines.Scan())
	broker := lines.Text()

	var children []int
	var jvm int
	for pid, p := range processes(t) {
		if p[0] == strconv.Itoa(parent.Process.Pid) {
			children = append(children, pid)
			if strings.HasSuffix(p[len(p)-1], "java") {
				jvm = pid
			}
		}
	}
	require.NotZero(t, jvm)

	require.NoError(t, syscall.Kill(-parent.Process.Pid, syscall.SIGINT))
	require.True(t, lines.Scan())
	require.Equal(t, "draining", lines.Text())
	require.NoError(t, write(t, client(t, []string{broker}), "last-words"))

	// A paused JVM is the hardest to end: it can react to nothing.
	require.NoError(t, syscall.Kill(jvm, syscall.SIGSTOP))
	require.NoError(t, parent.Process.Kill())
	require.ErrorContains(t, parent.Wait(), "killed")
	assert.EventuallyWithT(t, func(t *assert.CollectT) {
		live := processes(t)
		for _, pid := range children {
			assert.Nil(t, live[pid], "process %d is left", pid)
		}
		left, err := os.ReadDir(tmp)
		assert.NoError(t, err)
		assert.Empty(t, left)
	}, patience, poll)
}

func TestSecureClusterOfTwo(t *testing.T) {
	t.Parallel()
	kafka := servertest.StartKafka(t, servers.KafkaOptions{Nodes: 2, Authorizer: true})
	topic, secure := servertest.Name(t), kafka.SecureCluster()
	require.NoError(t, write(t, client(t, kafka.Brokers), topic), "the anonymous user may do anything")

	ca, err := os.ReadFile(secure.TLS.CAFile)
	require.NoError(t, err)
	roots := x509.NewCertPool()
	require.True(t, roots.AppendCertsFromPEM(ca))
	login := func(mechanism sasl.Mechanism) *kgo.Client {
		return client(t, secure.Brokers, kgo.DialTLSConfig(&tls.Config{RootCAs: roots}), kgo.SASL(mechanism))
	}
	user := scram.Auth{User: secure.SASL.Username, Pass: string(secure.SASL.Password)}
	token, _, err := servers.UnsecuredToken(t.Context())
	require.NoError(t, err)

	assert.ErrorIs(t, login(plain.Auth{User: user.User, Pass: "wrong"}.AsMechanism()).Ping(t.Context()), kerr.SaslAuthenticationFailed)
	assert.ErrorIs(t, write(t, login(user.AsSha512Mechanism()), topic), kerr.TopicAuthorizationFailed)
	out, err := kafka.Tool(t.Context(), "org.apache.kafka.tools.AclCommand", "--bootstrap-server", kafka.Brokers[0],
		"--add", "--allow-principal", "User:app", "--producer", "--topic", topic).CombinedOutput()
	require.NoError(t, err, "%s", out)
	for _, mechanism := range []sasl.Mechanism{
		user.AsSha512Mechanism(),
		user.AsSha256Mechanism(),
		plain.Auth{User: user.User, Pass: user.Pass}.AsMechanism(),
		oauth.Auth{Token: string(token)}.AsMechanism(),
	} {
		// A grant takes a moment to reach every broker.
		assert.EventuallyWithT(t, func(c *assert.CollectT) {
			assert.NoError(c, write(t, login(mechanism), topic))
		}, patience, poll, mechanism.Name())
	}
}

func TestPauseKillAndRestart(t *testing.T) {
	t.Parallel()
	kafka := servertest.StartKafka(t, servers.KafkaOptions{})
	topic := servertest.Name(t)
	require.NoError(t, write(t, client(t, kafka.Brokers), topic))
	ping := func(limit time.Duration) error {
		ctx, cancel := context.WithTimeout(t.Context(), limit)
		defer cancel()
		return client(t, kafka.Brokers).Ping(ctx)
	}

	require.NoError(t, kafka.Pause(1))
	assert.Error(t, ping(500*time.Millisecond))
	require.NoError(t, kafka.Resume(1))
	assert.NoError(t, ping(patience))

	require.NoError(t, kafka.Kill(1))
	squatter, err := net.Listen("tcp4", kafka.Brokers[0])
	require.NoError(t, err)
	_, port, _ := net.SplitHostPort(kafka.Brokers[0])
	assert.ErrorContains(t, kafka.Restart(t.Context(), 1), "port "+port+" is taken")
	require.NoError(t, squatter.Close())

	require.NoError(t, kafka.Restart(t.Context(), 1))
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	records := client(t, kafka.Brokers, kgo.ConsumeTopics(topic)).PollFetches(ctx).Records()
	require.Len(t, records, 1)
	assert.Equal(t, "kept", string(records[0].Value))
}

func TestBadPropertyIsNamed(t *testing.T) {
	t.Parallel()
	_, err := servers.StartKafka(t.Context(), servers.KafkaOptions{Properties: map[string]string{"num.partitions": "many"}})
	assert.ErrorContains(t, err, "Invalid value many for configuration num.partitions")
}
