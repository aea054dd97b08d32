// Package millrace takes a Server-Sent Events feed through Kafka into Apache
// Druid, and loses nothing on the way.
package millrace
