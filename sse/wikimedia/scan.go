package wikimedia

import (
	"encoding/json"
	"strconv"
	"strings"
)

// A scanner walks JSON text once, without copying or checking it. It jumps from
// quote to quote, which makes it several times as fast as a general parser on
// the long strings of an event. Text that is cut short just ends the walk.
type scanner struct{ rest string }

// skip passes spaces and separators, and returns the next byte, or 0 at the end.
func (s *scanner) skip() byte {
	for ; s.rest != ""; s.rest = s.rest[1:] {
		if c := s.rest[0]; c > ' ' && c != ',' && c != ':' {
			return c
		}
	}
	return 0
}

// enter steps into the next value if it opens with c, and otherwise passes it.
func (s *scanner) enter(c byte) bool {
	if s.skip() != c {
		s.value()
		return false
	}
	s.rest = s.rest[1:]
	return true
}

// more reports whether the object or array goes on, and otherwise leaves it.
func (s *scanner) more() bool {
	c := s.skip()
	if c == '}' || c == ']' {
		s.rest = s.rest[1:]
		return false
	}
	return c != 0
}

// find goes to the value of the object's member with that name.
func (s *scanner) find(name string) bool {
	for s.more() {
		if s.text() == name {
			return true
		}
		s.value()
	}
	return false
}

// value passes the next value, and returns its text.
func (s *scanner) value() string {
	s.skip()
	start := s.rest
	for depth := 0; ; {
		n := 1
		switch s.skip() {
		case 0:
			return ""
		case '"':
			n = quotedLength(s.rest)
		case '{', '[':
			depth++
		case '}', ']':
			depth--
		default:
			for n < len(s.rest) && s.rest[n] > ' ' && s.rest[n] != ',' && s.rest[n] != '}' && s.rest[n] != ']' {
				n++
			}
		}
		if s.rest = s.rest[n:]; depth <= 0 {
			return start[:len(start)-len(s.rest)]
		}
	}
}

func quotedLength(text string) int {
	for n := 1; ; {
		i := strings.IndexByte(text[n:], '"')
		if i < 0 {
			return len(text)
		}
		n += i + 1
		slashes := 0
		for text[n-2-slashes] == '\\' {
			slashes++
		}
		if slashes%2 == 0 {
			return n
		}
	}
}

// text passes the next value, and returns it if it is a string.
func (s *scanner) text() string {
	v := s.value()
	switch {
	case len(v) < 2 || v[0] != '"' || v[len(v)-1] != '"':
		return ""
	case strings.IndexByte(v, '\\') < 0:
		return v[1 : len(v)-1]
	}
	var unescaped string
	_ = json.Unmarshal([]byte(v), &unescaped) // a broken string reads as empty
	return unescaped
}

// number passes the next value, and returns it if it is an integer.
func (s *scanner) number() int64 {
	n, _ := strconv.ParseInt(s.value(), 10, 64)
	return n
}
