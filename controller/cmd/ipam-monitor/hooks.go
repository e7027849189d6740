package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"

	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	eventsv1 "k8s.io/api/events/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/installed"
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/monitor"
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/rollout"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
)

// hook is what the chart's hooks do to the agents.
type hook struct{ rollout.Fleet }

// leaveFlag overrules the agent's mode. The first stays among the arguments, to show what the chart asked for.
const leaveFlag = rollout.ModeFlag + string(nodestate.Leave)

// leave has every agent undo its work, and names the nodes on which ipam-local stays or may stay.
// It gives up on a node after patience, since one that is broken must not stop an uninstall.
func (f hook) leave(ctx context.Context, patience time.Duration, out io.Writer) error {
	sets, err := f.API.AppsV1().DaemonSets(f.Namespace).List(ctx,
		metav1.ListOptions{LabelSelector: installed.AgentLabel})
	if err != nil || len(sets.Items) == 0 {
		return err
	}
	for i := range sets.Items {
		if err := f.askToLeave(ctx, &sets.Items[i]); err != nil {
			return fmt.Errorf("update DaemonSet %s: %w", sets.Items[i].Name, err)
		}
	}
	waiting, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	f.IgnoreMonitor = true
	nodes, err := f.Wait(waiting, func(int, int) {})
	if err != nil && !errors.Is(err, rollout.ErrNoNodes) {
		return err
	}
	var polls errgroup.Group
	polls.SetLimit(64)
	remarks := make([]string, len(nodes))
	for i, n := range nodes {
		polls.Go(func() error {
			remarks[i] = whatStays(ctx, n)
			return nil
		})
	}
	_ = polls.Wait() // none fails
	restored := 0
	for i, n := range nodes {
		if remarks[i] == "" {
			restored++
		} else {
			f.name(ctx, out, n, remarks[i])
		}
	}
	fmt.Fprintf(out, "%d of %d nodes are as they were before the chart\n", restored, len(nodes))
	return nil
}

// whatStays returns "" only if the node's agent itself says that it has left.
func whatStays(ctx context.Context, n rollout.Node) string {
	const notReached = "was not reached, and may still have ipam-local: "
	if n.Stage != rollout.Left && n.Stage != rollout.Done {
		return notReached + n.Why
	}
	var poller monitor.Poller
	defer poller.Close()
	switch answer := poller.Poll(ctx, monitor.AgentOf(n.Pod)); {
	case answer.Agent != v1alpha1.Answering:
		return notReached + answer.Why
	case answer.State.Plugin.Kept != "":
		return "keeps ipam-local: " + answer.State.Plugin.Kept
	}
	return ""
}

func (f hook) askToLeave(ctx context.Context, set *appsv1.DaemonSet) error {
	args := rollout.AgentIn(set.Spec.Template.Spec).Args
	if slices.Contains(args, leaveFlag) {
		return nil
	}
	list, err := json.Marshal(append(args, leaveFlag))
	if err != nil {
		return err
	}
	patch := fmt.Sprintf(`{"spec":{"updateStrategy":{"rollingUpdate":{"maxUnavailable":"100%%"}},`+
		`"template":{"spec":{"containers":[{"name":%q,"args":%s}]}}}}`, installed.AgentContainer, list)
	_, err = f.API.AppsV1().DaemonSets(f.Namespace).Patch(ctx, set.Name, types.StrategicMergePatchType, []byte(patch),
		metav1.PatchOptions{})
	return err
}

// name says it on the Node too, since Helm deletes the hook's pod, with its log.
func (f hook) name(ctx context.Context, out io.Writer, n rollout.Node, text string) {
	text = nodestate.Clip(text)
	fmt.Fprintln(out, "node", n.Name, text)
	if err := f.post(ctx, corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: n.Name, UID: n.UID}, "the node "+text); err != nil {
		fmt.Fprintln(out, "could not post that as an Event:", err)
	}
}

// post leaves an Event that says what a hook has not removed.
func (f hook) post(ctx context.Context, about corev1.ObjectReference, note string) error {
	_, err := f.API.EventsV1().Events(metav1.NamespaceDefault).Create(ctx, &eventsv1.Event{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "ipam-uninstall-"}, EventTime: metav1.NowMicro(), Regarding: about,
		ReportingController: installed.Monitor, ReportingInstance: "uninstall", Action: "Uninstall",
		Type: corev1.EventTypeWarning, Reason: "IPAMLocalNotRemoved", Note: nodestate.Clip(note),
	}, metav1.CreateOptions{})
	return err
}

// stopMonitor takes away the monitor's rights, so that it cannot write again what is removed next, and then its Lease.
func (f hook) stopMonitor(ctx context.Context) error {
	var now metav1.DeleteOptions
	err := errors.Join(
		client.IgnoreNotFound(f.API.RbacV1().ClusterRoleBindings().Delete(ctx, installed.Monitor, now)),
		client.IgnoreNotFound(f.API.RbacV1().RoleBindings(f.Namespace).Delete(ctx, installed.Monitor, now)),
	)
	time.Sleep(2 * time.Second) // for every API server to learn of it
	return errors.Join(err, client.IgnoreNotFound(f.API.CoordinationV1().Leases(f.Namespace).Delete(ctx, installed.Monitor, now)))
}

// dropStrandedPods removes the pods of hooks that are over: that of helm test, and those of this
// Job that were put on a node which has died. The Job would otherwise never be complete.
func (f hook) dropStrandedPods(ctx context.Context, job string) error {
	pods, err := f.API.CoreV1().Pods(f.Namespace).List(ctx,
		metav1.ListOptions{LabelSelector: "app.kubernetes.io/name=ipam-hook"})
	if err != nil {
		return err
	}
	for _, pod := range pods.Items {
		if owner, isOfJob := pod.Labels["job-name"]; !isOfJob || (owner == job && pod.DeletionTimestamp != nil) {
			now := metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))}
			err = errors.Join(err, client.IgnoreNotFound(f.API.CoreV1().Pods(f.Namespace).Delete(ctx, pod.Name, now)))
		}
	}
	return err
}
