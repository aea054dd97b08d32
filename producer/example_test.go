package producer_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/producer"
	"github.com/millrace/millrace/producer/kafkatest"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	broker, err := kafkatest.Start("edits") // stands in for your cluster
	check(err)
	defer broker.Close()

	ctx := context.Background()
	out, err := producer.New(ctx, broker.Cluster(), nil)
	check(err)
	check(out.Send(ctx, millrace.Message{Topic: "edits", Key: []byte("Millrace"), Value: []byte("+120 bytes")}))
	check(out.Close())
	fmt.Println("written:", out.Stats().Written)
	// Output: written: 1
}

func ExampleProducer_SendAsync() {
	broker, err := kafkatest.Start("edits")
	check(err)
	defer broker.Close()

	ctx := context.Background()
	out, err := producer.New(ctx, broker.Cluster(), nil)
	check(err)
	report := func(m millrace.Message, err error) {
		switch {
		case err == nil:
			fmt.Printf("%s is at offset %d\n", m.Value, m.Offset)
		case errors.Is(err, producer.ErrOutcomeUnknown):
			fmt.Printf("%s may be written: %v\n", m.Value, err)
		default:
			fmt.Printf("%s is not written: %v\n", m.Value, err)
		}
	}
	for _, value := range []string{"one", "two"} {
		check(out.SendAsync(ctx, millrace.Message{Topic: "edits", Value: []byte(value)}, report))
	}
	check(out.Close()) // waits for both
	// Output:
	// one is at offset 0
	// two is at offset 1
}

// One hot key gets partition 0 to itself, and the other keys share the rest.
func ExamplePartitioner() {
	broker, err := kafkatest.Start()
	check(err)
	defer broker.Close()
	check(broker.CreateTopic("edits", 4))

	ctx := context.Background()
	out, err := producer.New(ctx, broker.Cluster(), &producer.Options{
		Partitioner: func(m millrace.Message, partitions int) int {
			if string(m.Key) == "wikidatawiki" || partitions == 1 {
				return 0
			}
			return 1 + max(0, producer.CRC32(m, partitions-1))
		},
	})
	check(err)
	for _, wiki := range []string{"enwiki", "wikidatawiki", "svwiki"} {
		check(out.Send(ctx, millrace.Message{Topic: "edits", Key: []byte(wiki), Value: []byte("edit")}))
	}
	check(out.Close())

	records, err := broker.Messages("edits")
	check(err)
	for _, m := range records {
		fmt.Println(m.Partition, string(m.Key))
	}
	// Output:
	// 0 wikidatawiki
	// 2 enwiki
	// 3 svwiki
}

// A 3 MB value is too large for Kafka's defaults, and passes as a claim check.
func ExampleOptions_claimCheck() {
	broker, err := kafkatest.Start("uploads")
	check(err)
	defer broker.Close()
	dir, err := os.MkdirTemp("", "claims")
	check(err)
	defer os.RemoveAll(dir)

	ctx := context.Background()
	out, err := producer.New(ctx, broker.Cluster(), &producer.Options{Store: millrace.DirStore(dir)})
	check(err)
	check(out.Send(ctx, millrace.Message{Topic: "uploads", Value: make([]byte, 3_000_000)}))
	check(out.Close())

	records, err := broker.Messages("uploads")
	check(err)
	fmt.Println("bytes in Kafka:", len(records[0].Value))
	// Output: bytes in Kafka: 92
}

func ExampleTransactional_Do() {
	broker, err := kafkatest.Start("ledger")
	check(err)
	defer broker.Close()

	ctx := context.Background()
	out, err := producer.NewTransactional(ctx, broker.Cluster(), "transfers", nil)
	check(err)
	defer out.Close()
	check(out.Do(ctx, func(tx *producer.Tx) error {
		return tx.Send(ctx,
			millrace.Message{Topic: "ledger", Value: []byte("Ada -5")},
			millrace.Message{Topic: "ledger", Value: []byte("Bo +5")})
	}))

	records, err := broker.Messages("ledger")
	check(err)
	fmt.Println("committed:", len(records))
	// Output: committed: 2
}

// Each run goes on from the position that the last one stored.
func ExampleCheckpointed() {
	broker, err := kafkatest.Start("lines")
	check(err)
	defer broker.Close()

	ctx := context.Background()
	for _, position := range []string{"line 1", "line 2"} {
		sink, err := producer.NewCheckpointed(broker.Cluster(), "importer", nil)
		check(err)
		last, err := sink.Open(ctx)
		check(err)
		fmt.Printf("resuming after %q\n", last)
		check(sink.Commit(ctx, []millrace.Message{{Topic: "lines", Value: []byte("text")}}, []byte(position)))
		check(sink.Close())
	}
	// Output:
	// resuming after ""
	// resuming after "line 1"
}
