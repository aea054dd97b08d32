package wikimedia_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/sse"
	"github.com/millrace/millrace/sse/ssetest"
	"github.com/millrace/millrace/sse/wikimedia"
)

type discard struct{}

func (discard) Open(context.Context) ([]byte, error)                     { return nil, nil }
func (discard) Commit(context.Context, []millrace.Message, []byte) error { return nil }

// recording is a transport that sends its bytes once, and then 204.
type recording struct{ *bytes.Reader }

func (r recording) RoundTrip(*http.Request) (*http.Response, error) {
	resp := &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Content-Type": {"text/event-stream"}}, Body: io.NopCloser(r)}
	if r.Len() == 0 {
		resp.StatusCode = http.StatusNoContent
	}
	return resp, nil
}

// BenchmarkBridge takes a backlog from bytes to batches, with no network and no Kafka.
func BenchmarkBridge(b *testing.B) {
	const n = 50_000
	var wire bytes.Buffer
	events, start := ssetest.NewGenerator(1), time.Now()
	for i := range n {
		const topic = `"topic":"eqiad.mediawiki.recentchange","partition":0`
		data := events.Next(start.Add(time.Duration(i) * 20 * time.Millisecond)).Data
		data = strings.Replace(data, `"meta":{`, fmt.Sprintf(`"meta":{%s,"offset":%d,`, topic, 5_000_000_000+i), 1)
		fmt.Fprintf(&wire, "event: message\nid: [{%s,\"timestamp\":%d},%s]\ndata: %s\n\n", topic, gjson.Get(data, "meta.dt").Time().UnixMilli()+1,
			`{"topic":"codfw.mediawiki.recentchange","partition":0,"offset":-1}`, data)
	}
	for name, rule := range map[string]sse.Rule{"plain": nil, "wikimedia": wikimedia.Rule{Since: start}} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(wire.Len()))
			b.ReportAllocs()
			for b.Loop() {
				source := sse.Source{URL: "http://feed.invalid/v2/stream/recentchange", Rule: rule, Backoff: millrace.Backoff{Min: 1},
					HTTPClient: &http.Client{Transport: recording{bytes.NewReader(wire.Bytes())}}}
				bridge := sse.Bridge{Source: source, Sink: discard{}, Topic: "edits"}
				require.NoError(b, bridge.Run(b.Context()))
				require.EqualValues(b, n, bridge.Stats().Written)
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(n*b.N), "ns/event")
		})
	}
}
