package sse

import (
	"bytes"
	"strconv"
	"time"
)

const (
	maxLines = 100_000 // of data in one event

	// The Decoder copies all of an event's data once per line, so it is given
	// a long event in parts.
	partLines = 16

	// headSize is how much of an event past the limits is kept to show.
	headSize = 64 << 10

	maxPause = time.Hour // the longest wait that a server may ask for
)

type frameKind uint8

const (
	frameEvent    frameKind = iota // to be decoded from the framer's text
	frameComment                   // in Data
	frameID                        // a block that only changed the id
	frameTooLarge                  // with the start of its data
)

// A frame is one thing that the feed said.
type frame struct {
	Event
	kind  frameKind
	parts int // how many blocks of the text make up the event
}

// A framer stands between the connection and eventsource's Decoder. It passes
// on only whole blocks that hold data and are within the limits, and none of
// the lines that the Decoder would lose, misread or spend a hand-off on:
// comments, ids, retry times and the default type.
type framer struct {
	maxSize int

	frames []frame
	text   []byte // for the Decoder
	whole  int    // text[:whole] belongs to frames, the rest to the open block
	retry  time.Duration

	partial []byte // a line whose end has not come
	started bool   // past the first line, which may open with a byte order mark
	afterCR bool

	id, framedID string

	// The open block.
	typ         string
	size, lines int
	over        bool // past a limit
	head        string
	excess      int  // bytes seen since
	reported    bool // its frame is out already
}

// lineLimit is the longest line that is kept whole.
func (f *framer) lineLimit() int { return max(f.maxSize, headSize) + len("\ufeffdata: ") }

// write takes the next bytes of the stream, cut anywhere.
func (f *framer) write(p []byte) {
	// Each search runs again only once its last find has been passed.
	lf, cr := -1, -1
	find := func(from int, c byte) int {
		if i := bytes.IndexByte(p[from:], c); i >= 0 {
			return from + i
		}
		return len(p)
	}
	for at := 0; at < len(p); {
		if f.afterCR {
			if f.afterCR = false; p[at] == '\n' {
				at++
				continue
			}
		}
		if lf < at {
			lf = find(at, '\n')
		}
		if cr < at {
			cr = find(at, '\r')
		}
		end := min(lf, cr)
		line := p[at:end]
		f.count(len(line) + 1)
		if end == len(p) || len(f.partial) > 0 {
			room := f.lineLimit() + 1 - len(f.partial)
			f.partial = append(f.partial, line[:min(len(line), room)]...)
			line = f.partial
		}
		if end == len(p) {
			if len(line) > f.lineLimit() && !f.over {
				f.field(line) // refuse it without waiting for its end
			}
			return
		}
		f.field(line)
		f.partial, f.started, f.afterCR = f.partial[:0], true, end == cr
		at = end + 1
	}
}

// count gives a block that is past a limit a while to name its id and type,
// and then reports it without them.
func (f *framer) count(n int) {
	if f.over && !f.reported {
		if f.excess += n; f.excess > max(f.maxSize, 1<<20) {
			f.reportTooLarge()
		}
	}
}

func (f *framer) field(line []byte) {
	long := len(line) > f.lineLimit()
	if !f.started {
		line = bytes.TrimPrefix(line, []byte("\ufeff"))
	}
	if len(line) == 0 {
		f.endBlock()
		return
	}
	name, value, _ := bytes.Cut(line, []byte(":"))
	value = bytes.TrimPrefix(value, []byte(" "))
	switch string(name) {
	case "data":
		f.data(line, value)
	case "id":
		if long {
			f.overflow(nil)
		} else if string(value) != f.id && bytes.IndexByte(value, 0) < 0 {
			f.id = string(value)
		}
	case "event":
		if long {
			f.overflow(nil)
		} else if f.typ = ""; string(value) != "message" {
			f.typ = string(value)
		}
	case "retry":
		if ms, err := strconv.ParseUint(string(value), 10, 64); err == nil {
			f.retry = time.Duration(min(max(ms, 10), uint64(maxPause.Milliseconds()))) * time.Millisecond
		}
	case "":
		if !long {
			f.frames = append(f.frames, frame{kind: frameComment, Event: Event{Data: string(value)}})
		}
	}
}

func (f *framer) data(line, value []byte) {
	if f.over {
		return
	}
	if f.size+f.lines+len(value) > f.maxSize || f.lines == maxLines {
		f.overflow(value)
		return
	}
	if f.lines > 0 && f.lines%partLines == 0 {
		f.text = append(f.text, '\n')
	}
	f.text = append(append(f.text, line...), '\n')
	f.size += len(value)
	f.lines++
}

// overflow gives up the open block, but for the start of its first data line.
// That is value, unless an earlier line came.
func (f *framer) overflow(value []byte) {
	if f.over {
		return
	}
	if f.lines > 0 {
		line, _, _ := bytes.Cut(f.text[f.whole:], []byte("\n"))
		_, value, _ = bytes.Cut(line, []byte(":"))
		value = bytes.TrimPrefix(value, []byte(" "))
	}
	f.over, f.head, f.text = true, string(value[:min(len(value), headSize)]), f.text[:f.whole]
}

// reportTooLarge frames the open block, once, if it is past a limit.
func (f *framer) reportTooLarge() {
	if f.over && !f.reported {
		f.reported = true
		f.add(frame{kind: frameTooLarge, Event: Event{Type: f.typ, Data: f.head}})
	}
}

func (f *framer) endBlock() {
	f.reportTooLarge()
	switch {
	case f.lines > 0 && !f.over:
		if f.typ != "" {
			f.text = append(append(append(f.text, "event: "...), f.typ...), '\n')
		}
		f.text = append(f.text, '\n')
		f.whole = len(f.text)
		f.add(frame{kind: frameEvent, parts: (f.lines + partLines - 1) / partLines})
	case f.id != f.framedID:
		f.add(frame{kind: frameID})
	}
	f.typ, f.size, f.lines, f.over, f.head, f.excess, f.reported = "", 0, 0, false, "", 0, false
}

func (f *framer) add(fr frame) {
	fr.ID, f.framedID = f.id, f.id
	f.frames = append(f.frames, fr)
}

// reset forgets the frames, and their text.
func (f *framer) reset() {
	clear(f.frames)
	f.frames = f.frames[:0]
	if f.whole > 0 {
		f.text, f.whole = append(f.text[:0], f.text[f.whole:]...), 0
	}
}
