package remote

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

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

// recalled has the fields of both status and check, as far as an IPAMNode has them.
type recalled struct {
	Errors   []string          `json:"errors"`
	Networks []recalledNetwork `json:"networks"`
	Plugin   output.Installed  `json:"plugin"`
	Problems []output.Problem  `json:"problems"`
	Warnings []output.Problem  `json:"warnings"`
	Skipped  []string          `json:"skipped"`
}

type recalledNetwork struct {
	nodestate.Network
	CooldownPolicy string `json:"cooldownPolicy"`
}

// Recall returns an answer to status and check for each node, and a note on how old those may be.
// If the monitor does not run, each answer has that as an error.
func (f Fleet) Recall(ctx context.Context, networks []string, sharedRange string) (answers []Answer, source string, _ error) {
	records, err := ipamnode.List(ctx, f.API.CoreV1().RESTClient())
	if err != nil {
		return nil, "", fmt.Errorf("you may not exec into the agents' pods, "+
			"so this takes the monitor and the ClusterRole ipam-viewer: %w", err)
	}
	names, err := f.nodeNames(ctx)
	if err != nil && f.Selector != "" {
		return nil, "", err
	}
	if err != nil {
		names = slices.Sorted(maps.Keys(records))
	}
	if len(f.Nodes) > 0 {
		names = slices.Compact(slices.Sorted(slices.Values(f.Nodes)))
	}
	pulse := installed.PulseOf(ctx, f.API, f.Namespace)
	for _, name := range names {
		a := recall(name, records[name], networks, sharedRange)
		if !pulse.IsRunning {
			a.Errors = append(a.Errors, "its IPAMNode is stale")
		}
		answers = append(answers, a)
	}
	source = "from the IPAMNodes, as you may not exec; " + pulse.Text
	if pulse.IsRunning {
		source += ", so counts are at most a minute old"
	}
	return answers, source, nil
}

func recall(node string, status ipamnode.Status, networks []string, sharedRange string) Answer {
	a := Answer{Node: node, Errors: []string{}, AsOf: status.Changed.Time}
	if status.State == nil {
		a.Errors = append(a.Errors, cmp.Or(status.Message, "it has no IPAMNode"))
		return a
	}
	if status.Plugin.Failure != "" {
		a.Errors = append(a.Errors, "it keeps "+status.Plugin.Name+": "+status.Plugin.Failure)
	}
	if status.Mode == nodestate.Leave {
		a.Errors = append(a.Errors, "its agent is leaving; finish the uninstall, or install the chart again")
	}
	result := recalled{
		Errors: []string{}, Networks: []recalledNetwork{}, Problems: status.Problems, Warnings: status.Warnings, Skipped: status.Skipped,
	}
	result.Plugin.HostLocal = output.Binary{Kind: output.Program(status.Plugin.Name), Version: status.Plugin.Version}
	for _, n := range status.Networks {
		network := recalledNetwork{Network: n}
		for _, s := range n.Settings {
			if s.Key == "cooldownPolicy" { // only ipam-local has one
				network.CooldownPolicy, result.Plugin.IPAMLocal.Kind = s.Value, output.IPAMLocal
			}
		}
		if (len(networks) == 0 || slices.Contains(networks, n.Name)) && (sharedRange == "" || sharedRange == n.SharedRange) {
			result.Networks = append(result.Networks, network)
		}
	}
	a.Result, _ = json.Marshal(result) // it has nothing that could fail
	return a
}
