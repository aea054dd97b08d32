package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/millrace/millrace/producer"
	"github.com/millrace/millrace/producer/kafkatest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestSendLines(t *testing.T) {
	long := strings.Repeat("x", 200_000)
	for name, c := range map[string]struct {
		input string
		keyed bool
		want  []string
		fails string
	}{
		"plain":                 {input: "a\tb\n\n" + long, want: []string{"=a\tb", "=", "=" + long}},
		"saved on Windows":      {input: "\ufeffk\tv\tw\r\nk\t\r\n", keyed: true, want: []string{"k=v\tw", "k="}},
		"a line without a tab":  {input: "k\tv\nk v\n", keyed: true, want: []string{"k=v"}, fails: "line 2 has no tab"},
		"a line over the limit": {input: "a\n" + strings.Repeat(long, 6), want: []string{"=a"}, fails: "line 2: "},
	} {
		t.Run(name, func(t *testing.T) {
			broker := kafkatest.New(t, "t")
			out, err := producer.New(t.Context(), broker.Cluster(), nil)
			require.NoError(t, err)
			if err := sendLines(t.Context(), out, strings.NewReader(c.input), "t", c.keyed); c.fails == "" {
				assert.NoError(t, err)
			} else {
				assert.ErrorContains(t, err, c.fails)
			}
			require.NoError(t, out.Close())

			records, err := broker.Messages("t")
			require.NoError(t, err)
			var got []string
			for _, m := range records {
				require.NotNil(t, m.Value, "an empty line is no tombstone")
				got = append(got, string(m.Key)+"="+string(m.Value))
			}
			assert.Equal(t, c.want, got)
		})
	}
}
