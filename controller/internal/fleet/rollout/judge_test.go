package rollout

import (
	"strings"
	"testing"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/installed"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
)

// scene starts as a node in replace with which all is well.
type scene struct {
	node    corev1.Node
	args    []string
	state   nodestate.State
	status  v1alpha1.NodeStatus
	monitor installed.Pulse
}

func (s *scene) report() string {
	set := &appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{UID: "set"}}
	set.Spec.Template.Spec.Containers = []corev1.Container{{Args: s.args}}
	pod := &corev1.Pod{Spec: set.Spec.Template.Spec}
	pod.Name, pod.OwnerReferences = "agent", []metav1.OwnerReference{{UID: "set", Controller: new(true)}}
	pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
	text, ok := Report([]Node{judge(&s.node, set, []*corev1.Pod{pod}, reports{map[string]v1alpha1.NodeStatus{"n1": s.status}, s.monitor})})
	if ok {
		return "passes: " + text
	}
	return "fails: " + text
}

func TestWaitGoesByWhatTheNodeReports(t *testing.T) {
	leave := func(s *scene) { s.state.Mode, s.state.Plugin.Name = nodestate.Leave, "host-local" }
	for want, change := range map[string]func(*scene){
		"passes: 1 of 1 live nodes have the mode and plugin asked for; 1 in replace":     func(*scene) {},
		"fails: pending: node n1: it reports the mode replace and the plugin host-local": func(s *scene) { s.state.Plugin.Name = "host-local" },
		"fails: left: node n1: an uninstall":                                             func(s *scene) { leave(s); s.args = append(s.args, "--mode=leave") },
		"passes: 1 of 1 live nodes have the mode and plugin asked for; 1 in leave":       func(s *scene) { leave(s); s.args = []string{"--mode=leave"} },
		"fails: pending: node n1: the monitor stopped":                                   func(s *scene) { s.monitor = installed.Pulse{Text: "the monitor stopped"} },
		"fails: pending: node n1: the monitor has yet":                                   func(s *scene) { s.status.Pod = "an earlier agent" },
		"fails: pending: node n1: its agent is silent":                                   func(s *scene) { s.status.State, s.status.Message = nil, "its agent is silent" },
		"passes: done: node n1: it is NotReady: no disk": func(s *scene) {
			s.node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionFalse, Message: "no disk"}}
		},
		"fails: pending: node n1: it has the monitor's taint, and is not full; run: kubectl taint node n1 full-": func(s *scene) {
			s.node.Annotations, s.node.Spec.Taints = map[string]string{installed.TaintAnnotation: "full"}, []corev1.Taint{{Key: "full"}}
		},
	} {
		s := &scene{args: []string{"--mode=replace"}, monitor: installed.Pulse{IsRunning: true}}
		s.node.Name, s.state.Mode, s.state.Plugin.Name = "n1", nodestate.Replace, "ipam-local"
		s.status = v1alpha1.NodeStatus{Pod: "agent", State: &s.state}
		change(s)
		if got := s.report(); !strings.HasPrefix(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
