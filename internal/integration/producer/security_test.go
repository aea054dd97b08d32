//go:build integration

package producer_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/internal/servers"
	"github.com/millrace/millrace/internal/servers/servertest"
	"github.com/millrace/millrace/producer"
)

// loud returns the secure cluster with librdkafka's most revealing logs on.
func (c trio) loud(log *servertest.Transcript) millrace.Cluster {
	cluster := c.SecureCluster()
	cluster.Logger = slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelDebug}))
	cluster.Properties = millrace.Properties{"debug": "conf,security,broker"}
	return cluster
}

func (c trio) logins(t *testing.T) {
	topic, mechanisms := c.topic(t, 1), []string{"", "SCRAM-SHA-256", "PLAIN", "OAUTHBEARER"}
	for _, mechanism := range mechanisms {
		var log servertest.Transcript
		var tokens atomic.Int64
		cluster := c.loud(&log)
		secret := cluster.SASL.Password
		cluster.SASL.Mechanism = mechanism
		if mechanism == "OAUTHBEARER" {
			secret, _, _ = servers.UnsecuredToken(t.Context())
			cluster.SASL = &millrace.SASL{Token: func(context.Context) (millrace.Secret, time.Time, error) {
				tokens.Add(1)
				return secret, time.Now().Add(2 * time.Second), nil
			}}
		}
		p := open(t, cluster, nil)
		require.NoError(t, p.Send(t.Context(), text(topic, mechanism)))
		if mechanism == "OAUTHBEARER" {
			require.Eventually(t, func() bool { return tokens.Load() > 1 }, patience, tick, "the token is refreshed")
			sink, err := producer.NewCheckpointed(cluster, topic, nil)
			require.NoError(t, err)
			_, err = sink.Open(t.Context())
			require.NoError(t, errors.Join(err, sink.Close()))
			assert.NotContains(t, fmt.Sprintf("%+v", sink), string(secret))
		}
		require.NoError(t, p.Close())
		require.Contains(t, log.String(), "SASL")
		assert.NotContains(t, log.String()+fmt.Sprintf("%+v", p), string(secret))
	}
	c.awaitValues(t, topic, mechanisms...)
}

func (c trio) refusedLogins(t *testing.T) {
	for want, spoil := range map[string]func(*millrace.Cluster){
		"check the user name, password": func(c *millrace.Cluster) { c.SASL.Password = "hunter2" },
		"certificate is not trusted":    func(c *millrace.Cluster) { c.TLS.CAFile = "" },
		"is for another host": func(c *millrace.Cluster) {
			c.Brokers = []string{strings.Replace(c.Brokers[0], "127.0.0.1", "localhost", 1)}
			c.Properties["broker.address.family"] = "v4"
		},
		"SASL.Token: the issuer is down": func(c *millrace.Cluster) {
			c.SASL = &millrace.SASL{Token: func(context.Context) (millrace.Secret, time.Time, error) {
				return "", time.Time{}, errors.New("the issuer is down")
			}}
		},
	} {
		var log servertest.Transcript
		cluster := c.loud(&log)
		password := string(cluster.SASL.Password)
		spoil(&cluster)
		_, err := producer.New(t.Context(), cluster, nil)
		require.ErrorIs(t, err, millrace.ErrAuthentication, want)
		assert.NotErrorIs(t, err, millrace.ErrUnavailable, "it did not wait for the connection timeout")
		assert.ErrorContains(t, err, want)
		assert.NotContains(t, log.String()+err.Error(), "hunter2")
		assert.NotContains(t, log.String()+err.Error(), password)
	}
}

func TestALoneBrokerWithStockSettings(t *testing.T) {
	t.Parallel()
	kafka := servertest.StartKafka(t, servers.KafkaOptions{Authorizer: true, Properties: map[string]string{"transaction.state.log.replication.factor": "3"}})

	t.Run("transactions name the cause and the other mode", func(t *testing.T) {
		sink, err := producer.NewCheckpointed(kafka.Cluster(), "feed", nil)
		require.NoError(t, err)
		defer sink.Close()
		_, err = sink.Open(t.Context())
		assert.ErrorContains(t, err, "transaction.state.log.replication.factor is 3")
		assert.ErrorContains(t, err, "AtLeastOnce")
	})
	t.Run("missing ACLs are named", func(t *testing.T) {
		require.ErrorIs(t, open(t, kafka.SecureCluster(), &producer.Options{DisableIdempotence: true}).Send(t.Context(), text("t", "x")), millrace.ErrNotAuthorized)
		require.ErrorIs(t, open(t, kafka.SecureCluster(), nil).Send(t.Context(), text("t", "x")), millrace.ErrNotAuthorized)
		_, err := producer.NewTransactional(t.Context(), kafka.SecureCluster(), "id", nil)
		require.ErrorIs(t, err, millrace.ErrNotAuthorized)

		sink, err := producer.NewCheckpointed(kafka.SecureCluster(), "feed", nil)
		require.NoError(t, err)
		defer sink.Close()
		_, err = sink.Open(t.Context())
		require.ErrorIs(t, err, millrace.ErrNotAuthorized)
		assert.ErrorContains(t, err, "kafka-topics.sh")
	})
}
