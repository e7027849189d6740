//go:build e2e

package e2e

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/objects"
)

// sharing is a cluster with the chart's objects for shared ranges.
type sharing struct {
	*cluster
	b      *testing.B
	api    objects.API
	agents *agents
	// plugin is a copy, as an install would make it.
	plugin string
}

const ippools = `{"apiVersion":"apiextensions.k8s.io/v1","kind":"CustomResourceDefinition","metadata":{"name":"ippools.whereabouts.cni.cncf.io"},
	"spec":{"group":"whereabouts.cni.cncf.io","scope":"Namespaced","names":{"kind":"IPPool","plural":"ippools"},"versions":[{"name":"v1alpha1",
	"served":true,"storage":true,"schema":{"openAPIV3Schema":{"type":"object","x-kubernetes-preserve-unknown-fields":true}}}]}}`

func newSharing(b *testing.B) *sharing {
	s := &sharing{cluster: newCluster(b), b: b}
	s.agents = s.prepareMonitor()
	binary, err := os.ReadFile("../../bin/ipam-local")
	s.plugin = b.TempDir() + "/ipam-local"
	must(b, errors.Join(err, os.WriteFile(s.plugin, binary, 0o755)))
	manifests, err := exec.Command(kubeBin+"helm", "template", "../../deploy/chart", "-n", "kube-system",
		"--set", "mode=collect,sharedRanges.enabled=true", "-s", "templates/crds.yaml", "-s", "templates/leaser.yaml").Output()
	must(b, err)
	s.kubectl("apply", "-f", s.file(manifests), "-f", s.file([]byte(ippools)))
	s.kubectl("wait", "--for=condition=established", "crds", "--all")
	// For its first five seconds, the API server holds back each write of a new resource.
	time.Sleep(5 * time.Second)
	client, err := resource.NewClient(s.env.Config)
	must(b, err)
	s.api = objects.New(client)
	return s
}

func (s *sharing) startMonitor() *process {
	return s.launch("../../bin/ipam-monitor", "--kubeconfig", s.file(s.env.KubeConfig), "--shared-ranges", "--kube-api-qps=200")
}

func (s *sharing) makeRange(name, spec string) {
	r := new(v1alpha1.IPAMRange)
	must(s.b, json.Unmarshal([]byte("{"+spec+"}"), &r.Spec))
	r.Name = name
	_, err := s.api.Ranges.Create(s.b.Context(), r)
	must(s.b, err)
}

func (s *sharing) status(name string) v1alpha1.RangeStatus {
	r, err := s.api.Ranges.Get(s.b.Context(), name)
	must(s.b, err)
	return r.Status
}

func (s *sharing) awaitStatus(name string, isRight func(v1alpha1.RangeStatus) bool) {
	s.b.Helper()
	s.await("true:", func() string { status := s.status(name); return fmt.Sprintf("%v: %+v", isRight(status), status) })
}

// host is a node with the real plugin and the real leaser. They are started from a thread that has a /run of its own.
type host struct {
	*sharing
	calls   chan func()
	dataDir string
	leaser  *process
}

func (s *sharing) newHost(name string) *host {
	s.add(name)
	h := &host{sharing: s, calls: make(chan func()), dataDir: s.b.TempDir()}
	go func() {
		runtime.LockOSThread() // for good
		for call := range h.calls {
			call()
		}
	}()
	h.do(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return err
		}
		if err := errors.Join(unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""), unix.Mount("tmpfs", "/run", "tmpfs", 0, "")); err != nil {
			return err
		}
		h.leaser = s.launch("../../bin/ipam-leaser", "--node", name, "--kubeconfig", s.file(s.env.KubeConfig))
		return exec.Command("ip", "netns", "add", "pod").Run()
	})
	return h
}

func (h *host) do(call func() error) {
	h.b.Helper()
	done := make(chan error)
	h.calls <- func() { done <- call() }
	must(h.b, <-done)
}

// ownRange is the name of the network that has a range of its own. The others have their shared range's.
const ownRange = "own"

var sandboxes int

// sandbox is a new one of the pod with this name, or with a generated one.
type sandbox struct{ id, network, pod string }

func newSandbox(network, pod string) sandbox {
	sandboxes++
	return sandbox{fmt.Sprintf("%064x", sandboxes), network, cmp.Or(pod, "web-x7k2p")}
}

// run makes the calls at once, and returns how long they took.
func (h *host) run(verb string, all ...sandbox) (took time.Duration) {
	h.b.Helper()
	var calls []*exec.Cmd
	for _, s := range all {
		ranges := fmt.Sprintf(`"sharedRange":%q`, s.network)
		if s.network == ownRange {
			ranges = `"subnet":"10.99.0.0/16"`
		}
		cmd := exec.Command(h.plugin)
		cmd.Env = []string{
			"CNI_COMMAND=" + verb, "CNI_CONTAINERID=" + s.id, "CNI_IFNAME=net1", "CNI_NETNS=/run/netns/pod", "CNI_PATH=/",
			"CNI_ARGS=K8S_POD_NAMESPACE=default;K8S_POD_NAME=" + s.pod,
		}
		cmd.Stdin = strings.NewReader(fmt.Sprintf(`{"cniVersion":"1.0.0","name":%q,"ipam":{"dataDir":%q,%s}}`, s.network, h.dataDir, ranges))
		cmd.Stdout = new(bytes.Buffer)
		calls = append(calls, cmd)
	}
	h.do(func() (err error) {
		start := time.Now()
		for _, cmd := range calls {
			err = errors.Join(err, cmd.Start())
		}
		for _, cmd := range calls {
			if cmd.Wait() != nil {
				err = fmt.Errorf("%s: %s", verb, cmd.Stdout)
			}
		}
		took = time.Since(start)
		return err
	})
	return took
}

// inTurn returns the median of each case. It pauses after each, so that what one sets off is over before the next.
func inTurn(rounds int, pause time.Duration, cases ...func() time.Duration) (medians []float64) {
	times := make([][]time.Duration, len(cases))
	for range rounds {
		for i, measure := range cases {
			times[i] = append(times[i], measure())
			time.Sleep(pause)
		}
	}
	for _, all := range times {
		slices.Sort(all)
		medians = append(medians, all[len(all)/2].Seconds()*1000)
	}
	return medians
}

// adding returns a case in which so many new pods start at once.
func (h *host) adding(count int, network string) func() time.Duration {
	return func() time.Duration {
		all := make([]sandbox, count)
		for i := range all {
			all[i] = newSandbox(network, "")
		}
		return h.run("ADD", all...)
	}
}

func (s *sharing) compare(what string, ours, other, target float64) {
	s.b.Logf("%s: %.1f ms against %.1f, which is %.2f times (target %v)", what, ours, other, ours/other, target)
	if ours/other >= target {
		s.b.Errorf("missed: %s", what)
	}
}

// BenchmarkSharedADD times whole processes against a real API server, which has the same cores.
func BenchmarkSharedADD(b *testing.B) {
	s := newSharing(b)
	s.startMonitor()
	s.makeRange("plain", `"ranges":[[{"subnet":"10.1.0.0/16"}]]`)
	s.makeRange("beside", `"ranges":[[{"subnet":"10.2.0.0/16"}]],"whereabouts":{}`)
	s.makeRange("sticky", `"ranges":[[{"subnet":"10.3.0.0/16"}]],"sticky":"1h"`)
	near, far, third := s.newHost("near"), s.newHost("far"), s.newHost("third")
	s.awaitStatus("beside", func(r v1alpha1.RangeStatus) bool { return r.Ready })

	ms := inTurn(151, 100*time.Millisecond, near.adding(1, ownRange), near.adding(1, "plain"), near.adding(1, "beside"))
	s.compare("an ADD from a spare, against one from the node's own range", ms[1], ms[0], 1.1)
	// Medians of one case differ by some percent.
	s.compare("the same beside whereabouts, against without", ms[2], ms[1], 1.05)

	// A cordoned node gets no spares.
	s.kubectl("cordon", "near", "far", "third")
	s.awaitStatus("plain", func(r v1alpha1.RangeStatus) bool { return r.Spare == 0 })
	old, from, to := newSandbox("sticky", "db-0"), far, third
	from.run("ADD", old)
	move := func() time.Duration {
		from.run("DEL", old)
		time.Sleep(100 * time.Millisecond)
		old, from, to = newSandbox("sticky", "db-0"), to, from
		return from.run("ADD", old)
	}
	ms = inTurn(61, 100*time.Millisecond, far.adding(1, ownRange), far.adding(1, "plain"), move)
	s.compare("an ADD that must ask", ms[1], ms[0], 12)
	s.compare("a sticky address that moves, against that", ms[2], ms[1], 2)

	ms = inTurn(5, 2*time.Second, third.adding(50, ownRange), third.adding(50, "plain"))
	s.compare("50 at once with no spares", ms[1], ms[0], 4)

	s.simulate(100, 100, "plain", "10.1.128.0")
	s.awaitStatus("plain", func(r v1alpha1.RangeStatus) bool { return r.Used > 10_000 && r.Stranded == 0 })
	time.Sleep(10 * time.Second)
	ms = inTurn(61, 100*time.Millisecond, far.adding(1, ownRange), far.adding(1, "plain"))
	s.compare("an ADD that must ask, with 10,000 leased", ms[1], ms[0], 12)
	b.ReportMetric(0, "ns/op")
}
