package druid

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"
)

// task is an entry of the Overlord's task list.
type task struct {
	ID, Type, DataSource string
	StatusCode           string // RUNNING, also while it is queued; SUCCESS; FAILED
	RunnerStatusCode     string // WAITING or PENDING while it is queued
	ErrorMsg             string
	CreatedTime          time.Time
}

func (t task) live() bool   { return t.StatusCode == "RUNNING" }
func (t task) queued() bool { return t.live() && t.RunnerStatusCode != "RUNNING" }

// supervised tells a supervisor's task from a batch or compaction task.
func (t task) supervised() bool {
	return strings.HasPrefix(t.Type, "index_kafka") || t.Type == "index_kinesis"
}

// tasks returns the live and the latest finished tasks that stream into a
// datasource, newest first. A supervisor's status cannot stand in for this:
// it omits tasks that are new, that failed, or that outlived a suspension.
func (c Client) tasks(ctx context.Context, datasource string) (tasks []task, err error) {
	err = c.get(ctx, "/tasks?max=20&datasource="+url.QueryEscape(datasource), &tasks)
	tasks = slices.DeleteFunc(tasks, func(t task) bool { return !t.supervised() })
	slices.SortFunc(tasks, func(a, b task) int { return b.CreatedTime.Compare(a.CreatedTime) })
	return tasks, err
}

// awaitTasks returns once no task streams into the datasource.
func (c Client) awaitTasks(ctx context.Context, datasource string) error {
	var waitingFor string
	err := poll(ctx, func() (bool, error) {
		tasks, err := c.tasks(ctx, datasource)
		i := slices.IndexFunc(tasks, task.live)
		if i >= 0 {
			waitingFor = tasks[i].ID
		} else if len(tasks) > 0 && tasks[0].StatusCode == "FAILED" {
			c.log().WarnContext(ctx, "druid: the last task failed, so rows that it had not published are only in Kafka, if there",
				"task", tasks[0].ID, "error", oneLine(tasks[0].ErrorMsg))
		}
		return i < 0, err
	})
	if waitingFor != "" && errors.Is(ctx.Err(), context.DeadlineExceeded) && err != nil {
		return fmt.Errorf("task %s has not ended, and may hold unpublished rows; if its topic is gone, creating it again lets it publish: %w", waitingFor, err)
	}
	return err
}

// awaitAdoption gives a running supervisor time to notice its newest tasks,
// which takes it 5 s. Suspending ends only the tasks that it has noticed. The
// suspended supervisor ends the rest, but not if the topic is gone.
func (c Client) awaitAdoption(ctx context.Context, id string) error {
	limit := time.Now().Add(20 * time.Second)
	return poll(ctx, func() (bool, error) {
		var r report
		if err := c.read(ctx, id, "/status", &r); err != nil || r.Payload.Suspended {
			return true, err
		}
		known := slices.Concat(r.Payload.ActiveTasks, r.Payload.PublishingTasks)
		tasks, err := c.tasks(ctx, r.Payload.DataSource)
		unknown := func(t task) bool { return t.live() && !slices.Contains(known, taskRef{t.ID}) }
		return !slices.ContainsFunc(tasks, unknown) || time.Now().After(limit), err
	})
}

// slots returns the cluster's task slots and how many are spoken for, given the
// number that each datasource's supervisor is due. A negative total means that
// the cluster has no fixed size.
func (c Client) slots(ctx context.Context, due map[string]int) (total, taken int, err error) {
	// Tasks come first, so one that starts in between counts twice rather than never.
	var tasks []task
	if err := c.get(ctx, "/tasks?max=0", &tasks); err != nil {
		return 0, 0, err
	}
	var capacity struct{ CurrentClusterCapacity, MaximumCapacityWithAutoScale, UsedClusterCapacity int }
	if err := c.get(ctx, "/totalWorkerCapacity", &capacity); err != nil {
		return 0, 0, err
	}
	running, started := 0, map[string]int{}
	for _, t := range tasks {
		if t.queued() {
			taken++
		} else if t.live() {
			running++
		}
		if t.live() && t.supervised() {
			started[t.DataSource]++
		}
	}
	// Druid's figure includes tasks hidden from this user, but none that is queued.
	taken += max(running, capacity.UsedClusterCapacity)
	for datasource, n := range due {
		taken += max(n-started[datasource], 0)
	}
	return max(capacity.CurrentClusterCapacity, capacity.MaximumCapacityWithAutoScale), taken, nil
}
