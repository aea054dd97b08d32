package servers

import (
	"regexp"
	"slices"
	"strings"
)

var (
	// complaint matches the lines in which Maven, log4j and the JVM report a
	// failure, and not the frames of a stack trace.
	complaint = regexp.MustCompile(`^\[ERROR\] +\S|^\S+ (ERROR|FATAL) |^Caused by: |^Exception in |^Error|^[\w.$]+(Exception|Error)\b`)

	// failedBind matches how Kafka, Jetty, ZooKeeper and Derby name a port
	// that they could not listen on.
	failedBind = regexp.MustCompile(`(?i)(?:failed to bind to|binding to port|could not listen on port) \D*(?:[\d.]+:)?(\d+)`)

	// colors matches the escape sequences that Maven prints even in batch mode.
	colors = regexp.MustCompile(`\x1b\[[0-9;]*m`)
)

// cause picks out of a failed process's log the few lines that say why.
func cause(log string) string {
	if strings.Contains(log, "Address already in use") {
		port := "a port"
		if match := failedBind.FindStringSubmatch(log); match != nil {
			port = "port " + match[1]
		}
		return port + " is taken by another program: stop that program, or start again to get other ports"
	}
	log, _, _ = strings.Cut(log, "[ERROR] To see the full stack trace") // Maven's advice follows
	var all, complaints []string
	for line := range strings.Lines(colors.ReplaceAllString(log, "")) {
		if line = strings.TrimSpace(line); line == "" {
			continue
		}
		all = append(all, line)
		if complaint.MatchString(line) && !slices.Contains(complaints, line) {
			complaints = append(complaints, line)
		}
	}
	if len(all) == 0 {
		return "it logged nothing"
	}
	if len(complaints) == 0 {
		complaints = all
	}
	const most = 5
	return "its log says\n\t" + strings.Join(complaints[max(0, len(complaints)-most):], "\n\t")
}
