package servers

import (
	"context"
	_ "embed"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
	"unicode/utf16"
)

const (
	loopback = "127.0.0.1"

	// startTimeout is generous because a loaded machine is many times slower.
	startTimeout = 5 * time.Minute
)

//go:embed conf/log4j2.xml
var log4jConfig string

func startContext(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, startTimeout, fmt.Errorf("gave up after %v", startTimeout))
}

// step runs work, and tells w when it begins, every ten seconds, and when it
// has succeeded.
func step(w io.Writer, what string, work func() error) error {
	if w == nil {
		return work()
	}
	fmt.Fprintf(w, "%s ...\n", what)
	began, done := time.Now(), make(chan error, 1)
	go func() { done <- work() }()
	tick := time.NewTicker(10 * time.Second)
	defer tick.Stop()
	for {
		select {
		case <-tick.C:
			fmt.Fprintf(w, "%s ... %.0f s\n", what, time.Since(began).Seconds())
		case err := <-done:
			if err == nil {
				fmt.Fprintf(w, "%s ... done in %.0f s\n", what, time.Since(began).Seconds())
			}
			return err
		}
	}
}

// Ports come from below the range that systems give to outgoing connections,
// one of which could otherwise take the port of a broker that is restarting.
const firstPort, portCount = 20000, 12000

// portCursor keeps one program from handing out a port twice. Its random start
// keeps programs apart.
var portCursor, portStart = atomic.Uint32{}, rand.Uint32N(portCount)

// freePorts returns n ports that nothing listens on.
func freePorts(n int) ([]string, error) {
	var ports []string
	var err error
	for range portCount {
		port := strconv.Itoa(int(firstPort + (portStart+portCursor.Add(1))%portCount))
		var l net.Listener
		if l, err = net.Listen("tcp4", address(port)); err != nil {
			continue
		}
		l.Close()
		if ports = append(ports, port); len(ports) == n {
			return ports, nil
		}
	}
	return nil, fmt.Errorf("servers: no free port from %d to %d: %w", firstPort, firstPort+portCount-1, err)
}

func address(port string) string { return net.JoinHostPort(loopback, port) }

// propertiesFile writes the layers in Java's properties format. Later layers
// override earlier ones.
func propertiesFile(layers ...map[string]string) string {
	all := map[string]string{}
	for _, layer := range layers {
		maps.Copy(all, layer)
	}
	var b strings.Builder
	write := func(text, special string, end byte) {
		for i, c := range utf16.Encode([]rune(text)) {
			if c < ' ' || c > '~' || c == '\\' || c == ' ' && i == 0 || strings.ContainsRune(special, rune(c)) {
				fmt.Fprintf(&b, `\u%04x`, c)
			} else {
				b.WriteByte(byte(c))
			}
		}
		b.WriteByte(end)
	}
	for _, name := range slices.Sorted(maps.Keys(all)) {
		write(name, " =:#!", '=')
		write(all[name], "", '\n')
	}
	return b.String()
}
