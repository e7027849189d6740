package remote

import (
	"context"
	"fmt"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/installed"
	"github.com/ipamlocal/ipam-local/internal/output"
)

// This file checks what no node can see by itself.

// The codes of those problems.
const (
	NodeNotReady    output.Code = "node-not-ready"
	StaleTaint      output.Code = "stale-taint"
	NoMonitor       output.Code = "no-monitor"
	NeedsToleration output.Code = "needs-toleration"
)

// Cluster is the outcome. The fields are documented output.
type Cluster struct {
	Problems []Problem `json:"problems"`
	Warnings []Problem `json:"warnings"`
	Skipped  []string  `json:"skipped"`
}

// Problem has no Node if it is of the whole cluster.
type Problem struct {
	Node string `json:"node,omitempty"`
	output.Problem
}

func problem(node string, code output.Code, message, remedy string) Problem {
	return Problem{node, output.Problem{Code: code, Message: message, Remedy: remedy}}
}

func (c *Cluster) faults(node string) bool {
	return slices.ContainsFunc(c.Problems, func(p Problem) bool { return p.Node == node })
}

// Fail adds a problem of the whole cluster.
func (c *Cluster) Fail(code output.Code, message, remedy string) {
	c.Problems = append(c.Problems, problem("", code, message, remedy))
}

// Warn adds a warning of the whole cluster.
func (c *Cluster) Warn(code output.Code, message, remedy string) {
	c.Warnings = append(c.Warnings, problem("", code, message, remedy))
}

// Skip says what could not be checked.
func (c *Cluster) Skip(what string, err error) { c.Skipped = append(c.Skipped, what+": "+err.Error()) }

// Ignore drops the problems and warnings that have one of the codes.
func (c *Cluster) Ignore(codes []string) {
	isIgnored := func(p Problem) bool { return slices.Contains(codes, string(p.Code)) }
	c.Problems, c.Warnings = slices.DeleteFunc(c.Problems, isIgnored), slices.DeleteFunc(c.Warnings, isIgnored)
}

// CheckCluster looks at the Nodes, the monitor and the DaemonSets.
func (f Fleet) CheckCluster(ctx context.Context) Cluster {
	c := Cluster{Problems: []Problem{}, Warnings: []Problem{}, Skipped: []string{}}
	pulse := installed.PulseOf(ctx, f.API, f.Namespace)
	f.checkNodes(ctx, &c, pulse)
	f.checkMonitor(ctx, &c, pulse)
	return c
}

func (f Fleet) checkNodes(ctx context.Context, c *Cluster, pulse installed.Pulse) {
	nodes, err := installed.Nodes(ctx, f.API, installed.Narrowed(f.Selector))
	if err != nil {
		c.Skip("whether the Nodes are Ready, and their taints", err)
	}
	for _, n := range nodes {
		if len(f.Nodes) > 0 && !slices.Contains(f.Nodes, n.Name) {
			continue
		}
		if ready := installed.ConditionOf(n, corev1.NodeReady); ready.Status != corev1.ConditionTrue && ready.Status != "" {
			c.Problems = append(c.Problems, problem(n.Name, NodeNotReady, "it is NotReady, so it gets no pod: "+ready.Message,
				"run: kubectl describe node "+n.Name))
		}
		if command := installed.StaleTaint(n, pulse); command != "" {
			c.Problems = append(c.Problems, problem(n.Name, StaleTaint, "it has the monitor's taint, and no monitor will take that off",
				"run: "+command))
		}
	}
}

func (f Fleet) checkMonitor(ctx context.Context, c *Cluster, pulse installed.Pulse) {
	monitor, err := f.API.AppsV1().Deployments(f.Namespace).Get(ctx, installed.Monitor, metav1.GetOptions{})
	if apierrors.IsNotFound(err) { // the chart has it turned off
		return
	}
	if err != nil {
		c.Skip("whether the monitor runs, and what its taint keeps off a node", err)
		return
	}
	if !pulse.IsRunning {
		c.Problems = append(c.Problems, problem("", NoMonitor, pulse.Text+", so the IPAMNodes, conditions and taints are stale",
			"run: kubectl -n "+f.Namespace+" describe pods -l app.kubernetes.io/name="+installed.Monitor))
	}
	if key, taints := taintKeyOf(monitor); taints {
		f.checkDaemonSets(ctx, c, key)
	}
}

func taintKeyOf(monitor *appsv1.Deployment) (key string, taints bool) {
	for _, container := range monitor.Spec.Template.Spec.Containers {
		for _, arg := range container.Args {
			if value, found := strings.CutPrefix(arg, "--taint-key="); found {
				key = value
			}
			if value, found := strings.CutPrefix(arg, "--on-full="); found {
				taints = value != "report"
			}
		}
	}
	return key, taints
}

// checkDaemonSets names those that need no address, and that the taint would keep off a full node all the same.
func (f Fleet) checkDaemonSets(ctx context.Context, c *Cluster, taintKey string) {
	sets, err := f.API.AppsV1().DaemonSets(metav1.NamespaceAll).List(ctx, metav1.ListOptions{})
	if err != nil {
		c.Skip("which DaemonSets the taint keeps off a full node", err)
		return
	}
	taint := &corev1.Taint{Key: taintKey, Effect: corev1.TaintEffectNoSchedule}
	tolerates := func(t corev1.Toleration) bool { return t.ToleratesTaint(klog.Background(), taint, true) }
	var names []string
	for _, set := range sets.Items {
		if spec := set.Spec.Template.Spec; spec.HostNetwork && !slices.ContainsFunc(spec.Tolerations, tolerates) {
			names = append(names, set.Namespace+"/"+set.Name)
		}
	}
	if len(names) > 0 {
		c.Warnings = append(c.Warnings, problem("", NeedsToleration,
			"a restart of these DaemonSets on the host network leaves a full node without their pod: "+strings.Join(names, ", "),
			fmt.Sprintf("add to the tolerations of each: {key: %s, operator: Exists}", taintKey)))
	}
}
