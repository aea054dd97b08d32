//go:build cgo

package admin

import (
	"math"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestValuesInBrokerUnits(t *testing.T) {
	for _, row := range [][3]string{
		{"retention.ms", "7d", "604800000"},
		{"retention.ms", " 1 hour 30 min ", "5400000"},
		{"retention.ms", "1.5s", "1500"},
		{"retention.ms", "7\u00a0days", "604800000"},
		{"retention.ms", "Forever", "-1"},
		{"retention.ms", "010", "10"},
		{"retention.ms", "1000.0", "1000"},
		{"retention.bytes", "3MiB", "3145728"},
		{"retention.bytes", "3mb", "3000000"},
		{"retention.bytes", "unlimited", "-1"},
		{"cleanup.policy", "delete, Compact,delete", "compact,delete"},
		{"vendor.timeout.ms", "7d", "7d"},
	} {
		got, err := canonical(row[0], row[1])
		require.NoError(t, err, row)
		assert.Equal(t, row[2], got, row)
	}
}

func TestRefusedSettings(t *testing.T) {
	for _, row := range [][3]string{
		{"log.retention.hours", "1", "use retention.ms"},
		{"log.retention.bytes", "1", "use retention.bytes"},
		{"log.segment.ms", "1", "use segment.ms"},
		{"log.cleanup.policy", "compact", "use cleanup.policy"},
		{"message.max.bytes", "1", "use max.message.bytes"},
		{"log.cleaner.backoff.ms", "1", "set it on the brokers"},
		{"replication.factor", "3", "replicas field"},
		{"partitions", "3", "partitions field"},
		{"retention.ms", "1M", "such as 7d"},
		{"retention.ms", "1,000", "such as 7d"},
		{"retention.ms", "1.000", "such as 7d"},
		{"retention.ms", "0.5ms", "whole milliseconds"},
		{"retention.ms", "-1d", "such as 7d"},
		{"retention.ms", "", "such as 7d"},
		{"retention.ms", "-5", "the least is -1"},
		{"retention.ms", "999999999999999d", "more than Kafka can hold"},
		{"retention.bytes", "3M", "such as 3MiB"},
		{"segment.ms", "forever", "such as 7d"},
		{"compression.type", "none", "uncompressed"},
		{"cleanup.policy", "compacted", "compact,delete"},
		{"min.insync.replicas", "0", "from 1 up"},
		{"unclean.leader.election.enable", "maybe", "true or false"},
		{"vendor.x", "a\x00b", "NUL"},
		{"a\x1b[2J", "1", `"a\x1b[2J" is not`},
	} {
		_, err := canonical(row[0], row[1])
		assert.ErrorContains(t, err, row[2], row)
	}
}

func TestPrintedQuantitiesReadBack(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		n := rapid.Int64Range(0, 1<<20).Draw(t, "n") * rapid.SampledFrom([]int64{1, 1000, 1024, 3_600_000, 1 << 30}).Draw(t, "unit")
		for _, key := range []string{"retention.ms", "retention.bytes"} {
			for _, n := range []int64{n, -1, math.MaxInt64 - n} {
				got, err := canonical(key, readable(key, strconv.FormatInt(n, 10)))
				require.NoError(t, err)
				require.Equal(t, strconv.FormatInt(n, 10), got)
			}
		}
		d := time.Duration(n%1e12) * time.Millisecond
		got, err := millis.parse(d.String())
		require.NoError(t, err)
		require.Equal(t, d.Milliseconds(), got)
	})
}

func TestValuesCompareByMeaning(t *testing.T) {
	assert.True(t, same("min.cleanable.dirty.ratio", "1.0E-4", "0.0001"))
	assert.True(t, same("preallocate", "true", "TRUE"))
	assert.True(t, same("cleanup.policy", "delete,compact", "compact,delete"))
	assert.True(t, same("vendor.list", "a,b", "a, b, a"))
	assert.False(t, same("vendor.list", "a,b", "b,a"))
	assert.False(t, same("vendor.name", "a", "A"))
	assert.False(t, same("flush.messages", "9223372036854775807", "9223372036854775806"))
}

func TestWhichChangesLoseData(t *testing.T) {
	for row, want := range map[[3]string]bool{
		{"retention.ms", "2", "1"}:                          true,
		{"retention.ms", "-1", "999999999999"}:              true,
		{"retention.ms", "", "1"}:                           true,
		{"retention.ms", "1", "-1"}:                         false,
		{"retention.ms", "9", "10"}:                         false,
		{"retention.bytes", "-1", "1"}:                      true,
		{"delete.retention.ms", "2", "1"}:                   true,
		{"min.compaction.lag.ms", "2", "0"}:                 true,
		{"segment.ms", "2", "1"}:                            false,
		{"cleanup.policy", "delete", "compact"}:             true,
		{"cleanup.policy", "compact", "delete"}:             true,
		{"cleanup.policy", "compact", "compact,delete"}:     true,
		{"cleanup.policy", "delete,compact", "compact"}:     false,
		{"unclean.leader.election.enable", "false", "true"}: true,
		{"unclean.leader.election.enable", "true", "true"}:  false,
		{"unclean.leader.election.enable", "true", "false"}: false,
		{"remote.log.delete.on.disable", "false", "true"}:   true,
		{"remote.storage.enable", "true", "FALSE"}:          true,
		{"remote.storage.enable", "false", "false"}:         false,
		{"remote.storage.enable", "false", "true"}:          false,
	} {
		assert.Equal(t, want, losesData(row[0], row[1], row[2]), row)
	}
}
