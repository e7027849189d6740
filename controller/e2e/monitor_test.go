//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/envtest"
)

// agents answers for every node, and tells them apart by the address that was dialled.
type agents struct {
	port int
	// full is about the first node alone.
	churning, full atomic.Bool
	polls          atomic.Int64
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
	a.polls.Add(1)
	fmt.Fprintf(w, `{"version":"1","mode":"replace","supply":%[1]q,"lastGrant":"2020-01-01T00:00:00Z",
		"plugin":{"name":"ipam-local"},"networks":[{"network":"pods","forPods":true,"supply":%[1]q,"verdicts":{"live":%[2]d},
		"rangeSets":[{"ranges":["10.0.0.2-10.0.0.254"],"capacity":"253","used":%[2]d,"free":"%[3]d"}]}]}`, supply, used, 253-used)
}

// prepareMonitor installs the chart's CRD and its rights for evict, and starts to answer for the agents.
func (c *cluster) prepareMonitor() *agents {
	// The API server takes no loopback address for a pod. The network namespace is the tests' own.
	must(c.t, exec.Command("ip", "route", "replace", "local", "10.200.0.0/16", "dev", "lo").Run())
	listener, err := net.Listen("tcp", ":0")
	must(c.t, err)
	c.t.Cleanup(func() { listener.Close() })
	fleet := &agents{port: listener.Addr().(*net.TCPAddr).Port}
	go func() { _ = http.Serve(listener, fleet) }()
	objects, err := exec.Command(kubeBin+"helm", "template", "../../deploy/chart", "-n", "kube-system",
		"--set", "monitor.onFull=evict", "-s", "templates/crds.yaml", "-s", "templates/monitor.yaml").Output()
	must(c.t, err)
	c.kubectl("apply", "-f", c.file(objects))
	return fleet
}

func (c *cluster) addAgent(ctx context.Context, i, port int) error {
	name := metav1.ObjectMeta{Name: fmt.Sprint("n", i), Labels: map[string]string{"app.kubernetes.io/name": "ipam-agent"}}
	if _, err := c.admin.CoreV1().Nodes().Create(ctx, &corev1.Node{ObjectMeta: name}, metav1.CreateOptions{}); err != nil {
		return err
	}
	pods, agent := c.admin.CoreV1().Pods("kube-system"), corev1.Container{Name: "agent", Image: "agent"}
	agent.Ports = []corev1.ContainerPort{{Name: "metrics", ContainerPort: int32(port)}}
	spec := corev1.PodSpec{NodeName: name.Name, Containers: []corev1.Container{agent}}
	pod, err := pods.Create(ctx, &corev1.Pod{ObjectMeta: name, Spec: spec}, metav1.CreateOptions{})
	if err == nil {
		pod.Status.Phase, pod.Status.PodIP = corev1.PodRunning, agentAddress(i)
		_, err = pods.UpdateStatus(ctx, pod, metav1.UpdateOptions{})
	}
	return err
}

// addStuckPod puts a ReplicaSet's pod on the first node, with kubelet's Event for a full range. Unless
// its template names that node, it gets there as the scheduler would put it.
func (c *cluster) addStuckPod(name, nodeInTemplate string) {
	owner := metav1.OwnerReference{APIVersion: "apps/v1", Kind: "ReplicaSet", Name: "web", UID: "1", Controller: new(true)}
	pod, err := c.admin.CoreV1().Pods("default").Create(c.t.Context(), &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, OwnerReferences: []metav1.OwnerReference{owner}},
		Spec:       corev1.PodSpec{NodeName: nodeInTemplate, Containers: []corev1.Container{{Name: "web", Image: "web"}}},
	}, metav1.CreateOptions{})
	must(c.t, err)
	if nodeInTemplate == "" {
		binding := &corev1.Binding{ObjectMeta: metav1.ObjectMeta{Name: name}, Target: corev1.ObjectReference{Name: "n0"}}
		must(c.t, c.admin.CoreV1().Pods("default").Bind(c.t.Context(), binding, metav1.CreateOptions{}))
	}
	_, err = c.admin.CoreV1().Events("default").Create(c.t.Context(), &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{Name: name},
		InvolvedObject: corev1.ObjectReference{Kind: "Pod", Namespace: "default", Name: name, UID: pod.UID},
		Reason:         "FailedCreatePodSandBox", Message: "no IP addresses available in range set", LastTimestamp: metav1.Now(),
	}, metav1.CreateOptions{})
	must(c.t, err)
}

// firstNode describes its taints and conditions, and whether each pod of ours is being deleted.
func (c *cluster) firstNode() string {
	node, err := c.admin.CoreV1().Nodes().Get(c.t.Context(), "n0", metav1.GetOptions{})
	must(c.t, err)
	text := ""
	for _, condition := range node.Status.Conditions {
		text += fmt.Sprint(condition.Type, "=", condition.Status, ";")
	}
	for _, taint := range node.Spec.Taints {
		if _, name, _ := strings.Cut(taint.Key, "/"); name != "not-ready" {
			text += " " + name
		}
	}
	pods, err := c.admin.CoreV1().Pods("default").List(c.t.Context(), metav1.ListOptions{})
	must(c.t, err)
	for _, pod := range pods.Items {
		text += fmt.Sprint(" ", pod.Name, " evicted=", pod.DeletionTimestamp != nil)
	}
	return text
}

func (c *cluster) firstNodesVersion() string {
	return c.kubectl("get", "node", "n0", "-o", "jsonpath={.metadata.resourceVersion}")
}

// The agent is a fake, since a real node cannot be made to fill and empty at just these moments.
func TestMonitorActsOnNothingStale(t *testing.T) {
	c := newCluster(t)
	fleet := c.prepareMonitor()
	must(t, c.addAgent(t.Context(), 0, fleet.port))
	account, err := c.env.AddUser(envtest.User{Name: "system:serviceaccount:kube-system:ipam-monitor"}, nil)
	must(t, err)
	var apiIsDown atomic.Bool
	forward := c.forwarder(account)
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if apiIsDown.Load() {
			panic(http.ErrAbortHandler)
		}
		forward.ServeHTTP(w, r)
	}))
	kubeconfig := c.kubeconfigFor(api)
	start := func() *process {
		return c.launch("../../bin/ipam-monitor", "--kubeconfig", kubeconfig, "--on-full=evict")
	}
	awaitPolls := func(count int64) {
		until := fleet.polls.Load() + count
		c.await("true", func() string { return fmt.Sprint(fleet.polls.Load() >= until) })
	}
	expectUntouched := func(when, version, want string) {
		t.Helper()
		if got := c.firstNode(); got != want || c.firstNodesVersion() != version {
			t.Fatalf("%s the Node was written to or a pod evicted: %s", when, got)
		}
	}
	const healthy = "PodAddressPressure=False;"

	// The node fills and has room again while the API server is away.
	first := start()
	c.await(healthy, c.firstNode)
	version := c.firstNodesVersion()
	apiIsDown.Store(true)
	api.CloseClientConnections()
	fleet.full.Store(true)
	c.addStuckPod("a", "")
	c.await("will try again", first.log)
	if _ = first.Wait(); first.ProcessState.ExitCode() != 1 {
		t.Fatal("a monitor that has lost its Lease must exit with 1: ", first.ProcessState)
	}
	fleet.full.Store(false)
	apiIsDown.Store(false)
	leader := start()
	awaitPolls(2)
	expectUntouched("after the outage", version, healthy+" a evicted=false")

	// With the node really full, that same pod is evicted. One that would only come back is not.
	start()
	c.addStuckPod("pinned", "n0")
	fleet.full.Store(true)
	c.await("PodAddressPressure=True; ipam-full a evicted=true", c.firstNode)
	awaitPolls(3)

	// The leader sleeps through the return of room, and wakes up beside its successor.
	must(t, leader.Process.Signal(syscall.SIGSTOP))
	fleet.full.Store(false)
	c.addStuckPod("b", "")
	c.await(healthy+" a evicted", c.firstNode)
	version = c.firstNodesVersion()
	must(t, leader.Process.Signal(syscall.SIGCONT))
	if _ = leader.Wait(); leader.ProcessState.ExitCode() != 1 {
		t.Fatal("the old leader must exit with 1: ", leader.ProcessState)
	}
	awaitPolls(1)
	expectUntouched("after the leader woke", version, healthy+" a evicted=true b evicted=false pinned evicted=false")
}
