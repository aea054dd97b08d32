// Package schemaregistry_test shows confluent-kafka-go's Schema Registry serdes
// working through consumer.Decode. It lives in this module so that importers of
// the library never see their dependencies.
package schemaregistry_test

import (
	"context"
	"testing"
	"time"

	"github.com/confluentinc/confluent-kafka-go/v2/schemaregistry"
	"github.com/confluentinc/confluent-kafka-go/v2/schemaregistry/serde"
	"github.com/confluentinc/confluent-kafka-go/v2/schemaregistry/serde/avrov2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/consumer"
	"github.com/millrace/millrace/producer/kafkatest"
)

type Edit struct {
	Page  string `avro:"page"`
	Bytes int    `avro:"bytes"`
}

func TestAvroThroughDecode(t *testing.T) {
	registry, err := schemaregistry.NewClient(schemaregistry.NewConfig("mock://"))
	require.NoError(t, err)
	serializer, err := avrov2.NewSerializer(registry, serde.ValueSerde, avrov2.NewSerializerConfig())
	require.NoError(t, err)
	deserializer, err := avrov2.NewDeserializer(registry, serde.ValueSerde, avrov2.NewDeserializerConfig())
	require.NoError(t, err)

	broker := kafkatest.New(t, "edits", "edits.dead")
	want := &Edit{Page: "Watermill", Bytes: 42}
	value, err := serializer.Serialize("edits", want)
	require.NoError(t, err)
	require.NoError(t, broker.Send(
		millrace.Message{Topic: "edits", Value: value},
		millrace.Message{Topic: "edits", Value: []byte("not Avro")},
		millrace.Message{Topic: "edits", Key: []byte("Watermill")},
	))

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var got []*Edit
	group := consumer.Group{Cluster: broker.Cluster(), ID: "indexer", Topics: []string{"edits"}, DeadLetterTopic: "edits.dead", Retries: -1}
	require.NoError(t, group.Run(ctx, consumer.Decode(
		func(m millrace.Message, into *Edit) error {
			return deserializer.DeserializeInto(m.Topic, m.Value, into)
		},
		func(_ context.Context, _ millrace.Message, edit *Edit) error {
			if got = append(got, edit); len(got) == 2 {
				cancel()
			}
			return nil
		},
	)))
	assert.Equal(t, []*Edit{want, nil}, got)
	dead, err := broker.Messages("edits.dead")
	require.NoError(t, err)
	require.Len(t, dead, 1)
	assert.Equal(t, "not Avro", string(dead[0].Value))
}
