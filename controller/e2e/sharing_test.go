//go:build e2e

package e2e

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/objects"
)

// sharing is a cluster with the chart's objects for shared ranges.
type sharing struct {
	*cluster
	b   *testing.B
	api objects.API
	// kubeconfig is the file that the monitor, the leasers and kubectl ipam get.
	kubeconfig string
	agents     *agents
	// plugin is a copy, as an install would make it.
	plugin string
}

// addKind installs another project's resource, with no schema.
func (s *sharing) addKind(kind resource.Kind) {
	group, version, _ := strings.Cut(kind.APIVersion, "/")
	s.kubectl("apply", "-f", s.file(fmt.Appendf(nil, `{"apiVersion":"apiextensions.k8s.io/v1","kind":"CustomResourceDefinition",
		"metadata":{"name":"%[1]s.%[2]s"},"spec":{"group":%[2]q,"scope":"Namespaced","names":{"kind":%[3]q,"plural":%[1]q},"versions":[{"name":%[4]q,
		"served":true,"storage":true,"schema":{"openAPIV3Schema":{"type":"object","x-kubernetes-preserve-unknown-fields":true}}}]}}`,
		kind.Plural, group, kind.Name, version)))
}

func newSharing(b *testing.B) *sharing {
	s := &sharing{cluster: newCluster(b), b: b}
	s.agents = s.prepareMonitor()
	binary, err := os.ReadFile("../../bin/ipam-local")
	s.plugin = b.TempDir() + "/ipam-local"
	must(b, errors.Join(err, os.WriteFile(s.plugin, binary, 0o755)))
	manifests, err := exec.Command(kubeBin+"helm", "template", "../../deploy/chart", "-n", "kube-system",
		"--set", "mode=collect,sharedRanges.enabled=true", "-s", "templates/crds.yaml", "-s", "templates/leaser.yaml").Output()
	must(b, err)
	s.kubectl("apply", "-f", s.file(manifests))
	s.connect(s.file(s.env.KubeConfig))
	for _, kind := range []resource.Kind{s.api.Pools.Kind, s.api.VMs.Kind, s.api.VMIs.Kind, s.api.Migrations.Kind} {
		s.addKind(kind)
	}
	s.kubectl("wait", "--for=condition=established", "crds", "--all")
	// For its first five seconds, the API server holds back each write of a new resource.
	time.Sleep(5 * time.Second)
	// This is the link that the leasers ask. The network namespace is the tests' own.
	must(b, exec.Command("sh", "-c", "ip link add eth1 type veth peer name switch; ip link set eth1 up && ip link set switch up").Run())
	return s
}

func (s *sharing) connect(kubeconfig string) {
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	must(s.b, err)
	client, err := resource.NewClient(config)
	must(s.b, err)
	s.api, s.kubeconfig = objects.New(client), kubeconfig
}

// connectThrough puts a handler between the API server and all that is started from now on.
func (s *sharing) connectThrough(handle func(w http.ResponseWriter, r *http.Request, apiServer http.Handler)) *httptest.Server {
	admin, err := s.env.AddUser(envtest.User{Name: "admin", Groups: []string{"system:masters"}}, nil)
	must(s.b, err)
	apiServer := s.forwarder(admin)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { handle(w, r, apiServer) }))
	s.connect(s.kubeconfigFor(server))
	return server
}

func (s *sharing) startMonitor() *process {
	return s.launch("../../bin/ipam-monitor", "--kubeconfig", s.kubeconfig, "--shared-ranges", "--kube-api-qps=200")
}

// inParallel makes many objects.
func (s *sharing) inParallel(count int, create func(i int) error) {
	s.b.Helper()
	var creates errgroup.Group
	creates.SetLimit(16)
	for i := range count {
		creates.Go(func() error { return create(i) })
	}
	must(s.b, creates.Wait())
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

func (s *sharing) awaitReady(names ...string) {
	s.b.Helper()
	for _, name := range names {
		s.awaitStatus(name, func(r v1alpha1.RangeStatus) bool { return r.Ready })
	}
}

func (s *sharing) awaitStatus(name string, isRight func(v1alpha1.RangeStatus) bool) {
	s.b.Helper()
	s.await("true:", func() string { status := s.status(name); return fmt.Sprintf("%v: %+v", isRight(status), status) })
}

// host is a node with the real plugin and the real leaser. They are started from a thread that has a /run of its own.
type host struct {
	*sharing
	name    string
	calls   chan func()
	dataDir string
	leaser  *process
}

func (s *sharing) newHost(name string) *host {
	s.add(name)
	h := &host{sharing: s, name: name, calls: make(chan func()), dataDir: s.b.TempDir()}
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
		h.leaser = s.launch("../../bin/ipam-leaser", "--node", name, "--kubeconfig", s.kubeconfig)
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
		cmd.Stdin = strings.NewReader(fmt.Sprintf(`{"cniVersion":"1.0.0","name":%q,"type":"macvlan","master":"eth1","ipam":{"dataDir":%q,%s}}`,
			s.network, h.dataDir, ranges))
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

// limit fails the benchmark unless a figure is within its target.
func (s *sharing) limit(what string, got, target float64) {
	s.b.Logf("%s: %.4g (target %v)", what, got, target)
	if got > target {
		s.b.Errorf("missed: %s", what)
	}
}

// idle returns the share of a core that the monitor takes while nothing happens, and fails if anything is written.
func (s *sharing) idle(monitor *process) (cores float64) {
	const period = 20 * time.Second
	writes := func() (total float64) {
		for _, kind := range []string{"ipamleases", "ipamrequests", "ipamranges", "ipamstickyaddresses", "ipamrollcalls"} {
			total += s.writes(kind)
		}
		return total
	}
	before, cpu := writes(), monitor.cpuSeconds(s.b)
	time.Sleep(period)
	cores = (monitor.cpuSeconds(s.b) - cpu) / period.Seconds()
	s.limit("writes when idle", writes()-before, 0)
	return cores
}
