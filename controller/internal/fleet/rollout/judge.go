package rollout

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/installed"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
	"github.com/ipamlocal/ipam-local/internal/output"
)

// This file decides how far one node has come.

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
	isAgent := func(c corev1.Container) bool { return c.Name == installed.AgentContainer }
	return spec.Containers[max(slices.IndexFunc(spec.Containers, isAgent), 0)]
}

// isCurrent lets a webhook have moved the image to a mirror, or pinned it by digest.
func isCurrent(pod *corev1.Pod, set *appsv1.DaemonSet) bool {
	has := AgentIn(pod.Spec)
	wanted := AgentIn(set.Spec.Template.Spec)
	lacks := func(v corev1.EnvVar) bool {
		return !slices.ContainsFunc(has.Env,
			func(other corev1.EnvVar) bool { return equality.Semantic.DeepEqual(v, other) })
	}
	image, _, _ := strings.Cut(has.Image, "@")
	return metav1.IsControlledBy(pod, set) && pod.DeletionTimestamp == nil && slices.Equal(has.Args, wanted.Args) &&
		(path.Base(has.Image) == path.Base(wanted.Image) || path.Base(image) == path.Base(wanted.Image)) &&
		!slices.ContainsFunc(wanted.Env, lacks)
}

// reports is what the agents have told the monitor. byNode is nil if that cannot be known.
type reports struct {
	byNode  map[string]v1alpha1.NodeStatus
	monitor installed.Pulse
}

// ModeFlag gives an agent its mode. An uninstall adds a second one, with [nodestate.Leave].
const ModeFlag = "--mode="

func modesOf(set *appsv1.DaemonSet) (asked, running nodestate.Mode) {
	for _, arg := range AgentIn(set.Spec.Template.Spec).Args {
		if mode, isMode := strings.CutPrefix(arg, ModeFlag); isMode {
			asked = cmp.Or(asked, nodestate.Mode(mode))
			running = nodestate.Mode(mode)
		}
	}
	return asked, running
}

func judge(n *corev1.Node, set *appsv1.DaemonSet, pods []*corev1.Pod, heard reports) Node {
	asked, running := modesOf(set)
	node := Node{Name: n.Name, Mode: running, UID: n.UID, Reported: heard.byNode != nil}
	if at := slices.IndexFunc(pods, func(pod *corev1.Pod) bool { return isCurrent(pod, set) }); at >= 0 {
		node.Pod = pods[at]
	}
	ready := installed.ConditionOf(n, corev1.NodeReady)
	switch {
	case ready.Status == corev1.ConditionUnknown:
		node.Stage, node.Why = Dead, "its kubelet has stopped reporting"
	case node.Pod == nil && len(pods) > 0:
		node.Stage, node.Why = Pending, "it still has the earlier agent"
	case node.Pod == nil:
		node.Stage, node.Why = Pending, "it has no agent yet"
	default:
		node.Stage, node.Why = judgeAgent(n, node.Pod, running, heard)
	}
	if node.Stage == Done && running == nodestate.Leave && asked != running {
		node.Stage = Left
		node.Why = "an uninstall has told its agent to leave; finish that, or install the chart again"
	}
	if ready.Status == corev1.ConditionFalse {
		node.Why = strings.TrimPrefix(node.Why+"; it is NotReady: "+ready.Message, "; ")
	}
	return node
}

// judgeAgent is for a live node that has the agent that was asked for.
func judgeAgent(n *corev1.Node, pod *corev1.Pod, mode nodestate.Mode, heard reports) (Stage, string) {
	isReady := slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
	report := heard.byNode[n.Name]
	hasReported := report.Pod == pod.Name && report.State != nil
	switch {
	case hasReported && report.Plugin.Failure != "" && !isReady:
		return Failed, "it keeps " + report.Plugin.Name + " " + report.Plugin.Version + ": " + report.Plugin.Failure
	case !isReady:
		return Pending, fmt.Sprintf("its agent is not ready%s; run: kubectl -n %s logs %s", waitingFor(pod), pod.Namespace, pod.Name)
	case heard.byNode == nil: // an agent is ready once the plugin is as its mode asks
		return Done, ""
	case !heard.monitor.IsRunning:
		return Pending, heard.monitor.Text + ", so what the node has is unknown"
	case !hasReported && report.Pod == pod.Name:
		return Pending, report.Message
	case !hasReported:
		return Pending, "the monitor has yet to hear from its agent"
	case report.Mode != mode, mode == nodestate.Replace && report.Plugin.Name != string(output.IPAMLocal):
		return Pending, fmt.Sprintf("it reports the mode %s and the plugin %s", report.Mode, report.Plugin.Name)
	}
	if command := installed.StaleTaint(n, heard.monitor); command != "" {
		return Pending, "it has the monitor's taint, and is not full; run: " + command
	}
	if mode == nodestate.Leave && installed.ConditionOf(n, installed.Condition).Status != "" {
		return Pending, "the monitor has yet to take its marks off the Node"
	}
	if report.Plugin.Kept != "" {
		return Done, "it keeps ipam-local: " + report.Plugin.Kept
	}
	return Done, ""
}

func waitingFor(pod *corev1.Pod) string {
	for _, s := range pod.Status.ContainerStatuses {
		if s.State.Waiting != nil {
			return " (" + s.State.Waiting.Reason + ")"
		}
	}
	return ""
}
