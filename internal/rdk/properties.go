//go:build cgo

package rdk

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
)

// MaxBlock is Java's limit on the wait for room in a producer's buffer.
// librdkafka never waits, so the producer package reads it and does the waiting.
const MaxBlock = "max.block.ms"

// synonyms maps Java's names, and librdkafka's aliases, to the one canonical
// name under which a property is checked. Otherwise an alias would slip past a
// check, and of two spellings one would win at random.
var synonyms = map[string]string{
	"auto.commit.enable":       "enable.auto.commit",
	"buffer.memory":            "queue.buffering.max.kbytes",
	"compression.codec":        "compression.type",
	"compression.gzip.level":   "compression.level",
	"compression.lz4.level":    "compression.level",
	"compression.zstd.level":   "compression.level",
	"fetch.max.wait.ms":        "fetch.wait.max.ms",
	"fetch.message.max.bytes":  "max.partition.fetch.bytes",
	"max.in.flight":            "max.in.flight.requests.per.connection",
	"max.request.size":         "message.max.bytes",
	"message.send.max.retries": "retries",
	"message.timeout.ms":       "delivery.timeout.ms",
	"metadata.broker.list":     "bootstrap.servers",
	"metadata.max.age.ms":      "topic.metadata.refresh.interval.ms",
	"queue.buffering.max.ms":   "linger.ms",
	"receive.buffer.bytes":     "socket.receive.buffer.bytes",
	"request.required.acks":    "acks",
	"sasl.mechanisms":          "sasl.mechanism",
	"send.buffer.bytes":        "socket.send.buffer.bytes",
}

// advice says what to use in place of a property that cannot be passed on.
var advice = map[string]string{
	"bootstrap.servers":          "set Cluster.Brokers",
	"default.topic.config":       "set the topic properties directly",
	"delivery.report.only.error": "every record needs its report, or Flush and Close could not tell when it is written",
	"interceptor.classes":        "Java classes cannot be loaded; wrap Send or the handler in a function",
	"key.deserializer":           "keys are bytes; decode them in the handler",
	"key.serializer":             "keys are bytes; encode them before sending",
	"max.message.bytes":          "it is a topic's setting, made with package admin; the client's limit is producer.Options.MaxMessageBytes",
	"max.poll.records":           "records are not polled in batches; use the consumer's buffer and batch settings",
	"metadata.fetch.timeout.ms":  "Kafka removed it; use max.block.ms or producer.Options.BufferTimeout",
	"min.insync.replicas":        "it is a topic's setting, made with package admin",
	"partitioner.class":          "Java's default placement is already ours; for another, set producer.Options.Partitioner",
	"sasl.jaas.config":           "set Cluster.SASL",
	"ssl.truststore.location":    "export the authorities as PEM and set TLS.CAFile",
	"ssl.truststore.password":    "export the authorities as PEM and set TLS.CAFile",
	"ssl.truststore.type":        "export the authorities as PEM and set TLS.CAFile",
	"transactional.id":           "give the id to producer.NewTransactional",
	"value.deserializer":         "values are bytes; use consumer.JSON or a decoder of your own",
	"value.serializer":           "values are bytes; encode them before sending",
}

// translate returns a raw property's canonical name and value.
func translate(name, value string) (canonical, converted string, err error) {
	name = strings.TrimSpace(name)
	// librdkafka also takes each per-topic property with this prefix.
	if bare, ok := strings.CutPrefix(name, "topic."); ok && !strings.HasPrefix(bare, "metadata.") && bare != "blacklist" {
		name = bare
	}
	canonical = name
	if synonym, ok := synonyms[name]; ok {
		canonical = synonym
	}
	if instead, ok := advice[canonical]; ok {
		return "", "", errors.New("not accepted: " + instead)
	}
	if strings.HasPrefix(name, "go.") {
		return "", "", errors.New("not accepted: the Go binding's own settings are fixed, since delivery depends on them")
	}

	switch {
	case name == "buffer.memory":
		bytes, err := strconv.ParseUint(value, 10, 63)
		if err != nil {
			return "", "", fmt.Errorf("%q is not a number of bytes", value)
		}
		value = strconv.FormatUint((bytes+1023)/1024, 10)
	case strings.HasSuffix(canonical, ".buffer.bytes") && value == "-1":
		value = "0" // the system's default
	case canonical == "acks" && value == "-1":
		value = "all"
	case strings.HasPrefix(canonical, "enable.") || canonical == "allow.auto.create.topics":
		if on, err := strconv.ParseBool(value); err == nil {
			value = strconv.FormatBool(on)
		}
	}
	return canonical, value, nil
}
