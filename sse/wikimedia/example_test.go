package wikimedia_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"time"

	"github.com/millrace/millrace/sse"
	"github.com/millrace/millrace/sse/ssetest"
	"github.com/millrace/millrace/sse/wikimedia"
)

func ExampleSource() {
	source := wikimedia.Source("recentchange")
	source.Contact = "ops@example.org"
	err := source.Run(context.Background(), sse.Handler{
		OnMessage: func(_ context.Context, e sse.Event) error {
			var change wikimedia.RecentChange
			if err := json.Unmarshal([]byte(e.Data), &change); err != nil {
				return err
			}
			fmt.Printf("%s %q\n", change.Wiki, change.Title)
			return nil
		},
	})
	log.Print(err)
}

func ExampleRule() {
	feed := ssetest.NewServer(&ssetest.Options{Wikimedia: true})
	defer feed.Close()
	events, start := ssetest.NewGenerator(1), time.Now().Add(-time.Hour)
	for range 100 {
		feed.Publish(events.Next(start))
	}
	feed.Publish(events.Canary(start))
	feed.CutAfter(50, 0)
	feed.End()

	source := sse.Source{URL: feed.URL, Rule: wikimedia.Rule{Since: start}}
	n := 0
	err := source.Run(context.Background(), sse.Handler{
		OnMessage: func(context.Context, sse.Event) error { n++; return nil },
	})
	fmt.Println(n, err)
	// Output: 100 <nil>
}
