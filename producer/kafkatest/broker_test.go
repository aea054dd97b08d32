package kafkatest_test

import (
	"fmt"
	"io"
	"log"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/producer/kafkatest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func Example() {
	broker, err := kafkatest.Start("edits") // in a test: kafkatest.New(t, "edits")
	if err != nil {
		log.Fatal(err)
	}
	defer broker.Close()

	if err := broker.Send(millrace.Message{Topic: "edits", Value: []byte("hello")}); err != nil {
		log.Fatal(err)
	}
	records, err := broker.Messages("edits")
	fmt.Println(string(records[0].Value), err)
	// Output: hello <nil>
}

func TestFaultsEndAndKeepTheRecords(t *testing.T) {
	broker := kafkatest.New(t, "t")
	m := millrace.Message{Topic: "t"}
	require.NoError(t, broker.Send(m))

	end := broker.RefuseWrites("t")
	require.ErrorContains(t, broker.Send(m), "TOPIC_AUTHORIZATION_FAILED")
	end()

	end = broker.Outage()
	conn, err := net.Dial("tcp", broker.Cluster().Brokers[0])
	require.NoError(t, err)
	defer conn.Close()
	_, err = conn.Read(make([]byte, 1))
	require.ErrorIs(t, err, io.EOF)
	_, err = broker.Messages("t")
	require.ErrorContains(t, err, "Outage")
	end()

	require.NoError(t, broker.Send(m))
	records, err := broker.Messages("t")
	require.NoError(t, err)
	assert.Len(t, records, 2)
	_, err = broker.Messages("missing")
	assert.ErrorContains(t, err, `"missing"`)
}
