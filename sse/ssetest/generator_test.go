package ssetest_test

import (
	"bytes"
	"compress/zlib"
	"encoding/json"
	"math"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
	"pgregory.net/rapid"

	"github.com/millrace/millrace/sse/ssetest"
)

func arrival(i int) time.Time { return epoch.Add(time.Duration(i) * 35 * time.Millisecond) }

func generate(seed uint64, n int) []ssetest.Event {
	changes, events := ssetest.NewGenerator(seed), make([]ssetest.Event, n)
	for i := range events {
		events[i] = changes.Next(arrival(i))
	}
	return events
}

func TestGeneratorInvariants(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		seed := rapid.Uint64().Draw(t, "seed")
		events := generate(seed, 30)
		require.Equal(t, events, generate(seed, 30))
		require.NotEqual(t, events[0], generate(seed+1, 1)[0])
		require.Equal(t, epoch, gjson.Get(events[0].Data, "meta.dt").Time().UTC())
		for i, event := range events {
			require.True(t, json.Valid([]byte(event.Data)) && utf8.ValidString(event.Data), event.Data)
			require.False(t, gjson.Get(event.Data, "meta.dt").Time().After(arrival(i)))
		}
	})
}

func TestGeneratorShapes(t *testing.T) {
	const n = 6000
	seen, ids, revisions := map[string]int{}, map[string]bool{}, map[string]int64{}
	var previous time.Time
	for _, event := range generate(1, n) {
		require.True(t, gjson.Valid(event.Data), event.Data)
		e := gjson.Parse(event.Data).Map()
		ids[e["meta"].Get("id").Str] = true
		dt, page, revision := e["meta"].Get("dt").Time(), e["wiki"].Str+"/"+e["title"].Str, e["revision"].Get("new").Int()
		for trait, has := range map[string]bool{
			e["type"].Str: true, "no id": !e["id"].Exists(), "null id": e["id"].Raw == "null", "64 bits": revision > math.MaxInt32,
			"object": e["log_params"].IsObject(), "array": e["log_params"].IsArray(), "string": e["log_params"].Type == gjson.String,
			"tie": dt.Equal(previous), "backward": dt.Before(previous), "years old": dt.Year() < 2025, "no user": !e["user"].Exists(),
			"page again": revisions[page] > 0, "control": strings.ContainsFunc(e["comment"].Str, unicode.IsControl),
		} {
			if has {
				seen[trait]++
			}
		}
		for _, script := range []string{"Cyrillic", "Han", "Arabic", "Devanagari"} {
			if first, _ := utf8.DecodeRuneInString(e["title"].Str); unicode.Is(unicode.Scripts[script], first) {
				seen[script]++
			}
		}
		if revision > 0 {
			require.Greater(t, revision, revisions[page])
			revisions[page] = revision
		}
		previous = dt
	}
	assert.Len(t, ids, n)
	for trait := range strings.SplitSeq("new,log,142,no id,null id,64 bits,object,array,string,tie,backward,years old,no user,control,Cyrillic,Han,Arabic,Devanagari", ",") {
		assert.Positive(t, seen[trait], trait)
	}
	assert.InDelta(t, 0.65, float64(seen["edit"])/n, 0.05)
	assert.InDelta(t, 0.30, float64(seen["categorize"])/n, 0.05)
	assert.Greater(t, seen["page again"], n/20)
}

// The expected figures are those of 863 real events of September 2024.
func TestGeneratorSizeAndCompressibility(t *testing.T) {
	events := start(t, wikimedia).Publish(generate(1, 863)...)
	measure := func(batch int) (size, ratio float64) {
		var packed bytes.Buffer
		for chunk := range slices.Chunk(events, batch) {
			w := zlib.NewWriter(&packed)
			for _, event := range chunk {
				n, err := w.Write([]byte(event.Data + "\n"))
				require.NoError(t, err)
				size += float64(n)
			}
			require.NoError(t, w.Close())
		}
		return size, size / float64(packed.Len())
	}
	size, ratio := measure(len(events))
	assert.InEpsilon(t, 1319, size/863, 0.05)
	assert.InEpsilon(t, 6.5, ratio, 0.1)
	_, ratio = measure(30)
	assert.InEpsilon(t, 5.4, ratio, 0.1)
}

func TestCanaryAndStream(t *testing.T) {
	changes := ssetest.NewGenerator(1)
	changes.Stream = "mediawiki.page-create"
	canary := gjson.Parse(changes.Canary(epoch).Data)
	assert.JSONEq(t, `["$schema","meta"]`, canary.Get("@keys").Raw)
	assert.Equal(t, "canary", canary.Get("meta.domain").Str)
	assert.Equal(t, changes.Stream, gjson.Get(changes.Next(epoch).Data, "meta.stream").Str)
}

func BenchmarkGenerateAndPublish(b *testing.B) {
	feed, changes := start(b, ssetest.Options{Wikimedia: true, Retention: 1000}), ssetest.NewGenerator(1)
	b.ReportAllocs()
	for i := 0; b.Loop(); i++ {
		feed.Publish(changes.Next(arrival(i)))
	}
}
