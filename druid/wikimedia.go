package druid

// Wikimedia returns the Spec for a topic of Wikimedia's recentchange events,
// with brokers as Druid sees them.
//
// A row's time is the event's meta.dt. Beside the event's own top-level fields
// it has meta_id, which is unique to the event, domain, length_old, length_new,
// and delta: the bytes that an edit added. The flags bot, minor and patrolled
// are 0 or 1, so write "WHERE bot = 1".
func Wikimedia(topic string, brokers ...string) Spec {
	return Spec{
		Topic:      topic,
		Brokers:    brokers,
		TimeColumn: "dt",
		TimeFormat: "iso",
		Columns: []Column{
			{Name: "dt", Path: "$.meta.dt"},
			{Name: "wiki", Type: "string"},
			{Name: "domain", Type: "string", Path: "$.meta.domain"},
			{Name: "type", Type: "string"},
			{Name: "namespace", Type: "long"},
			{Name: "title", Type: "string"},
			{Name: "user", Type: "string"},
			{Name: "bot", Type: "long"},
			{Name: "minor", Type: "long"},
			{Name: "patrolled", Type: "long"},
			{Name: "length_old", Type: "long", Path: "$.length.old"},
			{Name: "length_new", Type: "long", Path: "$.length.new"},
			// A new page has no old length.
			{Name: "delta", Type: "long", Expression: "length_new - nvl(length_old, 0)"},
			{Name: "id", Type: "long"},
			{Name: "timestamp", Type: "long"},
			{Name: "meta_id", Type: "string", Path: "$.meta.id"},
			// An object in some events and an array in others.
			{Name: "log_params", Type: "json"},
		},
	}
}
