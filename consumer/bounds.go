package consumer

import (
	"context"
	"fmt"
	"maps"

	"github.com/confluentinc/confluent-kafka-go/v2/kafka"

	"github.com/millrace/millrace/internal/rdk"
)

// chooseBounds settles where a new group starts, and where a finite run ends.
// The start is committed before the group is joined, so a member that stops
// before its first record misses nothing that is written meanwhile.
func (m *member) chooseBounds(first survey) error {
	if !m.StartAtEnd && m.StartAt.IsZero() && !m.finite {
		return nil
	}
	ctx, cancel := context.WithTimeout(m.ctx, 2*requestTimeout)
	defer cancel()
	all := places(first.topics)
	find := func(spec kafka.OffsetSpec) (offsets map[place]int64, err error) {
		err = m.ask(ctx, func() error {
			offsets, err = m.listOffsets(ctx, all, spec)
			return err
		})
		if err != nil {
			return nil, fmt.Errorf("finding where to start: %w", err)
		}
		return offsets, nil
	}
	starts, err := find(kafka.LatestOffsetSpec)
	if err != nil || len(all) == 0 {
		return err
	}
	if m.finite {
		m.until = starts
		return nil
	}
	if !m.StartAt.IsZero() {
		// A partition with no record that late keeps its end.
		timed, err := find(kafka.NewOffsetSpecForTimestamp(max(m.StartAt.UnixMilli(), 0)))
		if err != nil {
			return err
		}
		maps.Copy(starts, timed)
	}
	if m.Standalone {
		m.starts = starts
		return nil
	}
	return m.commitStarts(ctx, starts)
}

func (m *member) commitStarts(ctx context.Context, starts map[place]int64) error {
	if known, err := m.committed(ctx, nil, false); err != nil || len(known) > 0 {
		return err
	}
	request := []kafka.ConsumerGroupTopicPartitions{{Group: m.ID}}
	for at, offset := range starts {
		request[0].Partitions = append(request[0].Partitions, at.at(offset))
	}
	err := m.ask(ctx, func() error {
		result, err := m.admin.Admin.AlterConsumerGroupOffsets(ctx, request)
		for _, group := range result.ConsumerGroupsTopicPartitions {
			for _, at := range group.Partitions {
				if at.Error != nil {
					return at.Error
				}
			}
		}
		return err
	})
	// A group with members refuses, and one of them has chosen its start.
	if code := rdk.Code(err); err != nil && code != kafka.ErrUnknownMemberID && code != kafka.ErrRebalanceInProgress {
		return fmt.Errorf("committing where group %q starts: %w", m.ID, err)
	}
	return nil
}

// reachedEnd reports whether a finite run has finished all that it holds.
func (m *member) reachedEnd() bool {
	m.board.mu.Lock()
	defer m.board.mu.Unlock()
	for _, p := range m.board.partitions {
		if p.oldest != nil || max(p.next, p.low) < m.until[p.place] {
			return false
		}
	}
	return true
}
