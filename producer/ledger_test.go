package producer

import (
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// However sends, reports and flushes interleave, a flush ends exactly when the
// records before it are reported, and each failure is told once.
func TestAFlushWaitsForExactlyTheEarlierRecords(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		type record struct {
			number int
			ticket *ticket
		}
		var l ledger
		l.init()
		var open []record
		var sent, failed int
		flushes := map[int]func() bool{}
		t.Repeat(map[string]func(*rapid.T){
			"send": func(t *rapid.T) {
				ticket, err := l.admit(nil, 0)
				require.NoError(t, err)
				open = append(open, record{sent, ticket})
				sent++
			},
			"report": func(t *rapid.T) {
				if len(open) == 0 {
					t.Skip()
				}
				i := rapid.IntRange(0, len(open)-1).Draw(t, "which")
				var err error
				if rapid.Bool().Draw(t, "fails") {
					err = errors.New("failed")
					failed++
				}
				l.mu.Lock()
				l.settle(open[i].ticket, err)
				l.unlock()
				open = slices.Delete(open, i, i+1)
			},
			"flush": func(*rapid.T) { flushes[sent] = l.seal() },
			"": func(t *rapid.T) {
				for before, finished := range flushes {
					require.Equal(t, len(open) == 0 || open[0].number >= before, finished())
				}
				require.Equal(t, failed, l.unseen.count)
				require.EqualValues(t, len(open), l.stats.Pending)
			},
		})
	})
}
