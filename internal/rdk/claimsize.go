//go:build cgo

package rdk

import (
	"encoding/json"

	"github.com/millrace/millrace"
)

// ClaimedSize returns the size that a claim check gives for its payload, up to
// 1 GiB, or 0 for any other record.
func ClaimedSize(m millrace.Message) int {
	var ref reference
	if !IsClaim(m) || json.Unmarshal(m.Value, &ref) != nil {
		return 0
	}
	return min(max(ref.Size, 0), 1<<30)
}
