package wikimedia

import (
	"cmp"
	"hash/fnv"
	"iter"
)

// An arrival is what the cursor needs to know of an event.
type arrival struct {
	topic     string
	partition int64
	offset    int64 // on the cluster that serves this connection
	time      int64 // Kafka's timestamp in milliseconds, or 0 if the id gives none
	hash      uint64
	page      string
	canary    bool
}

// parse reads the event's meta object and its id, each in one pass.
func parse(id, data string) arrival {
	var a arrival
	identity := data // the schema does not require meta.id
	s := scanner{data}
	for inMeta := s.enter('{') && s.find("meta") && s.enter('{'); inMeta && s.more(); {
		switch s.text() {
		case "uri":
			a.page = s.text()
		case "id":
			identity = cmp.Or(s.text(), identity)
		case "domain":
			a.canary = s.text() == "canary"
		case "topic":
			a.topic = s.text()
		case "partition":
			a.partition = s.number()
		case "offset":
			a.offset = s.number()
		default:
			s.value()
		}
	}
	h := fnv.New64a()
	_, _ = h.Write([]byte(identity))
	a.hash = h.Sum64()

	for e := range entries(id) {
		if e.Topic == a.topic && e.Partition == a.partition {
			a.time = max(e.Timestamp-1, 0) // the server adds 1, which is what loses events
			break
		}
	}
	return a
}

// An entry is one element of an event's id, or of Last-Event-ID.
type entry struct {
	Topic     string `json:"topic"`
	Partition int64  `json:"partition"`
	Timestamp int64  `json:"timestamp"`
}

func entries(id string) iter.Seq[entry] {
	return func(yield func(entry) bool) {
		s := scanner{id}
		for inList := s.enter('['); inList && s.more(); {
			var e entry
			for inEntry := s.enter('{'); inEntry && s.more(); {
				switch s.text() {
				case "topic":
					e.Topic = s.text()
				case "partition":
					e.Partition = s.number()
				case "timestamp":
					e.Timestamp = s.number()
				default:
					s.value()
				}
			}
			if e.Topic != "" && !yield(e) {
				return
			}
		}
	}
}
