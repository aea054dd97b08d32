//go:build cgo

package admin

import (
	"errors"
	"math/big"
	"regexp"
	"strconv"
	"strings"
)

// unit is one multiple of a scale's base. Its first name is the one printed.
type unit struct {
	size  int64
	names []string
}

// scale reads and prints whole quantities, such as "1h30m" or "1.5GiB".
type scale struct {
	units []unit // in order of preference for printing
	hint  string
}

var (
	millis = &scale{[]unit{
		{86_400_000, []string{"d", "day", "days"}},
		{3_600_000, []string{"h", "hr", "hrs", "hour", "hours"}},
		{60_000, []string{"m", "min", "mins", "minute", "minutes"}},
		{1000, []string{"s", "sec", "secs", "second", "seconds"}},
		{1, []string{"ms", "millisecond", "milliseconds"}},
		{604_800_000, []string{"w", "week", "weeks"}},
	}, "write whole milliseconds, or a time in ms, s, m, h, d or w, such as 7d or 1h30m"}

	octets = &scale{[]unit{
		{1 << 40, []string{"TiB", "Ti"}},
		{1 << 30, []string{"GiB", "Gi"}},
		{1 << 20, []string{"MiB", "Mi"}},
		{1e12, []string{"TB"}},
		{1e9, []string{"GB"}},
		{1e6, []string{"MB"}},
		{1 << 10, []string{"KiB", "Ki"}},
		{1e3, []string{"kB"}},
		{1, []string{"B", "byte", "bytes"}},
	}, "write whole bytes, or a size in KiB, MiB, GiB or TiB (powers of 1024) or kB, MB, GB or TB (of 1000), such as 3MiB"}

	term = regexp.MustCompile(`^(\d+(?:\.\d+)?)[\s\p{Zs}]*([A-Za-z]+)[\s\p{Zs}]*`)
)

// parseWhole also takes 6.0, as programs write it, but not 6.000, which may be
// six thousand.
func parseWhole(text string, bits int) (int64, error) {
	return strconv.ParseInt(strings.TrimSuffix(text, ".0"), 10, bits)
}

func (s *scale) parse(text string) (int64, error) {
	if n, err := parseWhole(text, 64); err == nil {
		return n, nil
	}
	if text == "" || len(text) > 100 {
		return 0, errors.New(s.hint)
	}
	sum := new(big.Rat)
	for text != "" {
		match := term.FindStringSubmatch(text)
		if match == nil || s.size(match[2]) == 0 {
			return 0, errors.New(s.hint)
		}
		count, _ := new(big.Rat).SetString(match[1])
		sum.Add(sum, count.Mul(count, big.NewRat(s.size(match[2]), 1)))
		text = text[len(match[0]):]
	}
	if !sum.IsInt() {
		return 0, errors.New(s.hint)
	}
	if !sum.Num().IsInt64() {
		return 0, errors.New("it is more than Kafka can hold")
	}
	return sum.Num().Int64(), nil
}

// size returns the named unit's size, or 0.
func (s *scale) size(name string) int64 {
	for _, u := range s.units {
		for _, known := range u.names {
			// A capital M may mean months as well as minutes.
			if strings.EqualFold(name, known) && name != "M" {
				return u.size
			}
		}
	}
	return 0
}

// format uses the first unit that leaves no fraction.
func (s *scale) format(n int64) string {
	for _, u := range s.units {
		if n > 0 && u.size > 1 && n%u.size == 0 {
			return strconv.FormatInt(n/u.size, 10) + u.names[0]
		}
		if u.size == 1 {
			break
		}
	}
	return strconv.FormatInt(n, 10)
}
