package sse

import (
	"encoding/json"
	"errors"
	"fmt"
)

const checkpointVersion = 1

// A checkpoint is what a Bridge stores with each batch. docs/bridge.md
// describes the format.
type checkpoint struct {
	Version  int             `json:"version"`
	Sequence int64           `json:"sequence"` // of the commit, from 1
	Feed     string          `json:"feed"`
	Topic    string          `json:"topic"`
	Position json.RawMessage `json:"position"` // the Cursor's
}

// parseCheckpoint reads what a Sink returned, and checks that it belongs to
// the feed and topic of want. With nothing stored, the Sequence is 0.
func parseCheckpoint(data []byte, want checkpoint) (checkpoint, error) {
	if data == nil {
		return checkpoint{}, nil
	}
	const wayOut = "give this bridge's sink a new name to start afresh"
	var c checkpoint
	err := json.Unmarshal(data, &c)
	switch {
	case c.Version > checkpointVersion:
		return c, fmt.Errorf("the checkpoint has version %d, and this release reads up to %d: upgrade millrace", c.Version, checkpointVersion)
	case err != nil || c.Version < 1 || c.Sequence < 1 || c.Position == nil:
		return c, errors.New("what the sink holds is not a bridge's checkpoint: " + wayOut)
	case c.Feed != want.Feed:
		return c, fmt.Errorf("the checkpoint is for the feed %q, not %q: %s, or if the feed has only moved, set Bridge.Feed to its old name", c.Feed, want.Feed, wayOut)
	case c.Topic != want.Topic:
		return c, fmt.Errorf("the checkpoint is for the topic %q, not %q: %s", c.Topic, want.Topic, wayOut)
	}
	return c, nil
}
