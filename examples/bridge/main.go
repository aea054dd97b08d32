// Bridge copies a Server-Sent Events feed into a Kafka topic, each event
// exactly once. Run again with the same flags, it resumes where it was.
//
//	go run ./examples/bridge -url https://example.org/feed -brokers localhost:9092 -topic events
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/millrace/millrace/admin"
	"github.com/millrace/millrace/internal/cli"
	"github.com/millrace/millrace/internal/monitor"
	"github.com/millrace/millrace/producer"
	"github.com/millrace/millrace/sse"
	"github.com/millrace/millrace/sse/wikimedia"
)

func main() { cli.Main(run) }

func run(ctx context.Context) error {
	flags := cli.NewFlags("bridge -url U -brokers B -topic T [-wikimedia] [-since T] [-for D]")
	cluster := flags.Kafka()
	url := flags.String("url", "", "the feed's `address`")
	topic := flags.String("topic", "", "the `topic` to write to, created if it is missing")
	name := flags.String("name", "", "the `name` under which the sink keeps the position (default: the topic)")
	rules := flags.Bool("wikimedia", false, "apply Wikimedia's rules, which its own hosts get anyway")
	since := flags.String("since", "", "with Wikimedia's rules, the `time` to start from on the first run")
	duration := flags.Duration("for", 0, "stop after this long")
	listen := flags.String("listen", "", monitor.FlagHelp)
	if err := flags.Parse(os.Args[1:], "url", "brokers", "topic"); err != nil {
		return err
	}
	if *duration < 0 {
		return errors.New("-for is negative")
	}
	rule, err := chooseRule(*rules || sse.NeedsRule(*url), *since)
	if err != nil {
		return err
	}

	sink, err := producer.NewCheckpointed(*cluster, cmp.Or(*name, *topic), nil)
	if err != nil {
		return err
	}
	defer sink.Close()
	bridge := sse.Bridge{Source: sse.Source{URL: *url, Rule: rule, Logger: flags.Logger}, Sink: sink, Topic: *topic}

	stop, err := monitor.Serve(*listen, monitor.Stats("bridge", bridge.Stats))
	if err != nil {
		return err
	}
	defer stop()
	if err := admin.Ensure(ctx, *cluster, admin.Topic{Name: *topic}); err != nil {
		return err
	}
	if *duration > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, *duration)
		defer cancel()
	}
	if err := bridge.Run(ctx); err != nil {
		return err
	}
	stats := bridge.Stats()
	if stats.Connections == 0 && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return fmt.Errorf("-for %v ran out before %v was connected", *duration, bridge.Source)
	}
	fmt.Printf("forwarded %d\n", stats.Written)
	return nil
}

func chooseRule(isWikimedia bool, since string) (sse.Rule, error) {
	switch {
	case since == "" && isWikimedia:
		return wikimedia.Rule{}, nil
	case since == "":
		return nil, nil
	case !isWikimedia:
		return nil, errors.New("-since needs a feed with Wikimedia's rules; see -wikimedia")
	}
	start, err := wikimedia.ParseSince(since)
	return wikimedia.Rule{Since: start}, err
}
