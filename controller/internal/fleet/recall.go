package fleet

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/client-go/kubernetes"

	"github.com/ipamlocal/ipam-local/controller/internal/ipamnode"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
)

// This file answers from the IPAMNodes, for a user who may not exec into the agents' pods.

// MayExec reports false only if the API server says so.
func (f Fleet) MayExec(ctx context.Context) bool {
	api, err := kubernetes.NewForConfig(f.Config)
	if err != nil {
		return true
	}
	exec := &authorizationv1.ResourceAttributes{
		Namespace: f.Namespace, Verb: "create", Resource: "pods", Subresource: "exec",
	}
	review := &authorizationv1.SelfSubjectAccessReview{
		Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: exec},
	}
	review, err = api.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx, review, metav1.CreateOptions{})
	return err != nil || review.Status.Allowed
}

// recalled has the fields of both status and check, as far as an IPAMNode has them.
type recalled struct {
	Errors   []string            `json:"errors"`
	Networks []recalledNetwork   `json:"networks"`
	Plugin   map[string]binary   `json:"plugin"`
	Problems []nodestate.Problem `json:"problems"`
	Warnings []nodestate.Problem `json:"warnings"`
}

type recalledNetwork struct {
	nodestate.Network
	CooldownPolicy string `json:"cooldownPolicy"`
}

// Recall returns an answer to status and check for each node, and a note on how old those may be.
func (f Fleet) Recall(ctx context.Context, networks []string) (answers []Answer, source string, _ error) {
	api, err := kubernetes.NewForConfig(f.Config)
	if err != nil {
		return nil, "", err
	}
	records, err := ipamnode.List(ctx, api.CoreV1().RESTClient())
	if err != nil {
		return nil, "", fmt.Errorf("you may not exec into the agents' pods, "+
			"so this takes the monitor and the ClusterRole ipam-viewer: %w", err)
	}
	names, err := f.nodeNames(ctx)
	if err != nil && f.Selector != "" {
		return nil, "", err
	} else if err != nil {
		names = slices.Sorted(maps.Keys(records))
	}
	if len(f.Nodes) > 0 {
		names = slices.Compact(slices.Sorted(slices.Values(f.Nodes)))
	}
	var newest time.Time
	for _, name := range names {
		answers = append(answers, recall(name, records[name], networks))
		newest = slices.MaxFunc([]time.Time{newest, records[name].Changed.Time}, time.Time.Compare)
	}
	return answers, f.describeAge(ctx, api, newest), nil
}

func recall(node string, status ipamnode.Status, networks []string) Answer {
	a := Answer{Node: node, Errors: []string{}, AsOf: status.Changed.Time}
	if status.State == nil {
		a.Errors = append(a.Errors, cmp.Or(status.Message, "it has no IPAMNode"))
		return a
	}
	result := recalled{a.Errors, []recalledNetwork{}, map[string]binary{}, status.Problems, status.Warnings}
	result.Plugin["hostLocal"] = binary{status.Plugin.Name, status.Plugin.Version}
	for _, n := range status.Networks {
		network := recalledNetwork{Network: n}
		for _, s := range n.Settings {
			if s.Key == "cooldownPolicy" { // only ours has one
				network.CooldownPolicy, result.Plugin["ipamLocal"] = s.Value, binary{Plugin: "ipam-local"}
			}
		}
		if len(networks) == 0 || slices.Contains(networks, n.Name) {
			result.Networks = append(result.Networks, network)
		}
	}
	a.Result, _ = json.Marshal(result) // it has nothing that could fail
	return a
}

// describeAge goes by the monitor's Lease, since an IPAMNode is written only when something changes.
func (f Fleet) describeAge(ctx context.Context, api kubernetes.Interface, newest time.Time) string {
	ago := func(t time.Time) string { return duration.HumanDuration(max(time.Since(t), 0)) + " ago" }
	text := "from the IPAMNodes, as you may not exec"
	if !newest.IsZero() {
		text += "; the newest changed " + ago(newest)
	}
	lease, err := api.CoordinationV1().Leases(f.Namespace).Get(ctx, ipamnode.Monitor, metav1.GetOptions{})
	switch {
	case err != nil || lease.Spec.RenewTime == nil:
		return text + ", and there is no telling whether the monitor is running"
	case time.Since(lease.Spec.RenewTime.Time) > time.Minute || lease.Spec.HolderIdentity == nil ||
		*lease.Spec.HolderIdentity == "":
		return text + ", but the monitor last ran " + ago(lease.Spec.RenewTime.Time) + ", so they are at least that old"
	}
	return text + "; the monitor ran " + ago(lease.Spec.RenewTime.Time) + ", so counts are at most a minute old"
}
