package testbed

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"strings"
)

// Outcome is how a command ended.
type Outcome struct {
	Status         int
	Stdout, Stderr string
}

func (o Outcome) String() string { return fmt.Sprintf("exit %d\n%s%s", o.Status, o.Stdout, o.Stderr) }

// Run runs cmd to its end, whatever its exit status.
func Run(t T, cmd *exec.Cmd) Outcome {
	t.Helper()
	out, err := TryRun(cmd)
	Must(t, err)
	return out
}

// TryRun is Run for any goroutine. It fails only if cmd cannot be started.
func TryRun(cmd *exec.Cmd) (Outcome, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil && !errors.As(err, new(*exec.ExitError)) {
		return Outcome{}, err
	}
	return Outcome{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}, nil
}

// Collector returns ipam-gc, pointed at the network's data directory.
func (n Network) Collector(args ...string) *exec.Cmd {
	return exec.Command(Collector.Path(), append(args, "--data-dir", n.DataDir)...)
}

// Report is ipam-gc's JSON, read as a user's program would read it.
type Report struct {
	Outcome  `json:"-"`
	Complete bool
	Errors   []string
	Findings []Finding
}

// Finding is one of a Report's.
type Finding struct {
	Network, Address, Owner, Verdict, Reason, Action string
	Orphan                                           bool
	Pod                                              struct{ Namespace, Name string }
}

// RunReport runs an ipam-gc command with -o json.
func RunReport(t T, cmd *exec.Cmd) Report {
	t.Helper()
	report, err := TryReport(cmd)
	Must(t, err)
	return report
}

// TryReport is RunReport for any goroutine.
func TryReport(cmd *exec.Cmd) (report Report, err error) {
	cmd.Args = append(cmd.Args, "-o", "json")
	if report.Outcome, err = TryRun(cmd); err == nil {
		err = json.Unmarshal([]byte(report.Stdout), &report)
	}
	if err != nil {
		err = fmt.Errorf("%w: %v", err, report.Outcome)
	}
	return report, err
}

// Of returns an address's verdicts and actions, as in "leaked/released" or
// "live conflict".
func (r Report) Of(addr string) string {
	var words []string
	for _, f := range r.Findings {
		if f.Address == addr {
			words = append(words, strings.TrimSuffix(f.Verdict+"/"+f.Action, "/"))
		}
	}
	return strings.Join(words, " ")
}

// Equal ends the test unless got is want.
func Equal[V comparable](t T, what string, got, want V) {
	t.Helper()
	if got != want {
		t.Fatal(fmt.Sprintf("%s:\n got: %v\nwant: %v", what, got, want))
	}
}

// Contains ends the test unless text has all the parts.
func Contains(t T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Fatal(fmt.Sprintf("want %q in:\n%s", part, text))
		}
	}
}
