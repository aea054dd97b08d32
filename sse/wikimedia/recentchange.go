package wikimedia

import (
	"encoding/json"
	"time"
)

// RecentChange is an event of the recentchange stream, for encoding/json.
// A pointer is nil where the event has no such field, or has null.
type RecentChange struct {
	Schema string `json:"$schema"`
	Meta   Meta   `json:"meta"`

	// ID numbers the change within its wiki. Some log events have none.
	ID *int64 `json:"id,omitempty"`

	// Type is usually "edit", "new", "log", "categorize" or "external",
	// but extensions add their own.
	Type string `json:"type"`

	// Timestamp is when the change was made, in seconds since 1970.
	// That of a log event can be years old.
	Timestamp int64 `json:"timestamp"`

	Wiki      string `json:"wiki"`
	Namespace int    `json:"namespace"`
	Title     string `json:"title"`
	TitleURL  string `json:"title_url,omitempty"`
	NotifyURL string `json:"notify_url,omitempty"`

	// User is empty where it has been hidden.
	User          string `json:"user,omitempty"`
	Bot           bool   `json:"bot"`
	Comment       string `json:"comment"`
	ParsedComment string `json:"parsedcomment"` // HTML

	// Edits and new pages have these. Patrolled is nil on a wiki that does not patrol.
	Minor     *bool   `json:"minor,omitempty"`
	Patrolled *bool   `json:"patrolled,omitempty"`
	Length    *OldNew `json:"length,omitempty"` // of the page, in bytes
	Revision  *OldNew `json:"revision,omitempty"`

	// Log events have these. LogParams is an object, an array or a string.
	LogID            *int64          `json:"log_id,omitempty"`
	LogType          string          `json:"log_type,omitempty"`
	LogAction        string          `json:"log_action,omitempty"`
	LogActionComment string          `json:"log_action_comment,omitempty"`
	LogParams        json.RawMessage `json:"log_params,omitempty"`

	ServerURL        string `json:"server_url"`
	ServerName       string `json:"server_name"`
	ServerScriptPath string `json:"server_script_path"`
}

// OldNew is a value before and after an edit. A new page has no Old.
type OldNew struct {
	Old *int64 `json:"old,omitempty"`
	New *int64 `json:"new,omitempty"`
}

// Meta is the part that the events of all streams have.
type Meta struct {
	ID        string    `json:"id"`  // unique, and the same in every replay
	URI       string    `json:"uri"` // the page's
	RequestID string    `json:"request_id"`
	Time      time.Time `json:"dt"`
	Domain    string    `json:"domain"`
	Stream    string    `json:"stream"`

	// Where the event lies in Wikimedia's own Kafka. Offset differs between
	// its datacenters.
	Topic     string `json:"topic"`
	Partition int32  `json:"partition"`
	Offset    int64  `json:"offset"`
}
