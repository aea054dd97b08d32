package servertest

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
)

var builds = map[string]func() (string, error){} // guarded by mu

// Build compiles a main package, once for all the tests of a package, and
// returns the program's path. A relative pkg, such as "./examples/bridge",
// starts at the module's root. [Main] removes the program.
func Build(t testing.TB, pkg string) string {
	t.Helper()
	mu.Lock()
	once := builds[pkg]
	if once == nil {
		once = sync.OnceValues(func() (string, error) { return build(pkg) })
		builds[pkg] = once
	}
	mu.Unlock()
	return must(t, once)
}

func build(pkg string) (string, error) {
	goMod, err := exec.Command("go", "env", "GOMOD").Output()
	if err != nil {
		return "", fmt.Errorf("servertest: finding the module: %w", err)
	}
	dir, err := os.MkdirTemp("", "millrace-build-")
	if err != nil {
		return "", fmt.Errorf("servertest: %w", err)
	}
	atExit(func() error { return os.RemoveAll(dir) })
	cmd := exec.Command("go", "build", "-buildvcs=false", "-o", dir, pkg)
	cmd.Dir = filepath.Dir(strings.TrimSpace(string(goMod)))
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("servertest: building %s: %w\n%s", pkg, err, out)
	}
	programs, err := os.ReadDir(dir)
	if err != nil {
		return "", fmt.Errorf("servertest: %w", err)
	}
	if len(programs) != 1 {
		return "", fmt.Errorf("servertest: %s names %d programs: want one", pkg, len(programs))
	}
	return filepath.Join(dir, programs[0].Name()), nil
}
