package consumer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/confluentinc/confluent-kafka-go/v2/kafka"
)

const wasRecreated = "its topic was deleted and created again, and the new one is read from its beginning"

// rebalance runs inside Poll and inside Close. It makes every assign call
// itself, since the binding hangs when one of its own fails.
func (m *member) rebalance(c *kafka.Consumer, event kafka.Event) error {
	var err error
	incremental := c.GetRebalanceProtocol() == "COOPERATIVE"
	switch event := event.(type) {
	case kafka.AssignedPartitions:
		if m.stopBy.IsZero() {
			m.gain(event.Partitions)
		}
		if incremental {
			err = c.IncrementalAssign(event.Partitions)
		} else {
			err = c.Assign(event.Partitions)
		}
	case kafka.RevokedPartitions:
		if !m.closing {
			m.joined = false
			m.lose(event.Partitions, c.AssignmentLost())
		}
		if incremental {
			err = c.IncrementalUnassign(event.Partitions)
		} else {
			err = c.Unassign()
		}
	}
	// A fatal error comes as an event of its own, with its cause.
	if cause, _ := errors.AsType[kafka.Error](err); err != nil && !m.closing && cause.Code() != kafka.ErrFatal && !cause.IsFatal() {
		m.fail(fmt.Errorf("changing the assignment: %w", err))
	}
	return nil
}

// gain opens newly assigned partitions where the group left them.
func (m *member) gain(assigned []kafka.TopicPartition) {
	m.joined = true
	if len(assigned) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(m.ctx, min(requestTimeout, m.maxPoll/2))
	defer cancel()
	parts := make([]*partition, len(assigned))
	for i, at := range assigned {
		parts[i] = newPartition(placeOf(at), -1)
	}
	// librdkafka finds the positions for itself. These serve to notice a reset.
	committed, err := m.committed(ctx, assigned, false)
	if err != nil && m.ctx.Err() == nil {
		m.report(fmt.Errorf("an offset reset at this assignment would go unnoticed: %w", err))
	}
	for _, p := range m.identify(ctx, parts) {
		m.reportReset(p, wasRecreated)
	}
	m.sound(ctx, parts)
	for _, p := range parts {
		if at, ok := committed[p.place]; ok {
			p.next, p.expected, p.committed = int64(at.Offset), int64(at.Offset), int64(at.Offset)
			if at.Metadata != nil && !m.transactional {
				if p.inherited, err = parseNote(*at.Metadata, p.next); err != nil {
					m.report(fmt.Errorf("%v may repeat finished records: %w", p.place, err))
				}
			}
		}
		m.board.open(p)
	}
	m.changed("assigned", parts)
}

// lose gives partitions up. If they are lost, another member may have them already.
func (m *member) lose(revoked []kafka.TopicPartition, lost bool) {
	m.flush()
	var parts []*partition
	for _, at := range revoked {
		if p := m.board.partitions[placeOf(at)]; p != nil {
			parts = append(parts, p)
		}
	}
	if len(parts) == 0 {
		return
	}
	var err error
	how := "revoked"
	if lost {
		how = "lost"
		m.board.drop(parts)
		if !m.finishedAndCommitted(parts) {
			err = fmt.Errorf("lost %v and %d more without a last commit, so their latest records may be handled again", parts[0].place, len(parts)-1)
		}
	} else {
		// The group waits no longer than the poll interval.
		deadline := time.Now().Add(min(m.DrainTimeout, m.maxPoll/2))
		if !m.stopBy.IsZero() && m.stopBy.Before(deadline) {
			deadline = m.stopBy
		}
		err = m.release(parts, deadline, nil)
	}
	if err != nil && m.ctx.Err() != nil {
		m.fail(err)
	} else if err != nil {
		m.report(err)
	}
	// A pause would outlast the assignment, and silence the next one.
	m.unpause(slices.DeleteFunc(slices.Clone(parts), func(p *partition) bool { return !p.paused }))
	m.changed(how, parts)
}

// finishedAndCommitted reports whether dropped partitions leave nothing to repeat.
func (m *member) finishedAndCommitted(parts []*partition) bool {
	return m.Standalone || m.transactional || !slices.ContainsFunc(parts, func(p *partition) bool { return p.started > max(p.committed, 0) })
}

func (m *member) changed(how string, parts []*partition) {
	m.board.locked(func() { m.board.stats.Rebalances++ })
	m.recount()
	m.log.Info("partitions "+how, "count", len(parts), "holding", len(m.board.partitions))
}

// release drains partitions, drops them and commits their positions. The error
// says why the next owner will repeat records. It calls poll, if there is one,
// whenever it waits.
func (m *member) release(parts []*partition, deadline time.Time, poll func()) error {
	b := m.board
	b.locked(func() { b.drain(parts, false) })
	// The second half of the time is for the handlers that are running by then.
	halt, halted := time.Now().Add(time.Until(deadline)/2), false
	for !b.drained(parts) && time.Now().Before(deadline) {
		m.noteStop()
		if !halted && time.Now().After(halt) {
			halted = true
			b.locked(func() { b.drain(parts, true) })
		}
		select {
		case <-b.changed:
		case <-time.After(min(tick, time.Until(deadline))):
		}
		if poll != nil {
			poll()
		}
	}
	parts = slices.DeleteFunc(slices.Clone(parts), func(p *partition) bool { return p.gone }) // revoked during a poll
	var late error
	if n := b.drop(parts); n > 0 {
		late = fmt.Errorf("cancelled %d handlers that had not finished when the drain ended, and their records will be read again; Group.DrainTimeout is %v: %w",
			n, m.DrainTimeout, context.DeadlineExceeded)
	}
	return errors.Join(late, m.commitLast(parts, deadline))
}

// startOver replaces a partition whose log is no longer the one it was reading.
func (m *member) startOver(old *partition, why string) *partition {
	m.flush()
	m.board.drop([]*partition{old})
	p := newPartition(old.place, -1)
	p.paused, p.rewound, p.committed = old.paused, true, -1
	ctx, cancel := context.WithTimeout(m.ctx, min(requestTimeout, m.maxPoll/2))
	defer cancel()
	m.identify(ctx, []*partition{p})
	m.board.open(p)
	m.recount()
	m.reportReset(p, why)
	return p
}

// rewind reads a recreated topic's partition from its beginning. Left alone,
// librdkafka may carry on at the old topic's offset.
func (m *member) rewind(old *partition) {
	p := m.startOver(old, wasRecreated)
	m.skipTo(p, 0)
	_, err := m.client.SeekPartitions([]kafka.TopicPartition{p.at(int64(kafka.OffsetBeginning))})
	if err != nil {
		m.fail(fmt.Errorf("rewinding %v: %w", p.place, err))
	}
}

// assignAlone gives a standalone member every partition of the topics.
func (m *member) assignAlone(topics map[string]topicState) error {
	var gone []kafka.TopicPartition
	for at := range m.board.partitions {
		if _, ok := topics[at.topic]; !ok {
			gone = append(gone, at.at(0))
		}
	}
	if len(gone) > 0 {
		m.lose(gone, true)
		if err := m.client.IncrementalUnassign(gone); err != nil {
			return err
		}
	}
	var added []kafka.TopicPartition
	for _, at := range places(topics) {
		if m.board.partitions[at] == nil {
			start, ok := m.starts[at]
			if !ok {
				start = int64(kafka.OffsetBeginning)
			}
			delete(m.starts, at)
			added = append(added, at.at(start))
		}
	}
	if len(added) == 0 {
		return nil
	}
	m.gain(added)
	return m.client.IncrementalAssign(added)
}
