package millrace_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/consumer"
	"github.com/millrace/millrace/producer"
	"github.com/millrace/millrace/producer/kafkatest"
	"github.com/millrace/millrace/sse"
	"github.com/millrace/millrace/sse/ssetest"
	"github.com/millrace/millrace/sse/wikimedia"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// A feed that behaves like Wikimedia's goes through Kafka to a consumer. The
// connection breaks inside an event, and each one still arrives once.
func Example() {
	broker, err := kafkatest.Start("edits")
	check(err)
	defer broker.Close()
	feed := ssetest.NewServer(&ssetest.Options{Wikimedia: true})
	defer feed.Close()
	start, events := time.Now(), ssetest.NewGenerator(1)
	for range 100 {
		feed.Publish(events.Next(start))
	}
	feed.CutAfter(50, 300)
	feed.End()

	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	sink, err := producer.NewCheckpointed(broker.Cluster(), "edits-bridge", nil)
	check(err)
	defer sink.Close()
	bridge := sse.Bridge{Source: sse.Source{URL: feed.URL, Rule: wikimedia.Rule{Since: start}}, Sink: sink, Topic: "edits"}
	check(bridge.Run(ctx))

	seen := map[string]bool{}
	group := consumer.Group{Cluster: broker.Cluster(), ID: "indexer", Topics: []string{"edits"}}
	check(group.Run(ctx, consumer.JSON(func(_ context.Context, _ millrace.Message, edit *wikimedia.RecentChange) error {
		if seen[edit.Meta.ID] = true; len(seen) == 100 {
			stop()
		}
		return nil
	})))

	unread, err := broker.Unread("indexer", "edits")
	check(err)
	fmt.Println("stored", bridge.Stats().Written, "handled", group.Stats().Handled, "unread", unread)
	unread, err = broker.Unread("another-group", "edits")
	check(err)
	fmt.Println("for another group", unread)
	// Output:
	// stored 100 handled 100 unread 0
	// for another group 100
}

func ExampleCluster() {
	kafka := millrace.Cluster{
		Brokers: []string{"kafka-1:9093", "kafka-2:9093"},
		TLS:     &millrace.TLS{CAFile: "ca.pem"},
		SASL:    &millrace.SASL{Username: "indexer", Password: "hunter2"},
	}
	fmt.Println(kafka.SASL.Username, kafka.SASL.Password)
	// Output: indexer [redacted]
}

func ExampleMessage_Header() {
	m := millrace.Message{Headers: []millrace.Header{{Key: "lang", Value: []byte("sv")}}}
	value, ok := m.Header("lang")
	fmt.Println(string(value), ok)
	// Output: sv true
}
