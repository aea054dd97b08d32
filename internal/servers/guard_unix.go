//go:build unix

package servers

import (
	"os"
	"os/exec"
	"syscall"
)

// guard cleans up when this program cannot, with two shells that each wait for
// a pipe to close. The system closes pipes however a program ends.
//
// The killer leads the process group of the servers, which also keeps the
// terminal's Ctrl-C from them. It kills the group when this program lets go of
// its pipe. The sweeper's pipe is held by the servers too, so it removes their
// folder only when the last of them is gone.
type guard struct {
	killer, sweeper shell
}

type shell struct {
	cmd  *exec.Cmd
	pipe *os.File
}

func newGuard(dir string) (*guard, error) {
	sweeper, err := startShell(`rm -rf -- "$1"`, dir)
	if err != nil {
		return nil, err
	}
	killer, err := startShell(`kill -s KILL 0`)
	if err != nil {
		sweeper.release()
		return nil, err
	}
	return &guard{killer: killer, sweeper: sweeper}, nil
}

// startShell runs script, in a new process group, once the shell is released.
func startShell(script string, args ...string) (shell, error) {
	r, w, err := os.Pipe()
	if err != nil {
		return shell{}, err
	}
	defer r.Close()
	// A group with a paused member gets SIGHUP when its parent dies.
	script = `trap '' HUP INT TERM; read -r line; PATH=$PATH:/bin; ` + script
	cmd := exec.Command("/bin/sh", append([]string{"-c", script, "millrace-guard"}, args...)...)
	cmd.Stdin = r
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := cmd.Start(); err != nil {
		w.Close()
		return shell{}, err
	}
	return shell{cmd: cmd, pipe: w}, nil
}

func (s shell) release() {
	s.pipe.Close()
	_ = s.cmd.Wait() // the killer dies by its own signal, and the caller checks the folder
}

// enroll makes cmd, once it is started, end with the group.
func (g *guard) enroll(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pgid: g.killer.cmd.Process.Pid}
}

func (g *guard) start(cmd *exec.Cmd) error {
	g.enroll(cmd)
	cmd.ExtraFiles = []*os.File{g.sweeper.pipe}
	return cmd.Start()
}

func (g *guard) close() {
	g.killer.release()
	g.sweeper.release()
}

func (p *process) pause() error  { return p.cmd.Process.Signal(syscall.SIGSTOP) }
func (p *process) resume() error { return p.cmd.Process.Signal(syscall.SIGCONT) }
