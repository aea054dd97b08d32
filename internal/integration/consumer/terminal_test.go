//go:build integration && linux

package consumer_test

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millrace/millrace"
	"github.com/millrace/millrace/internal/servers/servertest"
)

// newTerminal returns the two ends of a new pseudo-terminal.
func newTerminal(t *testing.T) (screen, terminal *os.File) {
	screen, err := os.OpenFile("/dev/ptmx", os.O_RDWR|syscall.O_NOCTTY, 0)
	require.NoError(t, err)
	var number uint32 // zero unlocks the terminal, and then it gets its number
	for _, request := range []uintptr{syscall.TIOCSPTLCK, syscall.TIOCGPTN} {
		_, _, errno := syscall.Syscall(syscall.SYS_IOCTL, screen.Fd(), request, uintptr(unsafe.Pointer(&number)))
		require.Zero(t, errno)
	}
	terminal, err = os.OpenFile(fmt.Sprintf("/dev/pts/%d", number), os.O_RDWR|syscall.O_NOCTTY, 0)
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = screen.Close(), terminal.Close() })
	return screen, terminal
}

func TestTailEscapesControlCharactersOnATerminal(t *testing.T) {
	t.Parallel()
	const value = "\x1b[2Jé\r\n\xff"
	s := newSite(t, 1)
	s.send(millrace.Message{Topic: s.name, Value: []byte(value)})
	tail := func() *exec.Cmd {
		return exec.CommandContext(bounded(t), servertest.Build(t, "./examples/tail"), "-brokers", s.cluster.Brokers[0], "-topic", s.name, "-n", "1")
	}
	piped, err := tail().Output()
	require.NoError(t, err)
	assert.Equal(t, value+"\n", string(piped))

	screen, terminal := newTerminal(t)
	cmd := tail()
	cmd.Stdout = terminal
	require.NoError(t, cmd.Run())
	shown, err := bufio.NewReader(screen).ReadString('\n')
	require.NoError(t, err)
	assert.Equal(t, `\x1b[2Jé\r\n\xff`+"\r\n", shown)
}
