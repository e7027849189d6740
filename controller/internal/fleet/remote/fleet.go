// Package remote runs ipam-gc on many nodes, through the agents' pods, and joins their answers.
package remote

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/streaming/pkg/httpstream"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/installed"
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/overlap"
	"github.com/ipamlocal/ipam-local/internal/output"
)

// Fleet is the nodes of a cluster that a command is for.
type Fleet struct {
	Config *rest.Config
	API    kubernetes.Interface
	// Namespace is the agents'.
	Namespace string
	// Nodes and Selector narrow the fleet. Without them it is every node that can run an agent.
	Nodes    []string
	Selector string
	// Parallel is how many nodes are asked at a time, and Timeout how long each may take.
	Parallel int
	Timeout  time.Duration
	// Progress is told how many nodes have answered or failed.
	Progress func(done, total int)
}

// Answer is one node's. The fields are documented output.
type Answer struct {
	Node string `json:"node"`
	// Errors are the node's own, or say why it could not be asked.
	Errors []string `json:"errors"`
	// Result is what ipam-gc printed with -o json, or null.
	Result json.RawMessage `json:"result"`

	// AsOf is set for an answer from the node's IPAMNode, to when that last changed.
	AsOf time.Time `json:"asOf,omitzero"`

	pod string
}

// Ask runs an ipam-gc command on each node. It fails only if the nodes cannot be listed:
// a node that cannot be asked has an answer that says so.
func (f Fleet) Ask(ctx context.Context, args ...string) ([]Answer, error) {
	answers, err := f.findAgents(ctx)
	if err != nil {
		return nil, err
	}
	var (
		calls errgroup.Group
		done  atomic.Int64
	)
	calls.SetLimit(f.Parallel)
	for i := range answers {
		calls.Go(func() error {
			if a := &answers[i]; a.pod != "" {
				f.askOne(ctx, a, args)
			}
			f.Progress(int(done.Add(1)), len(answers))
			return nil
		})
	}
	return answers, calls.Wait()
}

// findAgents returns an answer for each node, in order, with its agent's pod or an error.
func (f Fleet) findAgents(ctx context.Context) ([]Answer, error) {
	names, err := f.nodeNames(ctx)
	if err != nil {
		return nil, err
	}
	agents, err := installed.Agents(ctx, f.API, f.Namespace)
	if err != nil {
		return nil, err
	}
	wanted := names
	if len(f.Nodes) > 0 {
		wanted = slices.Compact(slices.Sorted(slices.Values(f.Nodes)))
	} else if len(names) == 0 {
		return nil, errors.New("no node matches")
	}
	answers := make([]Answer, len(wanted))
	for i, name := range wanted {
		a := Answer{Node: name, Errors: []string{}}
		pod := bestOf(agents[name])
		switch _, exists := slices.BinarySearch(names, name); {
		case !exists:
			a.Errors = append(a.Errors, "there is no such node, or --selector leaves it out")
		case pod == nil:
			a.Errors = append(a.Errors,
				"it has no agent in namespace "+f.Namespace+"; install the chart, or name its namespace with -n")
		case pod.Status.Phase != corev1.PodRunning:
			a.Errors = append(a.Errors, fmt.Sprintf("its agent %s is %s", pod.Name, pod.Status.Phase))
		default:
			a.pod = pod.Name
		}
		answers[i] = a
	}
	return answers, nil
}

// bestOf prefers an agent that runs and is not about to end. It returns nil if there is none at all.
func bestOf(pods []*corev1.Pod) (best *corev1.Pod) {
	for _, pod := range pods {
		if best == nil || best.Status.Phase != corev1.PodRunning || best.DeletionTimestamp != nil {
			best = pod
		}
	}
	return best
}

// results yields each answer that has a result, with that result.
func results[D output.Document](answers []Answer) iter.Seq2[Answer, D] {
	return func(yield func(Answer, D) bool) {
		for _, a := range answers {
			var result D
			if json.Unmarshal(a.Result, &result) == nil && !yield(a, result) {
				return
			}
		}
	}
}

// Overlaps finds them in the answers to status.
func Overlaps(answers []Answer) []overlap.Overlap {
	var ranges overlap.Ranges
	for a, status := range results[output.Status](answers) {
		ranges.Add(a.Node, status)
	}
	return ranges.Find()
}

// Place is one address on one node.
type Place struct {
	Node string
	Addr netip.Addr
}

// Listed returns what the answers to list show.
func Listed(answers []Answer) map[Place]bool {
	shown := map[Place]bool{}
	for a, result := range results[output.Findings](answers) {
		for _, finding := range result.Findings {
			shown[Place{a.Node, finding.Address}] = true
		}
		for _, w := range result.Withheld {
			shown[Place{a.Node, w.Address}] = true
		}
	}
	return shown
}

// nodeNames asks for metadata alone, since a whole Node lists all its images.
func (f Fleet) nodeNames(ctx context.Context) ([]string, error) {
	client, err := metadata.NewForConfig(f.Config)
	if err != nil {
		return nil, err
	}
	nodes, err := client.Resource(corev1.SchemeGroupVersion.WithResource("nodes")).
		List(ctx, metav1.ListOptions{LabelSelector: installed.Narrowed(f.Selector)})
	if err != nil {
		return nil, fmt.Errorf("list the nodes: %w", err)
	}
	names := make([]string, len(nodes.Items))
	for i, node := range nodes.Items {
		names[i] = node.Name
	}
	slices.Sort(names)
	return names, nil
}

func (f Fleet) askOne(ctx context.Context, a *Answer, args []string) {
	deadline := time.Now().Add(f.Timeout)
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	type printed struct {
		stdout, stderr bytes.Buffer
		err            error
	}
	// The executor does not always return when its context ends.
	finished := make(chan *printed, 1)
	go func() {
		out := new(printed)
		out.err = f.exec(ctx, a.pod, append([]string{"ipam-gc", "--output=json"}, args...),
			remotecommand.StreamOptions{Stdout: &out.stdout, Stderr: &out.stderr})
		finished <- out
	}()
	var out *printed
	select {
	case out = <-finished:
	case <-ctx.Done():
	}
	// The executor's connection has the same deadline, and may fail on it before ctx has ended.
	if ctx.Err() != nil || !time.Now().Before(deadline) {
		a.Errors = append(a.Errors, fmt.Sprintf("no answer within --timeout %s", f.Timeout))
		return
	}
	// A command that fails on the node exits with 1, and still prints what it could find.
	var result output.Outcome
	if json.Unmarshal(out.stdout.Bytes(), &result) == nil {
		a.Result = out.stdout.Bytes()
		a.Errors = append(a.Errors, result.Errors...)
		return
	}
	complaint, _, _ := strings.Cut(strings.TrimPrefix(out.stderr.String(), "ipam-gc: "), "\n")
	a.Errors = append(a.Errors,
		cmp.Or(complaint, "it cannot be reached: "+fmt.Sprint(cmp.Or(out.err, errors.New("its answer is not JSON")))))
}

// exec uses WebSockets, and SPDY with an API server or a proxy that lacks them, as kubectl does.
func (f Fleet) exec(
	ctx context.Context, pod string, command []string, streams remotecommand.StreamOptions,
) error {
	url := f.API.CoreV1().RESTClient().Post().Namespace(f.Namespace).Resource("pods").Name(pod).SubResource("exec").
		VersionedParams(&corev1.PodExecOptions{
			Container: installed.AgentContainer, Command: command, Stdout: true, Stderr: true,
		}, scheme.ParameterCodec).URL()
	websocket, err := remotecommand.NewWebSocketExecutor(f.Config, "GET", url.String())
	spdy, spdyErr := remotecommand.NewSPDYExecutor(f.Config, "POST", url)
	if err := errors.Join(err, spdyErr); err != nil {
		return err
	}
	executor, err := remotecommand.NewFallbackExecutor(websocket, spdy, func(err error) bool {
		return httpstream.IsUpgradeFailure(err) || httpstream.IsHTTPSProxyError(err)
	})
	if err != nil {
		return err
	}
	return executor.StreamWithContext(ctx, streams)
}
