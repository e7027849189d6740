// Package installed reads what the chart has put in a cluster, and what the monitor has marked on its Nodes.
package installed

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/pager"

	"github.com/ipamlocal/ipam-local/internal/ident"
)

// What the chart gives the agents' pods, and the name of the monitor's Deployment and Lease.
const (
	AgentLabel     = "app.kubernetes.io/name=ipam-agent"
	AgentContainer = "agent"
	AgentPort      = "metrics"
	Monitor        = "ipam-monitor"
	// Leaser is the service account of the agents' pods while they have a LeaserContainer.
	Leaser          = "ipam-leaser"
	LeaserContainer = "leaser"
)

const (
	// Condition is True while the runtime's pod network can give no address.
	Condition corev1.NodeConditionType = "PodAddressPressure"
	// TaintAnnotation has the key of the monitor's taint, so that it is found after --taint-key has changed.
	TaintAnnotation = "ipam-local.dev/taint"
)

// RealNodes selects the Nodes that can run an agent, as the chart's affinity does.
const RealNodes = "kubernetes.io/os!=windows,eks.amazonaws.com/compute-type!=fargate,type!=virtual-kubelet"

// Narrowed adds a user's selector, which may be empty, to [RealNodes].
func Narrowed(selector string) string { return strings.TrimPrefix(selector+","+RealNodes, ",") }

// Nodes returns those that match the selector, in the order of their names, and without their images.
func Nodes(ctx context.Context, api kubernetes.Interface, selector string) (all []*corev1.Node, _ error) {
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return api.CoreV1().Nodes().List(ctx, options)
	})
	pages.PageBufferSize = 0
	err := pages.EachListItemWithAlloc(ctx, metav1.ListOptions{LabelSelector: selector}, func(object runtime.Object) error {
		n := object.(*corev1.Node)
		n.ManagedFields, n.Status = nil, corev1.NodeStatus{Conditions: n.Status.Conditions}
		all = append(all, n)
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("list the nodes: %w", err)
	}
	slices.SortFunc(all, func(a, b *corev1.Node) int { return strings.Compare(a.Name, b.Name) })
	return all, nil
}

// Agents returns their pods by the name of their node. During an upgrade a node can have two.
func Agents(ctx context.Context, api kubernetes.Interface, namespace string) (map[string][]*corev1.Pod, error) {
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return api.CoreV1().Pods(namespace).List(ctx, options)
	})
	byNode := map[string][]*corev1.Pod{}
	err := pages.EachListItemWithAlloc(ctx, metav1.ListOptions{LabelSelector: AgentLabel}, func(object runtime.Object) error {
		pod := object.(*corev1.Pod)
		pod.ManagedFields = nil
		byNode[pod.Spec.NodeName] = append(byNode[pod.Spec.NodeName], pod)
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("list the agents' pods: %w", err)
	}
	return byNode, nil
}

// ConditionOf returns one with an empty status if the Node has none of that kind.
func ConditionOf(n *corev1.Node, kind corev1.NodeConditionType) corev1.NodeCondition {
	for _, c := range n.Status.Conditions {
		if c.Type == kind {
			return c
		}
	}
	return corev1.NodeCondition{}
}

// TaintOf returns the key of the monitor's taint, if the Node has that.
func TaintOf(n *corev1.Node) (key string, isTainted bool) {
	key = n.Annotations[TaintAnnotation]
	return key, slices.ContainsFunc(n.Spec.Taints, func(t corev1.Taint) bool { return t.Key == key })
}

// StaleTaint returns the command that removes a taint which no monitor will remove, or "" if the Node has none.
// A monitor in report has no right to, and still sets the condition.
func StaleTaint(n *corev1.Node, monitor Pulse) string {
	key, isTainted := TaintOf(n)
	if !isTainted || (monitor.IsRunning && ConditionOf(n, Condition).Status == corev1.ConditionTrue) {
		return ""
	}
	return "kubectl taint node " + ident.ShellWord(n.Name) + " " + ident.ShellWord(key+"-")
}

// Pulse is what the monitor's Lease shows. An IPAMNode cannot show it, since it is written only when something changes.
type Pulse struct {
	IsRunning bool
	// Text says when the monitor last ran, or why that is unknown.
	Text string
}

// PulseOf never fails: a monitor that cannot be seen to run does not count as running.
func PulseOf(ctx context.Context, api kubernetes.Interface, namespace string) Pulse {
	const longestSilence = time.Minute // that allows for a new leader, and for clocks that differ
	lease, err := api.CoordinationV1().Leases(namespace).Get(ctx, Monitor, metav1.GetOptions{})
	switch {
	case err != nil:
		return Pulse{Text: "nothing shows that the monitor is running: " + err.Error()}
	case lease.Spec.RenewTime == nil:
		return Pulse{Text: "the monitor has not begun"}
	}
	silence := max(time.Since(lease.Spec.RenewTime.Time), 0)
	ago := duration.HumanDuration(silence) + " ago"
	if holder := lease.Spec.HolderIdentity; holder == nil || *holder == "" || silence > longestSilence {
		return Pulse{Text: "the monitor stopped " + ago}
	}
	return Pulse{true, "the monitor ran " + ago}
}
