package servers_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/millrace/millrace/internal/servers"
)

func ExampleStartKafka() {
	ctx := context.Background()
	kafka, err := servers.StartKafka(ctx, servers.KafkaOptions{Nodes: 3, Progress: os.Stderr})
	if err != nil {
		log.Fatal(err)
	}
	defer kafka.Close()

	topics, err := kafka.Tool(ctx, "org.apache.kafka.tools.TopicCommand", "--bootstrap-server", kafka.Brokers[0], "--list").Output()
	fmt.Println(string(topics), err)
}

func ExampleStartDruid() {
	druid, err := servers.StartDruid(context.Background(), servers.DruidOptions{Progress: os.Stderr})
	if err != nil {
		log.Fatal(err)
	}
	defer druid.Close()
	fmt.Println("send SQL to", druid.URL)
}

func ExampleJars() {
	ctx := context.Background()
	pom, err := os.ReadFile("pom.xml")
	if err != nil {
		log.Fatal(err)
	}
	java, err := servers.FindJava(ctx)
	if err != nil {
		log.Fatal(err)
	}
	jars, err := servers.Jars(ctx, "peer", pom, os.Stderr)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(exec.CommandContext(ctx, java.Path, "-cp", filepath.Join(jars, "*"), "Peer.java").Run())
}
