package ssetest_test

import (
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"time"

	"github.com/millrace/millrace/sse/ssetest"
)

func ExampleNewServer() {
	feed := ssetest.NewServer(nil)
	defer feed.Close()
	feed.Publish(ssetest.Event{Data: "one"}, ssetest.Event{Data: "two"})
	feed.CutAfter(1, 8)

	resp, err := http.Get(feed.URL)
	if err != nil {
		log.Print(err)
		return
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	fmt.Printf("%q, then %v\n", body, err)
	fmt.Println("written whole:", len(feed.Written()))
	// Output:
	// "id: 1\ndata: one\n\nid: 2\nda", then unexpected EOF
	// written whole: 1
}

func ExampleNewGenerator() {
	feed := ssetest.NewServer(&ssetest.Options{Wikimedia: true})
	defer feed.Close()
	changes := ssetest.NewGenerator(1)

	published := feed.Publish(changes.Next(time.Now()))
	feed.SwitchDatacenter()
	published = append(published, feed.Publish(changes.Next(time.Now()))...)

	for _, event := range published {
		var change struct{ Meta struct{ Topic string } }
		if err := json.Unmarshal([]byte(event.Data), &change); err != nil {
			log.Print(err)
		}
		fmt.Println(change.Meta.Topic)
	}
	// Output:
	// eqiad.mediawiki.recentchange
	// codfw.mediawiki.recentchange
}
