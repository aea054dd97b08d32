//go:build cgo

package admin

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/confluentinc/confluent-kafka-go/v2/kafka"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/internal/rdk"
)

const (
	// batchSize is the most topics in one request. librdkafka's work on a
	// request grows with the square of its size.
	batchSize = 200

	// patience bounds the tries of one request, and the wait for a change to show.
	patience = 30 * time.Second

	// firstTry bounds a request's first try. Each later one gets as much more.
	firstTry = 2 * time.Second
)

// errLagging marks an answer that a broker gives until it has caught up.
var errLagging = fmt.Errorf("the brokers disagree, so the cluster is %w", millrace.ErrUnavailable)

// session is a connection for admin calls.
type session struct {
	*rdk.Client
	patience time.Duration
}

// with runs work on a connection of its own, and names the package in its error.
func with[T any](ctx context.Context, cluster millrace.Cluster, work func(*session) (T, error)) (T, error) {
	client, err := rdk.NewAdmin(ctx, cluster)
	if err != nil {
		var none T
		return none, named(err)
	}
	defer client.Close()
	result, err := work(&session{client, patience})
	return result, named(err)
}

func named(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("admin: %w", err)
}

// retry repeats a request for as long as its explained error says that the
// cluster is unavailable, within the session's patience.
func (s *session) retry(ctx context.Context, request func(context.Context) error) error {
	limit := firstTry
	for failures, start := 1, time.Now(); ; failures++ {
		try, cancel := context.WithTimeout(ctx, limit)
		err := request(try)
		if try.Err() != nil {
			limit += firstTry
		}
		cancel()
		if !errors.Is(err, millrace.ErrUnavailable) || time.Since(start) >= s.patience {
			return err
		}
		if ended := rdk.Pause(ctx, failures); ended != nil {
			return fmt.Errorf("%w, after: %w", ended, err)
		}
		// Admin calls keep to a dead broker or an old leader until a listing.
		try, cancel = context.WithTimeout(ctx, firstTry)
		_, silence := s.Metadata(try, "")
		cancel()
		if silence != nil && time.Since(start) >= s.patience {
			return err
		}
	}
}

// list returns the brokers, and every topic that this user may describe.
func (s *session) list(ctx context.Context) (listing *kafka.Metadata, err error) {
	err = s.retry(ctx, func(ctx context.Context) error {
		listing, err = s.Metadata(ctx, "")
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("listing topics: %w", err)
	}
	return listing, nil
}

// identify returns the cluster's id and its number of live brokers.
func (s *session) identify(ctx context.Context) (id string, brokers int, err error) {
	err = s.retry(ctx, func(ctx context.Context) error {
		live, err := s.Brokers(ctx)
		if err != nil {
			return err
		}
		brokers = len(live)
		id, err = s.Admin.ClusterID(ctx) // came with that answer
		return s.Explain(err)
	})
	return id, brokers, err
}

// description is a broker's answer about one topic.
type description struct {
	millrace.TopicInfo
	replicas   int
	leaderless bool  // some partition is
	err        error // wraps millrace.ErrUnknownTopic if there is no such topic
}

// kafkaSpelling turns librdkafka's base64 into that of Kafka's tools and logs.
var kafkaSpelling = strings.NewReplacer("+", "-", "/", "_")

// describe asks about topics by name, which never creates one.
func (s *session) describe(ctx context.Context, names []string) ([]description, error) {
	all := make([]description, 0, len(names))
	for batch := range slices.Chunk(names, batchSize) {
		var result kafka.DescribeTopicsResult
		err := s.retry(ctx, func(ctx context.Context) (err error) {
			result, err = s.Admin.DescribeTopics(ctx, kafka.NewTopicCollectionOfTopicNames(batch))
			for _, t := range result.TopicDescriptions {
				if err := s.Explain(t.Error); errors.Is(err, millrace.ErrUnavailable) {
					return err
				}
			}
			return s.Explain(err)
		})
		if err != nil {
			return nil, fmt.Errorf("describing topics: %w", err)
		}
		for _, t := range result.TopicDescriptions {
			d := description{err: s.Explain(t.Error)}
			d.Name, d.ID, d.Partitions = t.Name, kafkaSpelling.Replace(t.TopicID.String()), len(t.Partitions)
			for i, p := range t.Partitions {
				d.leaderless = d.leaderless || p.Leader == nil || p.Leader.ID < 0
				// A partition that is being moved has extra replicas for a while.
				if i == 0 || len(p.Replicas) < d.replicas {
					d.replicas = len(p.Replicas)
				}
			}
			all = append(all, d)
		}
	}
	return all, nil
}

// isInternal goes by name, since the binding never sets its IsInternal field.
func isInternal(topic string) bool {
	return topic == "__consumer_offsets" || topic == "__transaction_state" || topic == "__share_group_state"
}

func selected(topic string, include, exclude *regexp.Regexp) bool {
	return (include == nil || include.MatchString(topic)) && (exclude == nil || !exclude.MatchString(topic))
}
