// Member is a group member for tests to kill and freeze. It appends each value to
// a file, or with -to copies it to a topic exactly once.
package main

import (
	"context"
	"os"
	"time"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/consumer"
	"github.com/millrace/millrace/internal/cli"
	"github.com/millrace/millrace/producer"
)

func main() { cli.Main(run) }

func run(ctx context.Context) error {
	flags := cli.NewFlags("member")
	cluster := flags.Kafka()
	topic, to, file := flags.String("topic", "", ""), flags.String("to", "", ""), flags.String("file", "", "")
	if err := flags.Parse(os.Args[1:]); err != nil {
		return err
	}
	group := consumer.Group{Cluster: *cluster, ID: *topic, Topics: []string{*topic}}
	if *to != "" {
		group.BatchSize = 200
		return group.Transform(ctx, &producer.Options{TransactionTimeout: 2 * time.Second}, func(_ context.Context, m millrace.Message) ([]millrace.Message, error) {
			m.Topic = *to
			return []millrace.Message{m}, nil
		})
	}
	out, err := os.OpenFile(*file, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	group.Concurrency = 32
	return group.Run(ctx, func(_ context.Context, m millrace.Message) error {
		// Uneven times make records finish out of order, and keep some unfinished.
		time.Sleep(time.Duration(m.Offset%8) * time.Millisecond)
		if m.Offset%1000 == 0 {
			time.Sleep(1200 * time.Millisecond)
		}
		_, err := out.WriteString(string(m.Value) + "\n")
		return err
	})
}
