//go:build cgo

package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"

	"github.com/confluentinc/confluent-kafka-go/v2/kafka"

	"github.com/millrace/millrace"
)

// batchRecords keeps a request well under the 10,000 metadata records that a
// controller writes for one.
const batchRecords = 5000

// call is one of Kafka's four requests that change topics.
type call struct {
	operation string          // what an ACL must allow
	done      kafka.ErrorCode // the answer if it is done already
	takes     func(Step) bool
	request   func(ctx context.Context, s *session, jobs []*job, dry bool) ([]kafka.TopicResult, error)
}

var (
	creating = call{"Create", kafka.ErrTopicAlreadyExists, func(s Step) bool { return s.Action == Create }, createTopics}
	deleting = call{"Delete", kafka.ErrUnknownTopicOrPart, func(s Step) bool { return s.Action == Delete }, deleteTopics}

	growing = call{"Alter", kafka.ErrInvalidPartitions, func(s Step) bool {
		return s.Action == Update && s.Edits[0].Name == partitionsEdit
	}, addPartitions}

	configuring = call{"AlterConfigs", kafka.ErrNoError, func(s Step) bool {
		return s.Action == Update && s.Edits[len(s.Edits)-1].Name != partitionsEdit
	}, setConfigs}
)

// batches never yields an empty batch, on which the binding panics.
func batches(jobs []*job) iter.Seq[[]*job] {
	return func(yield func([]*job) bool) {
		for len(jobs) > 0 {
			n, records := 0, 0
			for ; n < min(len(jobs), batchSize); n++ {
				// A guess at the brokers' default stands in for undeclared partitions.
				records += 1 + cmp.Or(jobs[n].want.Partitions, 100) + len(jobs[n].want.Config)
				if n > 0 && records > batchRecords {
					break
				}
			}
			if !yield(jobs[:n:n]) {
				return
			}
			jobs = jobs[n:]
		}
	}
}

// send makes one call, and notes each topic's answer on its job. It returns the
// error of the jobs that got no final answer.
func (r *rollout) send(ctx context.Context, c call, pending []*job, dry bool) error {
	err := r.retry(ctx, func(ctx context.Context) error {
		results, err := c.request(ctx, r.session, pending, dry)
		if err != nil {
			return r.Explain(err)
		}
		pending = nil
		for _, result := range results {
			switch j, refusal := r.byName[result.Topic], r.Explain(result.Error); {
			case refusal == nil:
				j.changed = j.changed || !dry
			case result.Error.Code() == c.done:
				j.raced = true
			case errors.Is(refusal, millrace.ErrUnavailable):
				pending, err = append(pending, j), refusal
			default:
				j.err = fmt.Errorf("the broker refuses: %w", needs(c.operation, scrub(refusal, j.want)))
			}
		}
		return err
	})
	for _, j := range pending {
		j.err = needs(c.operation, err)
	}
	return err
}

// scrub hides the secrets that a broker quotes in a refusal.
func scrub(err error, t Topic) error {
	for key, value := range t.Config {
		if value != "" && conceal(key, value) != value && strings.Contains(err.Error(), value) {
			err = errors.New(strings.ReplaceAll(err.Error(), value, hidden))
		}
	}
	return err
}

func createTopics(ctx context.Context, s *session, jobs []*job, dry bool) ([]kafka.TopicResult, error) {
	specs := make([]kafka.TopicSpecification, len(jobs))
	for i, j := range jobs {
		t := j.want
		specs[i] = kafka.TopicSpecification{Topic: t.Name, NumPartitions: cmp.Or(t.Partitions, -1), ReplicationFactor: t.Replicas, Config: t.Config}
	}
	return s.Admin.CreateTopics(ctx, specs, kafka.SetAdminValidateOnly(dry))
}

func addPartitions(ctx context.Context, s *session, jobs []*job, dry bool) ([]kafka.TopicResult, error) {
	specs := make([]kafka.PartitionsSpecification, len(jobs))
	for i, j := range jobs {
		specs[i] = kafka.PartitionsSpecification{Topic: j.want.Name, IncreaseTo: j.want.Partitions}
	}
	return s.Admin.CreatePartitions(ctx, specs, kafka.SetAdminValidateOnly(dry))
}

// setConfigs uses the incremental call. The plain one drops every override that
// it does not name.
func setConfigs(ctx context.Context, s *session, jobs []*job, dry bool) ([]kafka.TopicResult, error) {
	resources := make([]kafka.ConfigResource, len(jobs))
	for i, j := range jobs {
		resources[i] = kafka.ConfigResource{Type: kafka.ResourceTopic, Name: j.want.Name}
		for _, edit := range j.step.Edits {
			if value, ok := j.want.Config[edit.Name]; ok {
				entry := kafka.ConfigEntry{Name: edit.Name, Value: value, IncrementalOperation: kafka.AlterConfigOpTypeSet}
				resources[i].Config = append(resources[i].Config, entry)
			}
		}
	}
	answers, err := s.Admin.IncrementalAlterConfigs(ctx, resources, kafka.SetAdminValidateOnly(dry))
	results := make([]kafka.TopicResult, len(answers))
	for i, answer := range answers {
		results[i] = kafka.TopicResult{Topic: answer.Name, Error: answer.Error}
	}
	return results, err
}

// deleteTopics can only delete by name, so it checks the ids first. Otherwise a
// second try could hit a topic that was created after the first.
func deleteTopics(ctx context.Context, s *session, jobs []*job, _ bool) ([]kafka.TopicResult, error) {
	ids := make(map[string]string, len(jobs))
	var names []string
	for _, j := range jobs {
		ids[j.want.Name], names = j.step.ID, append(names, j.want.Name)
	}
	described, err := s.describe(ctx, names)
	if err != nil {
		return nil, err
	}
	for _, d := range described {
		if d.err == nil && d.ID != ids[d.Name] {
			names = slices.DeleteFunc(names, func(name string) bool { return name == d.Name })
		}
	}
	if len(names) == 0 {
		return nil, nil
	}
	return s.Admin.DeleteTopics(ctx, names)
}
