//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
)

// writes counts those to a resource that the API server has served.
func (c *cluster) writes(resource string) (total float64) {
	for line := range strings.Lines(c.kubectl("get", "--raw", "/metrics")) {
		isWrite := regexp.MustCompile(`verb="(POST|PUT|PATCH|APPLY|DELETE)"`).MatchString(line)
		if isWrite && strings.HasPrefix(line, "apiserver_request_total{") && strings.Contains(line, `resource="`+resource+`"`) {
			var count float64
			_, err := fmt.Sscan(line[strings.LastIndex(line, " "):], &count)
			must(c.t, err)
			total += count
		}
	}
	return total
}

func (p *process) cpuSeconds(b *testing.B) float64 {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", p.Process.Pid))
	must(b, err)
	var user, system float64
	_, err = fmt.Sscan(strings.Join(strings.Fields(string(text))[13:15], " "), &user, &system)
	must(b, err)
	return (user + system) / 100
}

// watchFleet returns the share of a core that the monitor takes for an idle fleet.
func watchFleet(b *testing.B, count int) float64 {
	c := newCluster(b)
	fleet := c.prepareMonitor()
	var creates errgroup.Group
	creates.SetLimit(16)
	for i := range count {
		creates.Go(func() error { return c.addAgent(b.Context(), i, fleet.port) })
	}
	must(b, creates.Wait())
	p := c.launch("../../bin/ipam-monitor", "--kubeconfig", c.file(c.env.KubeConfig), "--on-full=taint", "--kube-api-qps=200")
	writes := func() float64 { return c.writes("nodes") + c.writes("ipamnodes") }
	for last, now := -1.0, 0.0; now != last || now == 0; last, now = now, writes() {
		time.Sleep(5 * time.Second)
	}

	const period = 15 * time.Second
	before, cpu := writes(), p.cpuSeconds(b)
	time.Sleep(period)
	share, idleWrites := (p.cpuSeconds(b)-cpu)/period.Seconds(), writes()-before
	before = c.writes("nodes")
	fleet.churning.Store(true)
	time.Sleep(period)
	churnWrites, began := c.writes("nodes")-before, time.Now()
	fleet.full.Store(true)
	c.await("ipam-full", c.firstNode)
	toTaint, peak := time.Since(began).Seconds(), p.peakMiB(b)
	for unit, value := range map[string]float64{
		"cores": share, "idle-writes": idleWrites, "Node-writes-in-churn": churnWrites, "s-to-taint": toTaint, "MiB": peak, "ns/op": 0,
	} {
		b.ReportMetric(value, unit)
	}
	if idleWrites+churnWrites > 0 || toTaint > 10 || peak >= 200 {
		b.Errorf("missed: %v writes, %.1f s and %.0f MiB; the targets are none, 10 s and 200 MiB", idleWrites+churnWrites, toTaint, peak)
	}
	return share
}

func BenchmarkMonitor(b *testing.B) {
	var few, many float64
	b.Run("500", func(b *testing.B) { few = watchFleet(b, 500) })
	b.Run("5000", func(b *testing.B) { many = watchFleet(b, 5000) })
	if many > 15*few {
		b.Errorf("missed: ten times the nodes take %.1f times the CPU", many/few)
	}
}
