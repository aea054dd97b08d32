//go:build cgo

package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"

	"github.com/confluentinc/confluent-kafka-go/v2/kafka"
	"golang.org/x/sync/errgroup"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/internal/rdk"
)

// state is what a cluster holds of some topics.
type state struct {
	topics map[string]*actual // only those that exist

	// defaultReplicas is read only if a new topic's min.insync.replicas needs it.
	defaultReplicas int
}

// actual is a topic as it is.
type actual struct {
	description
	config map[string]setting

	// hasRecords is found out only for a topic that is to get more partitions.
	hasRecords bool
}

// setting is a value in force on a topic.
type setting struct {
	value     string
	override  bool // set on the topic, and not inherited from the broker
	sensitive bool // the broker withholds the value
}

// inspect reads what a diff against the topics needs, and no more, since each
// further call needs a further ACL. allConfigs also reads the settings of topics
// that declare none.
func (s *session) inspect(ctx context.Context, topics []Topic, allConfigs bool) (state, error) {
	names := make([]string, len(topics))
	for i, t := range topics {
		names[i] = t.Name
	}
	described, err := s.describe(ctx, names)
	if err != nil {
		return state{}, err
	}
	have := state{topics: make(map[string]*actual, len(described))}
	var errs []error
	for _, d := range described {
		if d.err == nil {
			have.topics[d.Name] = &actual{description: d}
		} else if !errors.Is(d.err, millrace.ErrUnknownTopic) {
			errs = append(errs, about(d.Name, needs("Describe", d.err)))
		}
	}
	if err := join(errs); err != nil {
		return state{}, err
	}

	names = names[:0]
	declared := map[string]millrace.Properties{}
	for _, t := range topics {
		if have.topics[t.Name] != nil && !t.Delete && (allConfigs || len(t.Config) > 0) {
			names, declared[t.Name] = append(names, t.Name), t.Config
		}
	}
	configs, err := s.configs(ctx, names, func(topic, key string) bool {
		_, ok := declared[topic][key]
		return ok
	})
	if err != nil {
		return state{}, err
	}
	for _, name := range names {
		if have.topics[name].config = configs[name]; configs[name] == nil {
			delete(have.topics, name)
		}
	}
	return have, nil
}

// survey is inspect, with what it takes to tell whether a change is safe.
func (s *session) survey(ctx context.Context, topics []Topic, allConfigs bool) (state, error) {
	have, err := s.inspect(ctx, topics, allConfigs)
	if err != nil {
		return state{}, err
	}
	var growing []partition
	for _, t := range topics {
		switch a := have.topics[t.Name]; {
		case a == nil && t.Replicas == 0 && wantedInSync(t) > 1 && have.defaultReplicas == 0:
			if have.defaultReplicas, err = s.defaultReplicas(ctx); err != nil {
				return state{}, about(t.Name, fmt.Errorf("declare its replicas: %s must not exceed them, and the brokers' default cannot be read: %w", minInSync, err))
			}
		case a == nil || t.Partitions <= a.Partitions:
		case a.leaderless:
			a.hasRecords = true // for all that anyone can tell
		default:
			for id := range a.Partitions {
				growing = append(growing, partition{t.Name, int32(id)})
			}
		}
	}
	spans, err := s.spans(ctx, growing)
	for p, span := range spans {
		if span.end > span.start {
			have.topics[p.topic].hasRecords = true
		}
	}
	return have, err
}

func (s *session) defaultReplicas(ctx context.Context) (int, error) {
	var value string
	err := s.retry(ctx, func(ctx context.Context) error {
		listing, err := s.Metadata(ctx, "")
		if err != nil {
			return err
		}
		if len(listing.Brokers) == 0 {
			return errLagging
		}
		value, err = s.Setting(ctx, kafka.ResourceBroker, strconv.Itoa(int(listing.Brokers[0].ID)), "default.replication.factor")
		return err
	})
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(value)
}

// needs names the operation that an ACL must allow, if err is a denial.
func needs(operation string, err error) error {
	if errors.Is(err, millrace.ErrNotAuthorized) {
		return fmt.Errorf("it takes the %s operation: %w", operation, err)
	}
	return err
}

// configs returns the settings of those topics that exist: every override, and
// the inherited values that are wanted.
func (s *session) configs(ctx context.Context, names []string, wanted func(topic, key string) bool) (map[string]map[string]setting, error) {
	all := make(map[string]map[string]setting, len(names))
	var mu sync.Mutex
	// The broker works on the next batch while the binding converts the last.
	batches, ctx := errgroup.WithContext(ctx)
	batches.SetLimit(3)
	for batch := range slices.Chunk(names, batchSize) {
		if ctx.Err() != nil {
			batches.Go(ctx.Err)
			break
		}
		batches.Go(func() error {
			results, err := s.describeConfigs(ctx, batch)
			mu.Lock()
			defer mu.Unlock()
			for _, result := range results {
				config := map[string]setting{}
				for key, entry := range result.Config {
					if override := entry.Source == kafka.ConfigSourceDynamicTopic; override || wanted(result.Name, key) {
						config[key] = setting{entry.Value, override, entry.IsSensitive}
					}
				}
				all[result.Name] = config
			}
			return err
		})
	}
	if err := batches.Wait(); err != nil {
		return nil, fmt.Errorf("reading settings: %w", err)
	}
	return all, nil
}

// describeConfigs makes one request, and leaves out the topics that do not exist.
func (s *session) describeConfigs(ctx context.Context, names []string) (found []kafka.ConfigResourceResult, err error) {
	resources := make([]kafka.ConfigResource, len(names))
	for i, name := range names {
		resources[i] = kafka.ConfigResource{Type: kafka.ResourceTopic, Name: name}
	}
	err = s.retry(ctx, func(ctx context.Context) error {
		results, err := s.Admin.DescribeConfigs(ctx, resources)
		if err != nil {
			return s.Explain(err)
		}
		var unknown []string
		found = nil
		for _, result := range results {
			switch err := s.Explain(result.Error); {
			case err == nil:
				found = append(found, result)
			case errors.Is(err, millrace.ErrUnknownTopic):
				unknown = append(unknown, result.Name)
			default:
				return about(result.Name, needs("DescribeConfigs", err))
			}
		}
		// Either these were just deleted, or this broker has yet to hear of them.
		described, err := s.describe(ctx, unknown)
		if slices.ContainsFunc(described, func(d description) bool { return d.err == nil }) {
			return errLagging
		}
		return err
	})
	return found, err
}

type partition struct {
	topic string
	id    int32
}

// span is a partition's first offset, and the one after its last.
type span struct{ start, end int64 }

// spans asks the partitions' leaders for their offsets.
func (s *session) spans(ctx context.Context, partitions []partition) (map[partition]span, error) {
	all := make(map[partition]span, len(partitions))
	for batch := range slices.Chunk(partitions, 5*batchSize) {
		starts, err := s.offsets(ctx, batch, kafka.EarliestOffsetSpec)
		if err != nil {
			return nil, err
		}
		ends, err := s.offsets(ctx, batch, kafka.LatestOffsetSpec)
		if err != nil {
			return nil, err
		}
		for _, p := range batch {
			all[p] = span{starts[p], ends[p]}
		}
	}
	return all, nil
}

func (s *session) offsets(ctx context.Context, partitions []partition, which kafka.OffsetSpec) (map[partition]int64, error) {
	request := make(map[kafka.TopicPartition]kafka.OffsetSpec, len(partitions))
	for _, p := range partitions {
		request[kafka.TopicPartition{Topic: &p.topic, Partition: p.id}] = which
	}
	offsets := make(map[partition]int64, len(partitions))
	err := s.retry(ctx, func(ctx context.Context) error {
		// Records of an open transaction count too.
		result, err := s.Admin.ListOffsets(ctx, request, kafka.SetAdminIsolationLevel(kafka.IsolationLevelReadUncommitted))
		if err = s.Explain(err); err == nil {
			for p, info := range result.ResultInfos {
				offsets[partition{*p.Topic, p.Partition}] = int64(info.Offset)
				if err = about(*p.Topic, s.Explain(info.Error)); err != nil {
					break
				}
			}
		}
		// The partitions were just described, so their leader is behind.
		if code := rdk.Code(err); errors.Is(err, millrace.ErrUnknownTopic) || code == kafka.ErrUnknownPartition {
			return fmt.Errorf("%w: %w", errLagging, err)
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("reading offsets: %w", err)
	}
	return offsets, nil
}
