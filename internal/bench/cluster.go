package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/millrace/millrace/internal/servers"
)

// A cluster is a real Kafka, and the client that prepares and checks the runs.
type cluster struct {
	*servers.Kafka
	client *kgo.Client
	admin  *kadm.Client
}

// openCluster connects to the brokers, or starts one if none is named.
func openCluster(ctx context.Context, brokers string) (*cluster, error) {
	k := &servers.Kafka{Brokers: strings.Split(brokers, ",")}
	var err error
	if brokers == "" {
		k, err = servers.StartKafka(ctx, servers.KafkaOptions{FullJIT: true, Progress: os.Stderr, Properties: map[string]string{
			"log.segment.delete.delay.ms": "1000", // free the disk soon after each run
			"log.initial.task.delay.ms":   "1000",
			"log.cleaner.backoff.ms":      "15000", // Kafka's default
		}})
		if err != nil {
			return nil, err
		}
	}
	client, err := kgo.NewClient(kgo.SeedBrokers(k.Brokers...), kgo.MetadataMinAge(10*time.Millisecond))
	if err != nil {
		return nil, errors.Join(err, k.Close())
	}
	return &cluster{k, client, kadm.NewClient(client)}, nil
}

func (c *cluster) close() {
	c.client.Close()
	warn(c.Close())
}

// warn reports a failure to clean up, which spoils no figure.
func warn(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench: cleaning up:", err)
	}
}

func freshName() string { return "bench_" + strings.ToLower(rand.Text()[:12]) }

// create returns once the topics' partitions are served.
func (c *cluster) create(ctx context.Context, partitions int32, config map[string]*string, topics ...string) error {
	created, err := c.admin.CreateTopics(ctx, partitions, -1, config, topics...)
	if err = errors.Join(err, created.Error()); err != nil {
		return err
	}
	return until(ctx, 10*time.Millisecond, func() error {
		_, err := c.ends(ctx, topics...)
		return err
	})
}

func (c *cluster) remove(topics ...string) {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	_, err := c.admin.DeleteTopics(ctx, topics...)
	warn(err)
}

// ends returns the offset after the last committed record of each partition.
func (c *cluster) ends(ctx context.Context, topics ...string) ([]int64, error) {
	listed, err := c.admin.ListCommittedOffsets(ctx, topics...)
	var ends []int64
	listed.Each(func(o kadm.ListedOffset) { ends = append(ends, o.Offset) })
	if len(listed) < len(topics) {
		err = errors.Join(err, errors.New("a topic is not listed"))
	}
	return ends, errors.Join(err, listed.Error())
}

// size is the bytes in the topics' logs, transaction markers included.
func (c *cluster) size(ctx context.Context, topics ...string) (float64, error) {
	dirs, err := c.admin.DescribeAllLogDirs(ctx, nil)
	var size int64
	for _, broker := range dirs {
		broker.EachPartition(func(p kadm.DescribedLogDirPartition) {
			if slices.Contains(topics, p.Topic) {
				size += p.Size
			}
		})
	}
	return float64(size), err
}

// read passes committed records to each until it has had n, and fails if none
// comes for 30 s.
func (c *cluster) read(ctx context.Context, topic string, n int, each func(*kgo.Record) error) error {
	client, err := kgo.NewClient(kgo.SeedBrokers(c.Brokers...), kgo.ConsumeTopics(topic), kgo.FetchIsolationLevel(kgo.ReadCommitted()))
	if err != nil {
		return err
	}
	defer client.Close()
	for got := 0; got < n; {
		ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
		fetches := client.PollFetches(ctx)
		cancel()
		if err := fetches.Err(); err != nil {
			return fmt.Errorf("%d of %d records arrived: %w", got, n, err)
		}
		for r := range fetches.RecordsAll() {
			if err := each(r); err != nil {
				return err
			}
			got++
		}
	}
	return nil
}

// verify checks that the topic holds the first n events, with no repeat among
// them. It returns when each one was read, and how many have changed length.
func (c *cluster) verify(ctx context.Context, topic string, events pool, n int) (arrived []time.Time, changed int, err error) {
	arrived = make([]time.Time, n)
	err = c.read(ctx, topic, n, func(r *kgo.Record) error {
		i, intact, err := events.number(r.Value)
		if err != nil {
			return err
		}
		if i >= n || !arrived[i].IsZero() {
			return fmt.Errorf("event %d is stored twice, or was never sent", i)
		}
		if !intact {
			changed++
		}
		arrived[i] = time.Now()
		return nil
	})
	return arrived, changed, err
}
