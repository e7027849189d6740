// Package rollout waits until every live node has the agent that the chart asks for.
package rollout

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/installed"
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/ipamnode"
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
	// Left is a node whose agent has done as an uninstall told it.
	Left Stage = "left"
	// Dead is a node whose kubelet has stopped reporting.
	Dead Stage = "dead"
)

// Node is one that should have an agent. The fields are documented output.
type Node struct {
	Name  string         `json:"node"`
	Stage Stage          `json:"stage"`
	Mode  nodestate.Mode `json:"mode"`
	Why   string         `json:"why"`
	// Reported is whether the stage rests on what the agent has told the monitor, and not only on its readiness.
	Reported bool `json:"reported"`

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
	// IgnoreMonitor is for an uninstall, which asks the agents by itself and must not wait for a monitor.
	IgnoreMonitor bool
}

// ErrNoNodes means that there is nothing to wait for, as when the agents' nodeSelector is misspelt.
var ErrNoNodes = errors.New("no node that is meant to have an agent matches")

// Look returns the nodes in order.
func (f Fleet) Look(ctx context.Context) (all []Node, _ error) {
	sets, err := f.API.AppsV1().DaemonSets(f.Namespace).List(ctx, metav1.ListOptions{LabelSelector: installed.AgentLabel})
	if err != nil {
		return nil, fmt.Errorf("list the agents' DaemonSets: %w", err)
	}
	if len(sets.Items) == 0 {
		return nil, fmt.Errorf("namespace %s has no ipam-agent; install the chart, or name its namespace", f.Namespace)
	}
	nodes, nodesErr := installed.Nodes(ctx, f.API, installed.Narrowed(f.Selector))
	agents, agentsErr := installed.Agents(ctx, f.API, f.Namespace)
	heard, reportsErr := f.readReports(ctx)
	if err := errors.Join(nodesErr, agentsErr, reportsErr); err != nil {
		return nil, err
	}
	for _, n := range nodes {
		at := slices.IndexFunc(sets.Items, func(set appsv1.DaemonSet) bool { return isFor(&set, n) })
		if at >= 0 && (len(f.Nodes) == 0 || slices.Contains(f.Nodes, n.Name)) {
			all = append(all, judge(n, &sets.Items[at], agents[n.Name], heard))
		}
	}
	if len(all) == 0 {
		return nil, ErrNoNodes
	}
	return all, nil
}

// readReports returns none where there is no monitor, or no right to read what it has heard.
func (f Fleet) readReports(ctx context.Context) (reports, error) {
	if f.IgnoreMonitor {
		return reports{}, nil
	}
	byNode, err := ipamnode.List(ctx, f.API.CoreV1().RESTClient())
	if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) {
		return reports{}, nil
	}
	return reports{byNode, installed.PulseOf(ctx, f.API, f.Namespace)}, err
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
		progress(len(nodes)-pending, len(nodes))
		if pending == 0 || (Count(nodes, Failed) > 0 && time.Since(moved) > stalled) {
			return nodes, nil
		}
		select {
		case <-ctx.Done():
			return nodes, nil
		case <-time.After(time.Second + 4*time.Since(start)): // a large cluster is listed less often
		}
	}
}

// Report names each node of which there is something to say, and reports whether there are live ones and all are done.
func Report(nodes []Node) (text string, ok bool) {
	const mostPending = 20
	var out strings.Builder
	pending, modes := 0, map[nodestate.Mode]int{}
	for _, n := range nodes {
		if n.Stage == Pending {
			pending++
		}
		if n.Stage == Done {
			modes[n.Mode]++
		}
		if n.Why != "" && (n.Stage != Pending || pending <= mostPending) {
			fmt.Fprintf(&out, "%s: node %s: %s\n", n.Stage, n.Name, nodestate.Clip(n.Why))
		}
	}
	if pending > mostPending {
		fmt.Fprintf(&out, "pending: %d more nodes\n", pending-mostPending)
	}
	if !slices.ContainsFunc(nodes, func(n Node) bool { return n.Reported }) {
		out.WriteString("there are no IPAMNodes that you may read, so this goes by the agents' readiness alone\n")
	}
	done := Count(nodes, Done)
	live := len(nodes) - Count(nodes, Dead)
	fmt.Fprintf(&out, "%d of %d live nodes have the mode and plugin asked for", done, live)
	for _, mode := range slices.Sorted(maps.Keys(modes)) {
		fmt.Fprintf(&out, "; %d in %s", modes[mode], nodestate.Clip(string(mode)))
	}
	return out.String() + "\n", live > 0 && done == live
}
