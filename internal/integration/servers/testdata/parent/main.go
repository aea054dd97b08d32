// Parent starts a Kafka broker, prints its address, and never closes it.
// After Ctrl-C it prints "draining", and keeps running until its input ends.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"runtime"

	"github.com/millrace/millrace/internal/servers"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	kafka, err := servers.StartKafka(ctx, servers.KafkaOptions{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(kafka.Brokers[0])
	runtime.GC() // nothing refers to the cluster now, and it must keep running
	context.AfterFunc(ctx, func() { fmt.Println("draining") })
	_, _ = io.Copy(io.Discard, os.Stdin)
}
