// Package admin declares, watches and checks Kafka topics.
package admin

// Without cgo this import is all that is built, and it says what is missing.
import _ "github.com/millrace/millrace/internal/rdk"
