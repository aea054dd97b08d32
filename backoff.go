package millrace

import (
	"math/rand/v2"
	"time"
)

// Backoff spaces out retries: the pause starts at Min and doubles up to Max.
// A zero field takes the default of the setting that holds the Backoff.
type Backoff struct {
	Min, Max time.Duration
}

// Delay returns the pause after the given number of failures in a row,
// counting from 1. It adds up to a quarter at random, within Max, so that
// clients which failed together do not return together.
//
// Delay takes a zero Min as 100 ms, and a zero Max as 10 s.
func (b Backoff) Delay(failures int) time.Duration {
	if b.Min <= 0 {
		b.Min = 100 * time.Millisecond
	}
	if b.Max <= 0 {
		b.Max = max(10*time.Second, b.Min)
	}
	// Stop short of Max, so that the longest pauses have room to differ too.
	top := max(b.Max-b.Max/5, min(b.Min, b.Max))
	d := min(b.Min, top)
	for ; failures > 1 && d < top; failures-- {
		d += min(d, top-d)
	}
	return d + rand.N(min(d/4, b.Max-d)+1)
}
