//go:build cgo

package sse_test

import (
	"context"
	"fmt"
	"log"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/producer"
	"github.com/millrace/millrace/producer/kafkatest"
	"github.com/millrace/millrace/sse"
	"github.com/millrace/millrace/sse/ssetest"
)

func ExampleBridge() {
	kafka, err := kafkatest.Start("prices")
	if err != nil {
		log.Fatal(err)
	}
	defer kafka.Close()
	feed := ssetest.NewServer(nil)
	defer feed.Close()
	feed.Publish(ssetest.Event{Type: "gold", Data: "41"}, ssetest.Event{Type: "ping"}, ssetest.Event{Type: "tin", Data: "3"})
	feed.End()

	sink, err := producer.NewCheckpointed(kafka.Cluster(), "prices-bridge", nil)
	if err != nil {
		log.Fatal(err)
	}
	defer sink.Close()
	bridge := sse.Bridge{
		Source: sse.Source{URL: feed.URL},
		Sink:   sink,
		Topic:  "prices",
		Map: func(e sse.Event, m *millrace.Message) (keep bool, err error) {
			m.Key = []byte(e.Type)
			return e.Type != "ping", nil
		},
	}
	for range 2 { // the second run resumes where the first ended
		if err := bridge.Run(context.Background()); err != nil {
			log.Fatal(err)
		}
	}

	records, _ := kafka.Messages("prices")
	for _, m := range records {
		fmt.Printf("%s %s\n", m.Key, m.Value)
	}
	// Output:
	// gold 41
	// tin 3
}

func ExampleForward() {
	kafka, err := kafkatest.Start("prices")
	if err != nil {
		log.Fatal(err)
	}
	defer kafka.Close()
	feed := ssetest.NewServer(nil)
	defer feed.Close()
	feed.Publish(ssetest.Event{Data: "41"})
	feed.End()

	ctx := context.Background()
	out, err := producer.New(ctx, kafka.Cluster(), nil)
	if err != nil {
		log.Fatal(err)
	}
	defer out.Close()
	if err := (sse.Source{URL: feed.URL}).Run(ctx, sse.Forward(out, "prices")); err != nil {
		log.Fatal(err)
	}

	records, _ := kafka.Messages("prices")
	fmt.Printf("%s\n", records[0].Value)
	// Output: 41
}
