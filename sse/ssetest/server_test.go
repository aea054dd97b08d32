package ssetest_test

import (
	"bufio"
	"io"
	"net/http"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/millrace/millrace/sse/ssetest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func start(t testing.TB, opts ssetest.Options) *ssetest.Server {
	feed := ssetest.NewServer(&opts)
	t.Cleanup(feed.Close)
	return feed
}

// response is one whose body the test closes when it ends.
type response struct{ *http.Response }

// get requests the feed's URL plus suffix, with headers as names and values in turn.
func get(t testing.TB, feed *ssetest.Server, suffix string, headers ...string) response {
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, feed.URL+suffix, nil)
	require.NoError(t, err)
	req.Header.Set("User-Agent", "tests/1 (nobody@example.org)")
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	resp, err := feed.Client().Do(req)
	require.NoError(t, err)
	t.Cleanup(func() { _ = resp.Body.Close() })
	return response{resp}
}

// whole reads a response that ends cleanly.
func whole(t *testing.T, resp response) string {
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	return string(body)
}

// broken reads a response that is cut.
func broken(t *testing.T, resp response) string {
	body, err := io.ReadAll(resp.Body)
	require.Error(t, err)
	return string(body)
}

func publish(feed *ssetest.Server, data ...string) {
	for _, d := range data {
		feed.Publish(ssetest.Event{Data: d})
	}
}

func TestReplaysFromLastEventID(t *testing.T) {
	feed := start(t, ssetest.Options{Retry: 2 * time.Second})
	feed.Publish(ssetest.Event{Data: "a"}, ssetest.Event{ID: "x", Type: "t", Data: "b\rid: 9\r\nc"}, ssetest.Event{})
	feed.End()
	const retry, a, b, c = "retry: 2000\n\n", "id: 1\ndata: a\n\n", "id: x\nevent: t\ndata: b\ndata: id: 9\ndata: c\n\n", "id: 3\ndata: \n\n"

	first := get(t, feed, "?token=1")
	assert.Equal(t, "text/event-stream", first.Header.Get("Content-Type"))
	assert.Equal(t, retry+a+b+c, whole(t, first))
	assert.Equal(t, retry+c, whole(t, get(t, feed, "", "Last-Event-ID", "x")))
	assert.Equal(t, retry+a+b+c, whole(t, get(t, feed, "", "Last-Event-ID", "unknown")))
	assert.Equal(t, http.StatusNoContent, get(t, feed, "", "Last-Event-ID", "3").StatusCode)

	requests := feed.Requests()
	require.Len(t, requests, 4)
	assert.Equal(t, "token=1", requests[0].URL.RawQuery)
	assert.Equal(t, "x", requests[1].Header.Get("Last-Event-ID"))
	assert.Equal(t, http.StatusNoContent, requests[3].Status)
	assert.Len(t, feed.Written(), 7)
}

func TestFeedsWithoutReplay(t *testing.T) {
	for want, opts := range map[string]ssetest.Options{"id: 3\ndata: c\n\n": {NoReplay: true}, "data: c\n\n": {NoIDs: true}} {
		feed := start(t, opts)
		publish(feed, "a", "b")
		resp := get(t, feed, "", "Last-Event-ID", "1")
		assert.Equal(t, 1, feed.Connections())
		publish(feed, "c")
		feed.End()
		assert.Equal(t, want, whole(t, resp))
	}
}

func TestCutAfterAtEveryByte(t *testing.T) {
	const a, b = "id: 1\ndata: a\n\n", "id: 2\ndata: b\n\n"
	for n := range len(b) + 2 {
		feed := start(t, ssetest.Options{})
		publish(feed, "a", "b")
		feed.CutAfter(1, n)
		feed.End()
		assert.Equal(t, a+b[:min(n, len(b)-1)], broken(t, get(t, feed, "")))
		assert.Equal(t, []ssetest.Event{{ID: "1", Data: "a"}}, feed.Written())
		assert.Equal(t, b, whole(t, get(t, feed, "", "Last-Event-ID", "1")))
	}
}

func TestCut(t *testing.T) {
	for _, http2 := range []bool{false, true} {
		feed := start(t, ssetest.Options{HTTP2: http2})
		resp := get(t, feed, "")
		assert.Equal(t, http2, resp.ProtoMajor == 2)
		feed.Cut()
		publish(feed, "too late")
		assert.Empty(t, broken(t, resp))
		assert.Zero(t, feed.Connections())
	}
}

func TestMaxAge(t *testing.T) {
	assert.Empty(t, broken(t, get(t, start(t, ssetest.Options{MaxAge: time.Millisecond}), "")))
}

func TestStall(t *testing.T) {
	feed := start(t, ssetest.Options{})
	feed.Stall()
	publish(feed, "a")
	feed.End()
	resp := get(t, feed, "")
	assert.Never(t, func() bool { return len(feed.Written()) > 0 }, 100*time.Millisecond, 10*time.Millisecond)
	feed.Resume()
	assert.Equal(t, "id: 1\ndata: a\n\n", whole(t, resp))
}

func TestRefuse(t *testing.T) {
	feed := start(t, ssetest.Options{})
	feed.Refuse(2, http.StatusTooManyRequests, 1500*time.Millisecond)
	feed.Refuse(0, http.StatusTeapot, 0)
	feed.Refuse(-1, http.StatusServiceUnavailable, 0)
	for _, want := range []string{"429 2", "429 2", "503 ", "503 ", "503 "} {
		resp := get(t, feed, "")
		assert.Equal(t, want, resp.Status[:4]+resp.Header.Get("Retry-After"))
		assert.Contains(t, whole(t, resp), `"message":`)
	}
	feed.Resume()
	assert.Equal(t, http.StatusOK, get(t, feed, "").StatusCode)
}

func TestCommentAndError(t *testing.T) {
	feed := start(t, ssetest.Options{})
	resp := get(t, feed, "")
	feed.Comment("still\ndata: here")
	feed.SendError("oops")
	assert.Equal(t, ":still\n:data: here\nevent: error\ndata: {\"status\":500,\"message\":\"oops\"}\n\n", whole(t, resp))
	assert.Empty(t, feed.Written())
}

func TestRetention(t *testing.T) {
	feed := start(t, ssetest.Options{Retention: 2})
	publish(feed, "a", "b", "c")
	feed.End()
	for range 3 {
		assert.Equal(t, "id: 2\ndata: b\n\nid: 3\ndata: c\n\n", whole(t, get(t, feed, "", "Last-Event-ID", "1")))
	}
	assert.Len(t, feed.Written(), 2)
	assert.Len(t, feed.Requests(), 2)
	feed.Expire()
	publish(feed, "d")
	assert.Equal(t, "id: 4\ndata: d\n\n", whole(t, get(t, feed, "")))
}

func TestRetentionBoundsMemory(t *testing.T) {
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	feed, changes := start(t, ssetest.Options{Wikimedia: true, Retention: 100}), ssetest.NewGenerator(1)
	before := heap()
	for range 5000 { // 6.5 MB
		feed.Publish(changes.Next(epoch))
	}
	assert.Less(t, heap()-before, int64(1<<20))
	runtime.KeepAlive(changes)
}

func TestCloseFreesABlockedWrite(t *testing.T) {
	feed := start(t, ssetest.Options{})
	publish(feed, strings.Repeat("x", 32<<20))
	resp := get(t, feed, "")
	_, err := bufio.NewReader(resp.Body).ReadString('x')
	require.NoError(t, err)
	feed.Close()
	assert.Empty(t, feed.Written())
}

func BenchmarkServeBacklog(b *testing.B) {
	feed, changes := start(b, ssetest.Options{Wikimedia: true}), ssetest.NewGenerator(1)
	for range b.N {
		feed.Publish(changes.Next(epoch))
	}
	feed.End()
	b.ReportAllocs()
	b.ResetTimer()
	n, err := io.Copy(io.Discard, get(b, feed, "?since=0").Body)
	require.NoError(b, err)
	b.SetBytes(n / int64(b.N))
}
