package main_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// follow returns what history --follow prints while during runs.
func follow(t *testing.T, n Network, during func(), args ...string) string {
	t.Helper()
	out := t.TempDir() + "/out"
	file, err := os.Create(out)
	cmd := n.Collector(append([]string{"history", "--follow", "-o", "json"}, args...)...)
	cmd.Stdout, cmd.Env = file, append(os.Environ(), "IPAM_GC_NODE=node-7")
	Must(t, errors.Join(err, cmd.Start(), file.Close()))
	for i := 0; read(t, out) == ""; i++ { // until it has begun
		n.Add(t, fmt.Sprint("hello", i), nil)
		n.Del(t, fmt.Sprint("hello", i))
		time.Sleep(100 * time.Millisecond)
	}
	during()
	Must(t, errors.Join(cmd.Process.Signal(os.Interrupt), cmd.Wait()))
	return read(t, out)
}

func TestFollowLosesNothingAsTheLogRotates(t *testing.T) {
	n := NewNetwork(t, subnet+`,"cooldown":0,"history":"64KiB"`)
	n.Add(t, "earlier", nil)
	lines := follow(t, n, func() {
		for i := range 150 {
			n.Add(t, fmt.Sprint("job", i), nil)
			n.Del(t, fmt.Sprint("job", i))
		}
	})
	Equal(t, "the jobs' lines", strings.Count(lines, `"default/job`), 300)
	Equal(t, "a line from before", strings.Contains(lines, "default/earlier"), false)
	Contains(t, follow(t, n, func() {}, "--since", "1h"), `"default/job149"`, `"node":"node-7"`)
}

func TestHistoryFromASavedLog(t *testing.T) {
	n, at := NewNetwork(t, subnet), ""
	var addr string
	lines := strings.Split(strings.TrimSpace(follow(t, n, func() {
		addr, at = n.Add(t, "web", nil), moment()
		n.Del(t, "web")
	})), "\n")
	quote := func(text string) string { quoted, _ := json.Marshal(text); return string(quoted) }
	ask := func(log string) Outcome {
		cmd := exec.Command(Collector.Path(), "history", addr, at, "--from", "-")
		cmd.Stdin = strings.NewReader(log)
		return Run(t, cmd)
	}
	want := ask(strings.Join(lines, "\n")).String()
	Contains(t, want, "exit 0", "\nnode-7  net      "+addr, "default/web", "DEL")
	for name, wrap := range map[string]func(string) string{
		"CRI's prefix": func(line string) string { return "2026-12-24T14:05:00Z stdout F " + line + "\r" },
		"in a string":  func(line string) string { return `{"log":` + quote(line+"\n") + `,"k8s":{"pod":"x"}}` },
		"in two":       func(line string) string { return `ts=1 {"line":` + quote(`{"log":`+quote(line)+`}`) + `}` },
		"merged":       func(line string) string { return `{"k8s":{"a":"{"},"time":3,` + line[1:] },
		"in an object": func(line string) string { return `{"level":"info","body":` + line + `}` },
	} {
		log := "\ufeffipam-gc: agent: {started} ipamHistory\n"
		for _, line := range slices.Backward(slices.Concat(lines, lines)) {
			log += wrap(line) + "\n"
		}
		Equal(t, name, ask(log).String(), want)
	}
	Contains(t, ask(strings.Join(lines, "\n")+"\n"+lines[0][:80]).String(), "exit 0", "default/web", "passed over 1 damaged line")
	Contains(t, ask("some other log\n").String(), "exit 1", "has no line of ipam-gc's history")
}

func TestSinceReadsOnlyTheFilesThatItNeeds(t *testing.T) {
	n := NewNetwork(t, subnet+`,"cooldown":0,"history":"64KiB"`)
	for i := range 100 {
		n.Add(t, fmt.Sprint("job", i), nil)
		n.Del(t, fmt.Sprint("job", i))
	}
	since := strings.TrimPrefix(moment(), "--at=")
	n.Add(t, "recent", nil)
	ask := func(args ...string) (holdings int, readTheMiddle bool) {
		out := Trace(t, n.Collector(append([]string{"history"}, args...)...), n.SideDir(), func(s Step) Fault {
			readTheMiddle = readTheMiddle || (s.Path == "/history.2" && s.Call == "pread")
			return Fault{}
		})
		return strings.Count(out.Stdout, "default/"), readTheMiddle
	}
	Equal(t, "with no --since", fmt.Sprint(ask()), "101 true")
	Equal(t, "with it", fmt.Sprint(ask("--since", since)), "1 false")
}

func TestAgentPrintsTheHistoryAcrossItsRestart(t *testing.T) {
	n, log := NewNetwork(t, subnet), t.TempDir()+"/log"
	for _, pod := range []string{"first", "second"} {
		n.Add(t, pod, nil) // while no agent runs
		file, err := os.OpenFile(log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
		a := agent{t, n.Collector("agent", "--listen=127.0.0.1:10382", "--log-history", "--no-runtime")}
		a.cmd.Stdout = file
		Must(t, errors.Join(err, a.cmd.Start(), file.Close()))
		a.await("/readyz", "ok\n")
		a.stop()
	}
	Equal(t, "lines", fmt.Sprint(strings.Count(read(t, log), "default/first"), strings.Count(read(t, log), "default/second")), "1 1")
}
