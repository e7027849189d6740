// Package rollout waits until every live node has the agent that the chart asks for.
package rollout

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"

	"github.com/ipamlocal/ipam-local/controller/internal/ipamnode"
	"github.com/ipamlocal/ipam-local/controller/internal/paged"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
)

// Stage is how far a node has come.
type Stage string

// The stages.
const (
	Done    Stage = "done"
	Pending Stage = "pending"
	// Failed is a node whose agent is the one asked for, and says that it cannot do as it was asked.
	Failed Stage = "failed"
	// Dead is a node whose kubelet has stopped reporting.
	Dead Stage = "dead"
)

// Node is one that should have an agent. The fields are documented output.
type Node struct {
	Name  string `json:"node"`
	Stage Stage  `json:"stage"`
	Mode  string `json:"mode"`
	Why   string `json:"why"`

	UID types.UID `json:"-"`
	// Pod is the agent that was asked for, or nil.
	Pod *corev1.Pod `json:"-"`
}

// Fleet is the agents of one namespace.
type Fleet struct {
	API       kubernetes.Interface
	Namespace string
	// Nodes and Selector narrow the fleet, if they are set.
	Nodes    []string
	Selector string
}

// ErrNoNodes means that there is nothing to wait for, as when the agents' nodeSelector is misspelt.
var ErrNoNodes = errors.New("no node that is meant to have an agent matches")

var onlyAgents = metav1.ListOptions{LabelSelector: ipamnode.AgentLabel}

func slim(object runtime.Object) {
	switch o := object.(type) {
	case *corev1.Node:
		o.ManagedFields, o.Annotations, o.Status = nil, nil, corev1.NodeStatus{Conditions: o.Status.Conditions}
	case *corev1.Pod:
		o.ManagedFields = nil
	}
}

// Look returns the nodes in order.
func (f Fleet) Look(ctx context.Context) (all []Node, _ error) {
	sets, err := f.API.AppsV1().DaemonSets(f.Namespace).List(ctx, onlyAgents)
	if err != nil {
		return nil, fmt.Errorf("list the agents' DaemonSets: %w", err)
	} else if len(sets.Items) == 0 {
		return nil, fmt.Errorf("namespace %s has no ipam-agent; install the chart, or name its namespace", f.Namespace)
	}
	nodes, nodesErr := paged.List(ctx, func(ctx context.Context, o metav1.ListOptions) (*corev1.NodeList, error) {
		o.LabelSelector = f.Selector
		return f.API.CoreV1().Nodes().List(ctx, o)
	}, slim)
	pods, podsErr := paged.List(ctx, func(ctx context.Context, o metav1.ListOptions) (*corev1.PodList, error) {
		o.LabelSelector = ipamnode.AgentLabel
		return f.API.CoreV1().Pods(f.Namespace).List(ctx, o)
	}, slim)
	if err := errors.Join(nodesErr, podsErr); err != nil {
		return nil, fmt.Errorf("list the nodes and their agents: %w", err)
	}
	agents := map[string][]*corev1.Pod{}
	for i, pod := range pods.Items {
		agents[pod.Spec.NodeName] = append(agents[pod.Spec.NodeName], &pods.Items[i])
	}
	// Without a monitor, a failure shows only in the agent's log.
	records, _ := ipamnode.List(ctx, f.API.CoreV1().RESTClient())
	for i := range nodes.Items {
		n := &nodes.Items[i]
		if len(f.Nodes) > 0 && !slices.Contains(f.Nodes, n.Name) {
			continue
		} else if at := slices.IndexFunc(sets.Items, func(set appsv1.DaemonSet) bool {
			return isFor(&set, n)
		}); at >= 0 {
			all = append(all, judge(n, &sets.Items[at], agents[n.Name], records[n.Name]))
		}
	}
	if len(all) == 0 {
		return nil, ErrNoNodes
	}
	return all, nil
}

// isFor leaves out the taints that Kubernetes itself sets, which a DaemonSet tolerates or which pass.
func isFor(set *appsv1.DaemonSet, n *corev1.Node) bool {
	spec := set.Spec.Template.Spec
	selected, _ := nodeaffinity.NewRequiredNodeAffinity(spec.NodeSelector, spec.Affinity).Match(n)
	return selected && !slices.ContainsFunc(n.Spec.Taints, func(taint corev1.Taint) bool {
		tolerates := func(t corev1.Toleration) bool { return t.ToleratesTaint(klog.Background(), &taint, true) }
		return taint.Effect != corev1.TaintEffectPreferNoSchedule &&
			!strings.HasPrefix(taint.Key, "node.kubernetes.io/") &&
			!slices.ContainsFunc(spec.Tolerations, tolerates)
	})
}

// AgentIn returns the agent's container.
func AgentIn(spec corev1.PodSpec) corev1.Container {
	isAgent := func(c corev1.Container) bool { return c.Name == ipamnode.AgentContainer }
	return spec.Containers[max(slices.IndexFunc(spec.Containers, isAgent), 0)]
}

// isCurrent lets a webhook have moved the image to a mirror, or pinned it by digest.
func isCurrent(pod *corev1.Pod, set *appsv1.DaemonSet) bool {
	has, wanted := AgentIn(pod.Spec), AgentIn(set.Spec.Template.Spec)
	lacks := func(v corev1.EnvVar) bool {
		return !slices.ContainsFunc(has.Env,
			func(other corev1.EnvVar) bool { return equality.Semantic.DeepEqual(v, other) })
	}
	image, _, _ := strings.Cut(has.Image, "@")
	return metav1.IsControlledBy(pod, set) && pod.DeletionTimestamp == nil && slices.Equal(has.Args, wanted.Args) &&
		(path.Base(has.Image) == path.Base(wanted.Image) || path.Base(image) == path.Base(wanted.Image)) &&
		!slices.ContainsFunc(wanted.Env, lacks)
}

func judge(n *corev1.Node, set *appsv1.DaemonSet, pods []*corev1.Pod, record ipamnode.Status) Node {
	node := Node{Name: n.Name, Stage: Pending, UID: n.UID}
	for _, arg := range AgentIn(set.Spec.Template.Spec).Args {
		if mode, isMode := strings.CutPrefix(arg, "--mode="); isMode {
			node.Mode = mode
		}
	}
	if at := slices.IndexFunc(pods, func(pod *corev1.Pod) bool { return isCurrent(pod, set) }); at >= 0 {
		node.Pod = pods[at]
	}
	isSilent := func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionUnknown
	}
	isReady := func(c corev1.PodCondition) bool { return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue }
	switch pod := node.Pod; {
	case slices.ContainsFunc(n.Status.Conditions, isSilent):
		node.Stage, node.Why = Dead, "its kubelet has stopped reporting"
	case pod == nil && len(pods) > 0:
		node.Why = "it still has the earlier agent"
	case pod == nil:
		node.Why = "it has no agent yet"
	case record.Pod == pod.Name && record.State != nil && record.Plugin.Failure != "" &&
		!slices.ContainsFunc(pod.Status.Conditions, isReady):
		node.Stage = Failed
		node.Why = "it keeps " + record.Plugin.Name + " " + record.Plugin.Version + ": " + record.Plugin.Failure
	case slices.ContainsFunc(pod.Status.Conditions, isReady): // an agent is ready once the plugin is as its mode asks
		node.Stage = Done
	default:
		node.Why = fmt.Sprintf("its agent is not ready%s; run: kubectl -n %s logs %s", waitingFor(pod),
			pod.Namespace, pod.Name)
	}
	return node
}

func waitingFor(pod *corev1.Pod) string {
	for _, s := range pod.Status.ContainerStatuses {
		if s.State.Waiting != nil {
			return " (" + s.State.Waiting.Reason + ")"
		}
	}
	return ""
}

// Count returns how many nodes are at a stage.
func Count(nodes []Node, stage Stage) (n int) {
	for _, node := range nodes {
		if node.Stage == stage {
			n++
		}
	}
	return n
}

// Wait returns once no node is pending, or one has failed and the others have stopped moving, or ctx has ended.
func (f Fleet) Wait(ctx context.Context, progress func(done, total int)) (nodes []Node, err error) {
	const stalled = 15 * time.Second
	for pending, moved := -1, time.Now(); ; {
		start := time.Now()
		now, lookErr := f.Look(ctx)
		if lookErr == nil {
			nodes = now
		} else if nodes == nil {
			return nil, lookErr
		}
		if left := Count(nodes, Pending); left != pending {
			pending, moved = left, time.Now()
		}
		if progress(len(nodes)-pending, len(nodes)); pending == 0 ||
			(Count(nodes, Failed) > 0 && time.Since(moved) > stalled) {
			return nodes, nil
		}
		select {
		case <-ctx.Done():
			return nodes, nil
		case <-time.After(time.Second + 4*time.Since(start)): // a large cluster is listed less often
		}
	}
}

// Report names each node that is not done, and reports whether every live one is.
func Report(nodes []Node) (text string, ok bool) {
	const mostPending = 20
	var out strings.Builder
	pending, modes := 0, map[string]int{}
	for _, n := range nodes {
		if n.Stage == Pending {
			pending++
		}
		if n.Stage == Done {
			modes[n.Mode]++
		} else if n.Stage != Pending || pending <= mostPending {
			fmt.Fprintf(&out, "%s: node %s: %s\n", n.Stage, n.Name, nodestate.Clip(n.Why))
		}
	}
	if pending > mostPending {
		fmt.Fprintf(&out, "pending: %d more nodes\n", pending-mostPending)
	}
	done, live := Count(nodes, Done), len(nodes)-Count(nodes, Dead)
	fmt.Fprintf(&out, "%d of %d live nodes have the mode and plugin asked for", done, live)
	for _, mode := range slices.Sorted(maps.Keys(modes)) {
		fmt.Fprintf(&out, "; %d in %s", modes[mode], nodestate.Clip(mode))
	}
	return out.String() + "\n", done == live
}
