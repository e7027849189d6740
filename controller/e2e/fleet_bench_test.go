//go:build e2e

package e2e

import (
	"fmt"
	"net/http"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
)

// This file measures shared ranges with many simulated nodes.

// exactFitOfLastRelease runs the same benchmark as that release has it, and returns its seconds.
func exactFitOfLastRelease(b *testing.B) float64 {
	cmd := exec.Command("../../bin/e2e.test", "-test.run=^$", "-test.bench=SharedExactFit", "-test.benchtime=1x")
	cmd.Dir = "../../.tools/last-release/controller/e2e"
	out, err := cmd.CombinedOutput()
	figure := regexp.MustCompile(`([0-9.]+) s-for-900-more`).FindSubmatch(out)
	if err != nil || figure == nil {
		b.Fatalf("the last release's benchmark: %v: %s", err, out)
	}
	seconds, err := strconv.ParseFloat(string(figure[1]), 64)
	must(b, err)
	return seconds
}

func BenchmarkSharedExactFit(b *testing.B) {
	earlier := exactFitOfLastRelease(b)
	s := newSharing(b)
	s.makeRange("tight", `"ranges":[[{"subnet":"10.1.0.0/16","rangeEnd":"10.1.3.232","gateway":"none"}]],"cooldown":0`)
	nodes, _ := s.simulate(100, 0, "tight", "10.1.0.1")
	s.startMonitor()
	// The first pods bring every node spares, and then the rest all come to ten of the nodes.
	first := s.receive(startPods(b.Context(), nodes), 100)
	s.awaitStatus("tight", func(r v1alpha1.RangeStatus) bool { return r.Spare >= 200 })
	start, rest := time.Now(), make(chan runningPod, 1000)
	for _, p := range first {
		rest <- p
	}
	go func() {
		for p := range startPods(b.Context(), slices.Repeat(nodes[:10], 90)) {
			rest <- p
		}
	}()
	s.receive(rest, 1000)
	s.compare("900 pods that must ask, against the last release", time.Since(start).Seconds()*1000, earlier*1000, 0.5)
	b.ReportMetric(0, "ns/op")
}

// BenchmarkSharedTinyRange has 100 pods on as many nodes take turns on 29 addresses. Each wave must use them all.
func BenchmarkSharedTinyRange(b *testing.B) {
	s := newSharing(b)
	s.makeRange("tight", `"ranges":[[{"subnet":"10.1.0.0/27"}]],"cooldown":0`)
	nodes, _ := s.simulate(100, 0, "tight", "10.1.0.1")
	s.startMonitor()
	s.awaitReady("tight")
	running, slowest := startPods(b.Context(), nodes), time.Duration(0)
	for left := len(nodes); left > 0; left -= 29 {
		start := time.Now()
		wave := s.receive(running, min(left, 29))
		slowest = max(slowest, time.Since(start))
		for _, p := range wave {
			p.node.EndPod(p.key)
		}
	}
	b.ReportMetric(slowest.Seconds(), "s-for-the-slowest-wave")
	b.ReportMetric(0, "ns/op")
}

// whenLogged returns a channel that gets the time at which a process has logged a text once more than it has now.
func (p *process) whenLogged(b *testing.B, text string) <-chan time.Time {
	when, before := make(chan time.Time, 1), strings.Count(p.log(), text)
	go func() {
		for strings.Count(p.log(), text) == before && b.Context().Err() == nil {
			time.Sleep(10 * time.Millisecond)
		}
		when <- time.Now()
	}()
	return when
}

// BenchmarkSharedOutage breaks every connection to the API server for three seconds, while one Ready node's leaser is down.
func BenchmarkSharedOutage(b *testing.B) {
	s := newSharing(b)
	var isDown atomic.Bool
	proxy := s.connectThrough(func(w http.ResponseWriter, r *http.Request, apiServer http.Handler) {
		if isDown.Load() {
			panic(http.ErrAbortHandler)
		}
		apiServer.ServeHTTP(w, r)
	})
	s.makeRange("plain", unprobed("10.1.0.0/16"))
	_, stopOne := s.simulate(100, 10, "plain", "10.1.128.0")
	monitor, h := s.startMonitor(), s.newAskingHost("real")
	s.awaitReady("plain")
	h.adding(1, "plain")()
	stopOne()

	listed := monitor.whenLogged(b, "listed the objects of shared ranges")
	isDown.Store(true)
	proxy.CloseClientConnections()
	time.AfterFunc(3*time.Second, func() { isDown.Store(false) })
	h.adding(1, "plain")()
	granted := time.Now()
	s.limit("the seconds from the monitor's new list to a grant", granted.Sub(<-listed).Seconds(), 2)
	b.ReportMetric(0, "ns/op")
}

// replaceMonitor returns the seconds until the new one has served an ADD.
func (s *sharing) replaceMonitor(old *process, asking *host, network string) float64 {
	old.end(syscall.SIGTERM)
	began := time.Now()
	s.startMonitor()
	asking.adding(1, network)()
	return time.Since(began).Seconds()
}

// BenchmarkSharedRollCall has few leases. BenchmarkSharedFleet shows what the listing of many adds.
func BenchmarkSharedRollCall(b *testing.B) {
	const nodes, podsOnEach = 1000, 2
	s := newSharing(b)
	s.makeRange("plain", unprobed("10.1.0.0/16"))
	s.simulate(nodes, podsOnEach, "plain", "10.1.128.0")
	monitor, h := s.startMonitor(), s.newAskingHost("real")
	s.awaitStatus("plain", func(r v1alpha1.RangeStatus) bool { return r.Used == nodes*podsOnEach })
	time.Sleep(20 * time.Second) // the monitor makes the IPAMNodes meanwhile
	s.limit("the seconds until a new monitor's first grant", s.replaceMonitor(monitor, h, "plain"), 10)
	b.ReportMetric(0, "ns/op")
}

// commands are those of kubectl ipam that read shared ranges, with what each must print. No kubelet runs, so they can ask no agent.
var commands = map[string]string{
	"status --range large":           "SHARED RANGE",
	"list --range large":             "default/web-5d8f7c9b6d-0a080007",
	"history --range large 10.8.0.7": "n0",
	"check":                          "nodes are in order",
	"fence n0 --dry-run":             "node n0 is Ready",
}

// cpuOf returns the seconds that one of the commands takes.
func (s *sharing) cpuOf(command string) float64 {
	cmd := exec.Command("../../bin/kubectl-ipam", append(strings.Fields(command), "--kubeconfig", s.kubeconfig)...)
	if out, _ := cmd.CombinedOutput(); !strings.Contains(string(out), commands[command]) {
		s.b.Errorf("kubectl ipam %s has not printed %q: %.500s", command, commands[command], out)
	}
	return (cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()).Seconds()
}

func zonedRanges() string {
	parts := make([]string, zones)
	for i := range parts {
		parts[i] = fmt.Sprintf(`{"subnet":"10.32.%[1]d.0/24","nodeSelector":{"zone":"%[1]d"}}`, i)
	}
	return `"probe":false,"ranges":[[` + strings.Join(parts, ",") + `]]`
}

// measureFleet returns the CPU time of each thing that must be linear in the leases.
func measureFleet(b *testing.B, count int) map[string]float64 {
	const podsOnEach = 50
	s := newSharing(b)
	s.makeRange("large", unprobed("10.0.0.0/12"))
	s.makeRange("zoned", zonedRanges())
	s.makeRange("unzoned", unprobed("10.33.0.0/16"))
	s.simulate(count, podsOnEach, "large", "10.8.0.0")
	monitor, h := s.startMonitor(), s.newAskingHost("real")
	s.kubectl("label", "node", h.name, "zone="+strconv.Itoa(zones-1))
	s.awaitStatus("large", func(r v1alpha1.RangeStatus) bool { return r.Used == count*podsOnEach })
	h.adding(podsOnEach, "large")()
	s.awaitStatus("large", func(r v1alpha1.RangeStatus) bool { return r.Used == (count+1)*podsOnEach })
	time.Sleep(20 * time.Second) // the monitor makes the IPAMNodes meanwhile

	costs := map[string]float64{"the idle monitor": s.idle(monitor)}
	ms := inTurn(61, breather, h.adding(1, "unzoned"), h.adding(1, "zoned"))
	s.compare("an ADD that must ask, with 64 zones, against one", ms[1], ms[0], 1.25)
	for command := range commands {
		costs["kubectl ipam "+command] = s.cpuOf(command)
	}
	s.limit("the monitor's peak MiB", monitor.peakMiB(b), 300)
	s.limit("a leaser's peak MiB", h.leaser.peakMiB(b), 40)

	b.Logf("a new monitor's first grant: %.1f s", s.replaceMonitor(monitor, h, "large"))
	b.Log("CPU seconds: ", costs)
	b.ReportMetric(0, "ns/op")
	return costs
}

func BenchmarkSharedFleet(b *testing.B) {
	var few, many map[string]float64
	b.Run("5000", func(b *testing.B) { few = measureFleet(b, 100) })
	b.Run("50000", func(b *testing.B) { many = measureFleet(b, 1000) })
	for what, cost := range few {
		if many[what] > 15*cost {
			b.Errorf("missed: with ten times the leases, %s takes %.1f times the CPU", what, many[what]/cost)
		}
	}
}
