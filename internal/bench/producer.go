package main

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/millrace/millrace/internal/bench/job"
)

const (
	perCPUSecond = "records per CPU second"
	lingerMillis = 5 // the default of producer.Options.Linger
)

// codecs is in the order of Kafka's numbers for them.
var codecs = []string{"none", "gzip", "snappy", "lz4", "zstd"}

func producerRows() []row {
	return []row{
		{"producer/1.3kB", throughput(usual, 300_000)},
		{"producer/100B", throughput(input{size: "100B", partitions: 1}, 600_000)},
		{"producer/lone", lone},
		{"producer/codecs", compareCodecs},
	}
}

// A batch is a file of events for a producer to send.
type batch struct {
	input
	events pool
	n      int
	file   string
}

// withBatch writes n events to a file that lasts while use runs.
func (t *table) withBatch(in input, n int, use func(batch) error) error {
	events, err := t.load(in, n)
	if err != nil {
		return err
	}
	file, err := t.writeLines(n, events.line)
	defer os.Remove(file)
	if err != nil {
		return err
	}
	return use(batch{in, events, n, file})
}

// produce has a contender send the batch to a new topic, and checks the topic.
func (t *table) produce(ctx context.Context, name, task, codec string, b batch) (sample, error) {
	j := job.Job{Task: task, Brokers: t.kafka.Brokers, Topic: freshName(), N: b.n, File: b.file, Codec: codec}
	defer t.kafka.remove(j.Topic)
	if err := t.kafka.create(ctx, b.partitions, nil, j.Topic); err != nil {
		return nil, err
	}
	u, err := t.execute(ctx, name, j)
	if err != nil {
		return nil, err
	}
	s, err := t.kafka.audit(ctx, u, b.events, b.n, j.Topic)
	s[perCPUSecond], s[p50] = 1e6/s[cpuEach], u.report["ms"]
	return s, err
}

// produceAll measures the contenders. Ours has its default codec, and a peer is given the same.
func (t *table) produceAll(ctx context.Context, in input, n int, names ...string) error {
	codec, err := t.defaultCodec(ctx)
	if err != nil {
		return err
	}
	return t.withBatch(in, n, func(b batch) error {
		return t.measure(ctx, func(ctx context.Context, name string) (sample, error) {
			if strings.HasPrefix(name, "ours") {
				return t.produce(ctx, name, "produce", "", b)
			}
			return t.produce(ctx, name, "produce", codec, b)
		}, names...)
	})
}

// defaultCodec finds our producer's codec in what it writes.
func (t *table) defaultCodec(ctx context.Context) (string, error) {
	if t.codec != "" {
		return t.codec, nil
	}
	const n = 100
	events, err := t.load(usual, n)
	if err != nil {
		return "", err
	}
	var number uint8
	err = t.withTopic(ctx, 1, n, events.line, func(topic string) error {
		return t.kafka.read(ctx, topic, n, func(r *kgo.Record) error {
			number = max(number, r.Attrs.CompressionType())
			return nil
		})
	})
	if err == nil {
		t.codec = codecs[number]
	}
	return t.codec, err
}

// withTopic has our producer fill a topic that lasts while use runs.
func (t *table) withTopic(ctx context.Context, partitions int32, n int, line func([]byte, int) []byte, use func(topic string) error) error {
	topic := freshName()
	defer t.kafka.remove(topic)
	if err := t.kafka.create(ctx, partitions, nil, topic); err != nil {
		return err
	}
	file, err := t.writeLines(n, line)
	if err != nil {
		return err
	}
	_, err = t.execute(ctx, "ours-setup", job.Job{Task: "produce", Brokers: t.kafka.Brokers, Topic: topic, N: n, File: file})
	warn(os.Remove(file))
	if err != nil {
		return err
	}
	return use(topic)
}

func throughput(in input, n int) func(context.Context, *table) error {
	return func(ctx context.Context, t *table) error {
		t.about = fmt.Sprintf("%d keyed records of %s from a file into one partition, from the process's start to the last acknowledgement. "+
			"All use our default codec (zstd at level 1, if it is zstd) but franz-stock, which has its own, snappy. "+
			"confluent-stock alone is not idempotent.", t.count(n), in.size)
		t.columns = []string{perCPUSecond, perSecond, cpuEach, peakMB, stored}
		err := t.produceAll(ctx, in, t.count(n), "ours", "confluent-stock", "confluent-tuned", "franz-stock", "franz-tuned")
		t.atLeast("records per CPU second over stock confluent-kafka-go's", t.ratio("ours", "confluent-stock", perCPUSecond), 1.5)
		t.atLeast("its peak memory over ours", t.ratio("confluent-stock", "ours", peakMB), 3)
		return err
	}
}

func lone(ctx context.Context, t *table) error {
	n := t.count(150)
	t.about = fmt.Sprintf("%d records of 1.3 kB, each sent and awaited alone; the median leaves start-up out. "+
		"The broker's round trip is franz-go's with no linger, acks=all and idempotence.", n)
	t.columns = []string{p50, cpuEach, peakMB}
	err := t.withBatch(usual, n, func(b batch) error {
		return t.measure(ctx, func(ctx context.Context, name string) (sample, error) {
			return t.produce(ctx, name, "send", "", b)
		}, "ours", "franz-roundtrip")
	})
	t.under("ms over the round trip", t.median("ours", p50)-t.median("franz-roundtrip", p50), lingerMillis+2)
	return err
}

func compareCodecs(ctx context.Context, t *table) error {
	n := t.count(50_000)
	t.about = fmt.Sprintf("%d records of 1.3 kB through our producer with each codec at its default level, start-up included.", n)
	t.columns = []string{cpuEach, stored, perSecond, peakMB}
	var names []string
	for _, codec := range codecs {
		names = append(names, "ours-"+codec)
	}
	return t.withBatch(usual, n, func(b batch) error {
		return t.measure(ctx, func(ctx context.Context, name string) (sample, error) {
			return t.produce(ctx, name, "produce", strings.TrimPrefix(name, "ours-"), b)
		}, names...)
	})
}
