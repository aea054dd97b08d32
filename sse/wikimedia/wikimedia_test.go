package wikimedia_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
	"go.uber.org/goleak"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/sse"
	"github.com/millrace/millrace/sse/ssetest"
	"github.com/millrace/millrace/sse/wikimedia"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// sink keeps the meta.id of each record, and the checkpoint.
type sink struct {
	mu         sync.Mutex
	ids        []string
	checkpoint []byte
	refuse     string // a meta.id
}

func (s *sink) Open(context.Context) ([]byte, error) { return s.checkpoint, nil }

func (s *sink) Commit(_ context.Context, batch []millrace.Message, checkpoint []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	ids := s.ids
	for i, m := range batch {
		meta := gjson.GetBytes(m.Value, "meta")
		if string(m.Key) != meta.Get("uri").Str {
			return fmt.Errorf("the key %q is not the page", m.Key)
		}
		if ids = append(ids, meta.Get("id").Str); meta.Get("id").Str == s.refuse {
			return &millrace.RefusedError{Index: i, Err: millrace.ErrTooLarge}
		}
	}
	s.ids, s.checkpoint = ids, bytes.Clone(checkpoint)
	return nil
}

// A rig is a feed, a bridge from it, and the events that the bridge should store.
type rig struct {
	*testing.T
	feed   *ssetest.Server
	events *ssetest.Generator
	now    time.Time
	want   []string
	sink   *sink
	bridge *sse.Bridge
	errs   []error
}

func newRig(t *testing.T) *rig {
	r := &rig{T: t, events: ssetest.NewGenerator(1), now: time.Now().Add(-time.Hour), sink: new(sink)}
	r.feed = ssetest.NewServer(&ssetest.Options{Wikimedia: true})
	t.Cleanup(r.feed.Close)
	source := sse.Source{URL: r.feed.URL, Rule: wikimedia.Rule{Since: r.now}, Backoff: millrace.Backoff{Min: time.Millisecond}}
	r.bridge = &sse.Bridge{Source: source, Sink: r.sink, Topic: "edits", CommitInterval: time.Millisecond,
		OnError: func(err error) { r.errs = append(r.errs, err) }}
	return r
}

func (r *rig) publish(n int) {
	for range n {
		e := r.events.Next(r.now)
		r.feed.Publish(e)
		r.want, r.now = append(r.want, gjson.Get(e.Data, "meta.id").Str), r.now.Add(20*time.Millisecond)
	}
}

// start runs the bridge until stop is called.
func (r *rig) start() (stop func()) {
	ctx, cancel := context.WithCancel(r.Context())
	var wg sync.WaitGroup
	wg.Go(func() { assert.NoError(r, r.bridge.Run(ctx)) })
	r.Cleanup(wg.Wait)
	return func() { cancel(); wg.Wait() }
}

func (r *rig) await(condition func() bool) {
	r.Helper()
	require.Eventually(r, func() bool {
		r.sink.mu.Lock()
		defer r.sink.mu.Unlock()
		return condition()
	}, 20*time.Second, time.Millisecond)
}

func (r *rig) awaitAll() {
	r.Helper()
	r.await(func() bool { return len(r.sink.ids) > 0 && r.sink.ids[len(r.sink.ids)-1] == r.want[len(r.want)-1] })
}

// catchUp runs the bridge until it has the last event, and checks all that it has stored.
func (r *rig) catchUp() {
	r.Helper()
	stop := r.start()
	r.awaitAll()
	stop()
	require.Equal(r, r.want, r.sink.ids)
}

func TestCutsRestartsAndSwitches(t *testing.T) {
	r := newRig(t)
	for i := range 8 {
		r.publish(100)
		r.feed.Publish(r.events.Canary(r.now))
		if i%3 == 2 {
			r.feed.SwitchDatacenter()
		}
		r.publish(50)
		r.feed.CutAfter(60+10*i, 300)
		r.feed.SwitchCluster()
		r.catchUp()
	}
	assert.Zero(t, r.bridge.Stats().Gaps)
	for _, req := range r.feed.Requests() {
		assert.NotContains(t, req.Header.Get("Last-Event-ID"), "offset")
	}
	assert.Less(t, len(r.sink.checkpoint), 5000)
}

func TestLiveStart(t *testing.T) {
	r := newRig(t)
	r.bridge.Source.Rule, r.now = wikimedia.Rule{}, time.Now().Add(-time.Second)
	r.publish(50) // before the start
	r.want, r.events = nil, ssetest.NewGenerator(2)
	stop := r.start()
	r.await(func() bool { return r.sink.checkpoint != nil })
	r.publish(3)
	r.awaitAll()
	r.feed.SendError("boom")
	r.publish(3)
	r.awaitAll()
	stop()
	assert.Equal(t, r.want, r.sink.ids, "a rewind does not bring what came before the start")
	assert.ErrorContains(t, errors.Join(r.errs...), "boom")
}

func TestStoppedBeforeTheFirstEvent(t *testing.T) {
	r := newRig(t)
	r.bridge.Source.Rule, r.now = wikimedia.Rule{}, time.Now().Add(time.Minute)
	stop := r.start()
	r.await(func() bool { return r.sink.checkpoint != nil })
	stop()
	r.publish(10)
	r.catchUp()
}

func TestLiveStartOnARecording(t *testing.T) {
	r := newRig(t)
	r.bridge.Source.Rule, r.now = wikimedia.Rule{}, time.Date(2024, 9, 1, 0, 0, 0, 0, time.UTC)
	stop := r.start()
	r.await(func() bool { return r.sink.checkpoint != nil })
	r.publish(10)
	r.awaitAll()
	stop()
	r.feed.SwitchDatacenter()
	r.publish(10)
	r.catchUp()
	assert.Zero(t, r.bridge.Stats().Gaps)
}

func TestSinceInTheURL(t *testing.T) {
	r := newRig(t)
	r.publish(20)
	r.want, r.events = nil, ssetest.NewGenerator(2)
	r.bridge.Source.Rule, r.bridge.Source.URL = wikimedia.Rule{}, fmt.Sprint(r.feed.URL, "?since=", r.now.UnixMilli())
	r.publish(20)
	r.catchUp()

	r.bridge.Source.URL = r.feed.URL + "?since=2001-01-01"
	r.publish(20)
	r.catchUp()

	r.bridge.Source.URL = r.feed.URL + "?since=yesterday"
	assert.ErrorContains(t, r.bridge.Run(t.Context()), "since must be like")
}

func TestAddingAndRemovingAStream(t *testing.T) {
	r := newRig(t)
	changes, creations := r.events, ssetest.NewGenerator(2)
	creations.Stream = "mediawiki.page-create"
	r.publish(200)
	r.catchUp()
	for _, streams := range []string{"page-create,recentchange", "recentchange,page-create", "recentchange"} {
		r.bridge.Source.URL = strings.Replace(r.feed.URL, "recentchange", streams, 1)
		r.publish(10)
		r.events = creations
		if r.publish(10); streams == "recentchange" {
			r.want = r.want[:len(r.want)-10]
		}
		r.events = changes
		r.publish(10)
		r.catchUp()
	}
}

func TestGap(t *testing.T) {
	r := newRig(t)
	r.publish(10)
	r.catchUp()

	r.feed.Expire()
	r.events = ssetest.NewGenerator(2)
	r.publish(10)
	r.catchUp()
	assert.Zero(t, r.bridge.Stats().Gaps, "only what was stored has expired")

	r.publish(10)
	r.want = r.want[:20]
	r.feed.Expire()
	r.publish(10)
	r.catchUp()
	assert.EqualValues(t, 1, r.bridge.Stats().Gaps)
	assert.ErrorIs(t, errors.Join(r.errs...), sse.ErrGap)

	r = newRig(t)
	r.bridge.Source.Rule = wikimedia.Rule{Since: r.now.AddDate(0, -2, 0)}
	r.bridge.OnError = nil
	var logged strings.Builder
	log.SetOutput(&logged) // where slog's default logger writes
	defer log.SetOutput(os.Stderr)
	r.publish(10)
	r.catchUp()
	assert.EqualValues(t, 1, r.bridge.Stats().Gaps, "Since is older than the feed")
	assert.Contains(t, logged.String(), sse.ErrGap.Error(), "with no hook and no logger")
}

func TestStopsAtARefusedEventAndCanPassIt(t *testing.T) {
	r := newRig(t)
	r.publish(300)
	r.sink.refuse = r.want[200]
	require.ErrorIs(t, r.bridge.Run(t.Context()), millrace.ErrTooLarge)
	assert.Equal(t, r.want[:200], r.sink.ids)

	// An event over the limit is known by its start, so a replay does not reject it again.
	rejected := 0
	r.bridge.Source.OnReject = func(context.Context, sse.Event, error) error { rejected++; return nil }
	r.bridge.Source.MaxEventSize = 100_000
	large := r.events.Next(r.now).Data
	r.feed.Publish(ssetest.Event{Data: large[:len(large)-1] + `,"x":"` + strings.Repeat("x", 200_000) + `"}`})
	r.want = append(r.want[:200], r.want[201:]...)
	for range 2 {
		r.publish(5)
		r.catchUp()
	}
	assert.Equal(t, 2, rejected)
}

func TestOtherFeedsAreRefused(t *testing.T) {
	r := newRig(t)
	r.publish(1)
	r.catchUp()
	r.bridge.Source.Rule = nil
	assert.ErrorContains(t, r.bridge.Run(t.Context()), `the checkpoint is for the feed "wikimedia:`)

	plain := ssetest.NewServer(nil)
	defer plain.Close()
	plain.Publish(ssetest.Event{Data: "{}"})
	assert.ErrorContains(t, sse.Source{URL: plain.URL, Rule: wikimedia.Rule{}}.Run(t.Context(), sse.Handler{}), "not an event of Wikimedia's")
}

func TestSource(t *testing.T) {
	source := wikimedia.Source("recentchange", "a/b?c")
	assert.Equal(t, "https://stream.wikimedia.org/v2/stream/recentchange,a%2Fb%3Fc", source.URL)
	assert.Equal(t, wikimedia.Rule{}, source.Rule)
}

func TestRecentChange(t *testing.T) {
	events := ssetest.NewGenerator(3)
	for range 3000 {
		data := events.Next(time.Now()).Data
		var change wikimedia.RecentChange
		decoder := json.NewDecoder(strings.NewReader(data))
		decoder.DisallowUnknownFields()
		require.NoError(t, decoder.Decode(&change), data)
		require.Equal(t, gjson.Get(data, "patrolled").IsBool(), change.Patrolled != nil)
		require.Equal(t, gjson.Get(data, "log_params").Raw, string(change.LogParams))
		if id := gjson.Get(data, "id"); id.Type == gjson.Number {
			require.Equal(t, id.Int(), *change.ID)
		} else {
			require.Nil(t, change.ID)
		}
	}
}
