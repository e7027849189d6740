//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// agents answers for every node, and tells them apart by the address that was dialled.
type agents struct {
	churning atomic.Bool
	full     atomic.Bool
}

func agentAddress(i int) string { return fmt.Sprintf("10.200.%d.%d", i/250, i%250+1) }

func (a *agents) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	supply, used := "available", int64(50)
	if a.churning.Load() {
		used += time.Now().Unix() % 50
	}
	if a.full.Load() && strings.HasPrefix(r.Host, agentAddress(0)+":") {
		supply, used = "none", 253
	}
	fmt.Fprintf(w, `{"version":"1","mode":"replace","supply":%[1]q,"plugin":{"name":"ipam-local"},"networks":[{"network":"pods",
		"forPods":true,"supply":%[1]q,"verdicts":{"live":%[2]d},
		"rangeSets":[{"ranges":["10.0.0.2-10.0.0.254"],"capacity":"253","used":%[2]d,"free":"%[3]d"}]}]}`, supply, used, 253-used)
}

func (c *cluster) addAgent(ctx context.Context, i, port int) error {
	name := metav1.ObjectMeta{Name: fmt.Sprint("n", i), Labels: map[string]string{"app.kubernetes.io/name": "ipam-agent"}}
	if _, err := c.admin.CoreV1().Nodes().Create(ctx, &corev1.Node{ObjectMeta: name}, metav1.CreateOptions{}); err != nil {
		return err
	}
	pods, agent := c.admin.CoreV1().Pods("kube-system"), corev1.Container{Name: "agent", Image: "agent"}
	agent.Ports = []corev1.ContainerPort{{Name: "metrics", ContainerPort: int32(port)}}
	pod, err := pods.Create(ctx, &corev1.Pod{ObjectMeta: name, Spec: corev1.PodSpec{NodeName: name.Name, Containers: []corev1.Container{agent}}}, metav1.CreateOptions{})
	if err == nil {
		pod.Status.Phase, pod.Status.PodIP = corev1.PodRunning, agentAddress(i)
		_, err = pods.UpdateStatus(ctx, pod, metav1.UpdateOptions{})
	}
	return err
}

// writes counts those to a resource that the API server has served.
func (c *cluster) writes(resource string) (total float64) {
	for line := range strings.Lines(c.kubectl("get", "--raw", "/metrics")) {
		isWrite := strings.Contains(line, `verb="PATCH"`) || strings.Contains(line, `verb="APPLY"`) || strings.Contains(line, `verb="PUT"`)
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
	c, fleet := newCluster(b), new(agents)
	listener, err := net.Listen("tcp", ":0")
	must(b, err)
	defer listener.Close()
	go func() { _ = http.Serve(listener, fleet) }()
	crd, err := exec.Command(kubeBin+"helm", "template", "../../deploy/chart", "--show-only", "templates/crd.yaml").Output()
	must(b, err)
	c.kubectl("apply", "-f", c.file(crd))
	var creates errgroup.Group
	creates.SetLimit(16)
	for i := range count {
		creates.Go(func() error { return c.addAgent(b.Context(), i, listener.Addr().(*net.TCPAddr).Port) })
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
	c.await("ipam-full", func() string { return c.kubectl("get", "node", "n0", "-o", "jsonpath={.spec.taints}") })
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
	// The API server takes no loopback address for a pod. The network namespace is the tests' own.
	must(b, exec.Command("ip", "route", "replace", "local", "10.200.0.0/16", "dev", "lo").Run())
	var few, many float64
	b.Run("500", func(b *testing.B) { few = watchFleet(b, 500) })
	b.Run("5000", func(b *testing.B) { many = watchFleet(b, 5000) })
	if many > 15*few {
		b.Errorf("missed: ten times the nodes take %.1f times the CPU", many/few)
	}
}
