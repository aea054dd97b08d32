// Package rdk is the glue between this module and librdkafka: settings,
// connections, messages, errors, logs and OAuth refresh, each written once for
// the producer, consumer and admin packages.
package rdk
