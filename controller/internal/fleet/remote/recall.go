package remote

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/installed"
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/ipamnode"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
	"github.com/ipamlocal/ipam-local/internal/output"
)

// This file answers from the IPAMNodes, for a user who may not exec into the agents' pods.

// MayExec reports false only if the API server says so.
func (f Fleet) MayExec(ctx context.Context) bool {
	exec := &authorizationv1.ResourceAttributes{
		Namespace: f.Namespace, Verb: "create", Resource: "pods", Subresource: "exec",
	}
	review := &authorizationv1.SelfSubjectAccessReview{
		Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: exec},
	}
	review, err := f.API.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx, review, metav1.CreateOptions{})
	return err != nil || review.Status.Allowed
}

// Recalled is what the IPAMNodes say in place of the nodes.
type Recalled struct {
	// Statuses and Checks have an answer to that command for each node.
	Statuses, Checks []Answer
	// Source says how old those may be.
	Source string
}

// Recall reads them. If the monitor does not run, each answer has that as an error.
func (f Fleet) Recall(ctx context.Context, networks []string, sharedRange string) (r Recalled, _ error) {
	records, err := ipamnode.List(ctx, f.API.CoreV1().RESTClient())
	if err != nil {
		return r, fmt.Errorf("you may not exec into the agents' pods, "+
			"so this takes the monitor and the ClusterRole ipam-viewer: %w", err)
	}
	names, err := f.nodeNames(ctx)
	if err != nil && f.Selector != "" {
		return r, err
	}
	if err != nil {
		names = slices.Sorted(maps.Keys(records))
	}
	if len(f.Nodes) > 0 {
		names = slices.Compact(slices.Sorted(slices.Values(f.Nodes)))
	}
	pulse := installed.PulseOf(ctx, f.API, f.Namespace)
	for _, name := range names {
		status, check := recall(name, records[name], networks, sharedRange)
		if !pulse.IsRunning {
			status.Errors = append(status.Errors, "its IPAMNode is stale")
			check.Errors = status.Errors
		}
		r.Statuses, r.Checks = append(r.Statuses, status), append(r.Checks, check)
	}
	r.Source = "from the IPAMNodes, as you may not exec; " + pulse.Text
	if pulse.IsRunning {
		r.Source += ", so counts are at most a minute old"
	}
	return r, nil
}

func recall(node string, status v1alpha1.NodeStatus, networks []string, sharedRange string) (toStatus, toCheck Answer) {
	a := Answer{Node: node, Errors: []string{}, AsOf: status.Changed.Time}
	if status.State == nil {
		a.Errors = append(a.Errors, cmp.Or(status.Message, "it has no IPAMNode"))
		return a, a
	}
	if status.Plugin.Failure != "" {
		a.Errors = append(a.Errors, "it keeps "+status.Plugin.Name+": "+status.Plugin.Failure)
	}
	if status.Mode == nodestate.Leave {
		a.Errors = append(a.Errors, "its agent is leaving; finish the uninstall, or install the chart again")
	}
	result := status.Status()
	result.Networks = slices.DeleteFunc(result.Networks, func(n output.Network) bool {
		return (len(networks) > 0 && !slices.Contains(networks, string(n.Network))) || (sharedRange != "" && sharedRange != string(n.SharedRange))
	})
	toStatus, toCheck = a, a
	toStatus.Result, _ = json.Marshal(result) // they have nothing that could fail
	toCheck.Result, _ = json.Marshal(status.Check())
	return toStatus, toCheck
}
