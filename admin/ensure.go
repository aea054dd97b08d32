//go:build cgo

package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/confluentinc/confluent-kafka-go/v2/kafka"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/internal/rdk"
)

// Topic declares a topic.
type Topic struct {
	Name                 string
	Partitions, Replicas int
	Config               millrace.Properties
}

// Ensure creates the topics that are missing, and waits until they show.
func Ensure(ctx context.Context, cluster millrace.Cluster, topics ...Topic) error {
	_, err := with(ctx, cluster, func(s *session) (struct{}, error) {
		for _, t := range topics {
			if err := rdk.CheckTopic(t.Name); err != nil {
				return struct{}{}, err
			}
			err := s.retry(ctx, func(ctx context.Context) error {
				found, err := s.describe(ctx, []string{t.Name})
				if err != nil {
					return err
				}
				if !errors.Is(found[0].err, millrace.ErrUnknownTopic) {
					return found[0].err
				}
				results, err := s.Admin.CreateTopics(ctx, []kafka.TopicSpecification{{Topic: t.Name, NumPartitions: cmp.Or(t.Partitions, -1), ReplicationFactor: t.Replicas, Config: t.Config}})
				if err == nil && results[0].Error.Code() != kafka.ErrTopicAlreadyExists {
					err = results[0].Error
				}
				return cmp.Or(s.Explain(err), errLagging)
			})
			if err != nil {
				return struct{}{}, fmt.Errorf("topic %q: %w", t.Name, err)
			}
		}
		return struct{}{}, nil
	})
	return err
}
