package monitor

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type stats struct {
	DeadLetters, Lag int64
	LastProgress     time.Time
}

func get(h http.Handler, path string) *httptest.ResponseRecorder {
	reply := httptest.NewRecorder()
	h.ServeHTTP(reply, httptest.NewRequest(http.MethodGet, path, nil))
	return reply
}

func TestMetrics(t *testing.T) {
	body := get(handler([]Source{
		Stats("group", func() stats { return stats{3, 7, time.Now().Add(-100 * time.Hour)} }),
		Stats("bare", func() struct{ Failed int64 } { return struct{ Failed int64 }{2} }),
		Gauge("state", "help", []string{"topic"}, func(set func(float64, ...string)) { set(1, `a"b`) }),
	}), "/metrics").Body.String()
	for _, line := range []string{
		"millrace_group_dead_letters_total 3\n", "# TYPE millrace_group_lag gauge\nmillrace_group_lag 7\n",
		"millrace_group_last_progress_age_seconds 3600", `millrace_state{topic="a\"b"} 1`, "go_goroutines ",
		"millrace_bare_failed_total 2\n",
	} {
		assert.Contains(t, body, line)
	}
}

func TestHealthFailsOnlyWhenWorkIsStuck(t *testing.T) {
	long := time.Now().Add(-time.Hour)
	for s, status := range map[stats]int{
		{Lag: 5, LastProgress: long}:       http.StatusServiceUnavailable,
		{Lag: 0, LastProgress: long}:       http.StatusOK,
		{Lag: 5, LastProgress: time.Now()}: http.StatusOK,
		{Lag: 5}:                           http.StatusOK,
	} {
		assert.Equal(t, status, get(handler([]Source{Stats("x", func() stats { return s })}), "/healthz").Code, "%+v", s)
	}
}

func TestTheFirstRecordAfterAQuietSpellIsNotStuck(t *testing.T) {
	s := stats{LastProgress: time.Now().Add(-time.Hour)}
	h := handler([]Source{Stats("x", func() stats { return s })})
	require.Equal(t, http.StatusOK, get(h, "/healthz").Code)
	s.Lag = 1
	assert.Equal(t, http.StatusOK, get(h, "/healthz").Code)
}

func TestHealthCountsPendingWhereThereIsNoLag(t *testing.T) {
	type bridge struct {
		Pending      int64
		LastProgress time.Time
	}
	stuck := Stats("x", func() bridge { return bridge{5, time.Now().Add(-time.Hour)} })
	assert.Equal(t, http.StatusServiceUnavailable, get(handler([]Source{stuck}), "/healthz").Code)
}

func TestServeNamesATakenPort(t *testing.T) {
	taken := httptest.NewServer(http.NotFoundHandler())
	defer taken.Close()
	_, err := Serve(taken.Listener.Addr().String())
	require.ErrorContains(t, err, taken.Listener.Addr().String())
}
