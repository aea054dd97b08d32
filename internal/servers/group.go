package servers

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"time"
)

// group is a temporary folder and the processes that work in it. They end
// together, on close or when this program does.
type group struct {
	dir   string
	guard *guard

	mu        sync.Mutex
	processes []*process
	closed    bool
}

// newGroup makes the folder in parent, or in the system's place for temporary
// files if that is empty.
func newGroup(parent, name string) (*group, error) {
	dir, err := os.MkdirTemp(parent, "millrace-"+name+"-")
	if err == nil {
		dir, err = filepath.Abs(dir)
	}
	if err != nil {
		return nil, fmt.Errorf("servers: making a temporary folder: %w", err)
	}
	guard, err := newGuard(dir)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("servers: arranging the clean-up: %w", err), os.Remove(dir))
	}
	return &group{dir: dir, guard: guard}, nil
}

func (g *group) path(name string) string { return filepath.Join(g.dir, name) }

// write stores files by their path in the group's folder.
func (g *group) write(files map[string]string) error {
	for name, content := range files {
		err := os.MkdirAll(filepath.Dir(g.path(name)), 0o700)
		if err == nil {
			err = os.WriteFile(g.path(name), []byte(content), 0o600)
		}
		if err != nil {
			return fmt.Errorf("servers: %w", err)
		}
	}
	return nil
}

// start runs cmd in the group's folder, with its output in a new log there.
func (g *group) start(name string, cmd *exec.Cmd) (*process, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return nil, fmt.Errorf("cannot start %s after Close", name)
	}
	log, err := os.Create(g.path(fmt.Sprintf("%d-%s.log", len(g.processes), strings.ReplaceAll(name, " ", "-"))))
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Dir, cmd.Stdout, cmd.Stderr = g.dir, log, log
	if err := g.guard.start(cmd); err != nil {
		return nil, fmt.Errorf("running %s: %w", name, err)
	}
	p := &process{name: name, log: log.Name(), cmd: cmd, done: make(chan struct{})}
	go func() {
		defer close(p.done)
		p.err = cmd.Wait()
		runtime.KeepAlive(g) // collecting the guard would look like this program's end
	}()
	g.processes = append(g.processes, p)
	return p, nil
}

// run starts cmd and waits for it to succeed. If ctx ends first, cmd is left
// for close to end.
func (g *group) run(ctx context.Context, name string, cmd *exec.Cmd) error {
	p, err := g.start(name, cmd)
	if err != nil {
		return err
	}
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-p.done:
		if p.err != nil {
			return p.failure()
		}
		return nil
	}
}

// close kills the processes, waits for them, and removes the folder.
func (g *group) close() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return nil
	}
	g.closed = true
	for _, p := range g.processes {
		p.kill()
	}
	g.guard.close()
	if err := os.RemoveAll(g.dir); err != nil {
		return fmt.Errorf("servers: %w", err)
	}
	return nil
}

type process struct {
	name, log string
	cmd       *exec.Cmd
	done      chan struct{}
	err       error // set before done is closed
}

func (p *process) exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill() // fails only if it has ended already
	<-p.done
}

func (p *process) output() string {
	text, _ := os.ReadFile(p.log) // an unreadable log says as little as an empty one
	return string(text)
}

// failure explains why a process that has exited did so.
func (p *process) failure() error {
	return fmt.Errorf("%s stopped (%v): %s", p.name, p.cmd.ProcessState, cause(p.output()))
}

// await polls until ready has held for each process. It fails as soon as any
// of them exits.
func await(ctx context.Context, processes []*process, ready func(*process) bool) error {
	tick := time.NewTicker(100 * time.Millisecond)
	defer tick.Stop()
	for _, p := range processes {
		for {
			for _, other := range processes {
				if other.exited() {
					return other.failure()
				}
			}
			if ready(p) {
				break
			}
			select {
			case <-ctx.Done():
				return fmt.Errorf("%s was not ready: %w", p.name, context.Cause(ctx))
			case <-tick.C:
			}
		}
	}
	return nil
}
