// Package fleet runs ipam-gc on many nodes, through the agents' pods, and joins their answers.
package fleet

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/scheme"
	typedv1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/streaming/pkg/httpstream"

	"github.com/ipamlocal/ipam-local/controller/internal/ipamnode"
)

// Fleet is the nodes of a cluster that a command is for.
type Fleet struct {
	Config *rest.Config
	// Namespace is the agents'.
	Namespace string
	// Nodes and Selector narrow the fleet. Without them it is every Linux node.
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
	core, err := typedv1.NewForConfig(f.Config)
	if err != nil {
		return nil, err
	}
	answers, err := f.findAgents(ctx, core)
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
				f.askOne(ctx, core, a, args)
			}
			f.Progress(int(done.Add(1)), len(answers))
			return nil
		})
	}
	return answers, calls.Wait()
}

// findAgents returns an answer for each node, in order, with its agent's pod or an error.
func (f Fleet) findAgents(ctx context.Context, core *typedv1.CoreV1Client) ([]Answer, error) {
	names, err := f.nodeNames(ctx)
	if err != nil {
		return nil, err
	}
	pods, err := core.Pods(f.Namespace).List(ctx, metav1.ListOptions{LabelSelector: ipamnode.AgentLabel})
	if err != nil {
		return nil, fmt.Errorf("list the agents' pods: %w", err)
	}
	agents := map[string]*corev1.Pod{}
	for i, pod := range pods.Items {
		// During an upgrade a node can have two.
		if old := agents[pod.Spec.NodeName]; old == nil || old.Status.Phase != corev1.PodRunning ||
			old.DeletionTimestamp != nil {
			agents[pod.Spec.NodeName] = &pods.Items[i]
		}
	}
	wanted := names
	if len(f.Nodes) > 0 {
		wanted = slices.Compact(slices.Sorted(slices.Values(f.Nodes)))
	} else if len(names) == 0 {
		return nil, errors.New("no node matches")
	}
	answers := make([]Answer, len(wanted))
	for i, name := range wanted {
		a, pod := Answer{Node: name, Errors: []string{}}, agents[name]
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

// nodeNames asks for metadata alone, since a whole Node lists all its images.
func (f Fleet) nodeNames(ctx context.Context) ([]string, error) {
	client, err := metadata.NewForConfig(f.Config)
	if err != nil {
		return nil, err
	}
	selector := strings.TrimPrefix(f.Selector+",kubernetes.io/os!=windows", ",")
	nodes, err := client.Resource(corev1.SchemeGroupVersion.WithResource("nodes")).
		List(ctx, metav1.ListOptions{LabelSelector: selector})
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

func (f Fleet) askOne(ctx context.Context, core *typedv1.CoreV1Client, a *Answer, args []string) {
	ctx, cancel := context.WithTimeout(ctx, f.Timeout)
	defer cancel()
	type output struct {
		stdout, stderr bytes.Buffer
		err            error
	}
	// The executor does not always return when its context ends.
	finished := make(chan *output, 1)
	go func() {
		out := new(output)
		out.err = f.exec(ctx, core, a.pod, append([]string{"ipam-gc", "--output=json"}, args...),
			remotecommand.StreamOptions{Stdout: &out.stdout, Stderr: &out.stderr})
		finished <- out
	}()
	var out *output
	select {
	case out = <-finished:
	case <-ctx.Done():
	}
	if ctx.Err() != nil { // the executor may still be writing to out
		a.Errors = append(a.Errors, fmt.Sprintf("no answer within --timeout %s", f.Timeout))
		return
	}
	// A command that fails on the node exits with 1, and still prints what it could find.
	var result struct{ Errors []string }
	if json.Unmarshal(out.stdout.Bytes(), &result) == nil {
		a.Result, a.Errors = out.stdout.Bytes(), append(a.Errors, result.Errors...)
		return
	}
	complaint, _, _ := strings.Cut(strings.TrimPrefix(out.stderr.String(), "ipam-gc: "), "\n")
	a.Errors = append(a.Errors,
		cmp.Or(complaint, "it cannot be reached: "+fmt.Sprint(cmp.Or(out.err, errors.New("its answer is not JSON")))))
}

// exec uses WebSockets, and SPDY with an API server or a proxy that lacks them, as kubectl does.
func (f Fleet) exec(
	ctx context.Context, core *typedv1.CoreV1Client, pod string, command []string, streams remotecommand.StreamOptions,
) error {
	url := core.RESTClient().Post().Namespace(f.Namespace).Resource("pods").Name(pod).SubResource("exec").
		VersionedParams(&corev1.PodExecOptions{
			Container: ipamnode.AgentContainer, Command: command, Stdout: true, Stderr: true,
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
