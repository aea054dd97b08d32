package wikimedia

import (
	"encoding/binary"
	"slices"
)

// Times are in milliseconds, as the feed gives them.
const (
	// rewind is how far before its newest event a partition resumes. Any amount
	// is exact on one cluster; this much covers a small difference between two.
	rewind = 2000

	// Ids are kept this much longer than a replay should need them, for the
	// same reason. They cost 8 bytes each in every checkpoint.
	slack = 500

	spanLength = 250 // ids are forgotten a span at a time

	// A step forward of more than leap counts only once the next event agrees,
	// so that one event with a wrong date cannot carry the position off.
	leap = 60_000

	maxIDs    = 50_000 // over all partitions, so that a checkpoint fits a record
	maxStrays = 16
)

// A partition is the position in one of the feed's topic-partitions.
//
// Asked for a time, the server starts at the first event in its log that is at
// least that new, and sends all that follows, whatever its date. So a time no
// later than Newest loses nothing, and brings again only the events that
// arrived after the first one that new. Those are the ones in Seen.
type partition struct {
	Topic     string `json:"topic"`
	Partition int64  `json:"partition"`
	From      int64  `json:"from"`   // the time to ask for; it never goes back
	Newest    int64  `json:"newest"` // the highest time seen
	Offset    int64  `json:"offset"` // of the last event; only ever compared
	Seen      []span `json:"seen,omitempty"`

	// Leap is the last event, if it leapt ahead. Strays are those that the next
	// event did not follow: every replay starts at them until their date comes.
	Leap   *stray   `json:"leap,omitempty"`
	Strays []uint64 `json:"strays,omitempty"`

	ids map[uint64]struct{} // those in Seen

	// On this connection:
	joined bool // the replay has reached a remembered event, or a new one
	active bool // a new event has come
}

// A span holds the ids of events that arrived one after another.
type span struct {
	Newest int64  `json:"newest"` // the partition's, when the last of them arrived
	IDs    []byte `json:"ids"`    // 8 bytes each
}

type stray struct {
	Time int64  `json:"time"`
	ID   uint64 `json:"id"`
}

func (s span) hashes(yield func(uint64) bool) {
	for ids := s.IDs; len(ids) >= 8 && yield(binary.BigEndian.Uint64(ids)); {
		ids = ids[8:]
	}
}

// repeat reports whether a has been dealt with, or lies before the start.
func (p *partition) repeat(a arrival) bool {
	if slices.Contains(p.Strays, a.hash) {
		return true
	}
	if _, ok := p.ids[a.hash]; ok {
		p.joined = true
		return true
	}
	// A replay can begin before the oldest remembered event: at a stray, or
	// before the point at which the bridge first joined the live feed. Offsets
	// differ between clusters, so they only confirm that.
	return !p.joined && a.time <= p.Newest && a.offset < p.Offset
}

// add moves past a new event. start is the time at which the feed was joined.
func (p *partition) add(a arrival, start int64, limit int) {
	p.joined, p.active, p.Offset = true, true, a.offset
	leaps := a.time > max(p.Newest, p.From, start)+leap
	if last := p.Leap; last != nil && leaps {
		p.Newest = min(last.Time, a.time)
		if n := len(p.Seen); n > 0 {
			p.Seen[n-1].Newest = p.Newest // it holds that event
		}
		leaps = a.time > p.Newest+leap
		p.Seen = append(p.Seen, span{Newest: p.Newest})
	}
	if last := p.Leap; last != nil && last.Time > p.Newest+leap {
		p.Strays = append(p.Strays[max(len(p.Strays)-maxStrays+1, 0):], last.ID)
	}
	if p.Leap = nil; leaps {
		p.Leap = &stray{a.time, a.hash}
	} else {
		p.Newest = max(p.Newest, a.time)
	}

	n := len(p.Seen)
	if n == 0 || p.Seen[n-1].Newest/spanLength != p.Newest/spanLength || len(p.Seen[n-1].IDs)/8 > limit/16 {
		p.Seen = append(p.Seen, span{})
	}
	last := &p.Seen[len(p.Seen)-1]
	last.Newest, last.IDs = p.Newest, binary.BigEndian.AppendUint64(last.IDs, a.hash)
	p.ids[a.hash] = struct{}{}

	// On a very dense feed, rewind less rather than remember more.
	for len(p.ids) > limit && len(p.Seen) > 1 {
		p.From = max(p.From, min(p.Seen[0].Newest+1, p.Newest))
		p.forget()
	}
	p.moveTo(p.Newest - rewind)
}

// moveTo raises From, and forgets the events that a replay will not bring.
func (p *partition) moveTo(from int64) {
	p.From = max(p.From, from)
	// The last span stays: an event of it may be newer than the span says.
	for len(p.Seen) > 1 && p.Seen[0].Newest < p.From-slack {
		p.forget()
	}
}

func (p *partition) forget() {
	for hash := range p.Seen[0].hashes {
		delete(p.ids, hash)
	}
	p.Seen = p.Seen[1:]
}
