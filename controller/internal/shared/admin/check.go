package admin

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/installed"
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/remote"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/definitions"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// The codes of what `kubectl ipam check` finds here.
const (
	RangeNotReady   output.Code = "range-not-ready"
	RangeFull       output.Code = "range-full"
	RangeConflict   output.Code = "range-conflict"
	RangeWarning    output.Code = "range-warning"
	RangeMissing    output.Code = "range-missing"
	RangeNotServed  output.Code = "range-not-served"
	RangeNotAllowed output.Code = "range-not-allowed"
	RangeSelector   output.Code = "range-selector"
	VMOnOwnRange    output.Code = "vm-own-range"
)

// checker is one call of Check.
type checker struct {
	Admin
	found  *remote.Cluster
	ranges map[ident.RangeName]*ranges.Range
	// namespaces has the labels of each. It is nil unless some range selects them, and they can be read.
	namespaces map[string]map[string]string
}

// Check adds to what has been found of the cluster.
func (a Admin) Check(ctx context.Context, found *remote.Cluster) {
	objects, err := a.api.Ranges.ListIfServed(ctx)
	if err != nil {
		found.Skip("the shared ranges", err)
		return
	}
	c := checker{Admin: a, found: found, ranges: map[ident.RangeName]*ranges.Range{}}
	var all []*ranges.Range
	for _, object := range objects {
		r := ranges.Parse(object)
		all, c.ranges[r.Name()] = append(all, r), r
		c.checkConditions(object)
	}
	if len(all) > 0 {
		c.checkLeasers(ctx)
	}
	c.checkZones(ctx, all)
	c.checkNamespaces(ctx, all)
	c.checkDefinitions(ctx)
}

func (c *checker) checkConditions(r *v1alpha1.IPAMRange) {
	name, show := "the IPAMRange "+r.Name, "run: kubectl ipam list --range "+r.Name
	logs := "if that lasts, run: kubectl -n " + c.fleet.Namespace + " logs deployment/" + installed.Monitor
	switch ready := meta.FindStatusCondition(r.Status.Conditions, v1alpha1.Ready); {
	case r.DeletionTimestamp != nil:
		_, why := ranges.WhyClosed(ident.RangeName(r.Name), &ranges.Range{Object: r})
		c.found.Warn(RangeWarning, why, show)
	case ready == nil || r.Status.ObservedGeneration != r.Generation:
		c.found.Fail(RangeNotReady, "the monitor has yet to read "+name+" as it is now", logs)
	case r.Status.Ready:
	case ready.Reason == v1alpha1.InvalidSpec:
		c.found.Fail(RangeNotReady, ready.Message, "run: kubectl edit ipamrange "+r.Name)
	default:
		c.found.Fail(RangeNotReady, r.Status.Message, logs)
	}
	for _, condition := range r.Status.Conditions {
		isTrue := condition.Status == metav1.ConditionTrue
		switch {
		case condition.Type == v1alpha1.LinkProbed && condition.Reason == v1alpha1.InDoubt:
			c.found.Warn(RangeWarning, name+": "+condition.Message, "no pod is stopped by that; if the link can never be asked, set probe: false")
		case !isTrue || condition.Type == v1alpha1.Ready || condition.Type == v1alpha1.LinkProbed:
		case condition.Type == v1alpha1.HasConflict:
			c.found.Fail(RangeConflict, name+": "+condition.Message, show)
		case condition.Type == v1alpha1.IsFull && r.DeletionTimestamp == nil:
			c.found.Fail(RangeFull, name+strings.TrimPrefix(condition.Message, "it"),
				show+"\nor move its rangeStart or rangeEnd; a wider subnet would leave running pods with the old mask")
		case condition.Type != v1alpha1.IsFull:
			c.found.Warn(RangeWarning, name+": "+condition.Message, show)
		}
	}
}

// checkLeasers is for a rollback, or a prune, that has left ranges with nobody to serve them.
func (c *checker) checkLeasers(ctx context.Context) {
	sets, err := c.fleet.API.AppsV1().DaemonSets(c.fleet.Namespace).List(ctx, metav1.ListOptions{LabelSelector: installed.AgentLabel})
	if apierrors.IsForbidden(err) { // a viewer is told by the ranges' own conditions
		return
	}
	if err != nil {
		c.found.Skip("whether the agents have leasers", err)
		return
	}
	for _, set := range sets.Items {
		if !slices.ContainsFunc(set.Spec.Template.Spec.Containers, func(c corev1.Container) bool { return c.Name == installed.LeaserContainer }) {
			c.found.Fail(RangeNotServed, "the cluster has IPAMRanges, and the DaemonSet "+set.Name+" has no leaser, so their new pods get only spares",
				"upgrade the chart with --set sharedRanges.enabled=true, which mends all")
		}
	}
}

func (c *checker) checkZones(ctx context.Context, all []*ranges.Range) {
	if !slices.ContainsFunc(all, (*ranges.Range).HasZones) {
		return
	}
	nodes, err := c.api.Nodes.Labelled(installed.RealNodes).List(ctx)
	if err != nil {
		c.found.Skip("which nodes the ranges select", err)
		return
	}
	for _, r := range all {
		var unselected []string
		why := ""
		for _, n := range nodes {
			if share, reason := r.ShareOf(n.Name, n.Facts()); share == nil && n.Facts().IsReady {
				unselected, why = append(unselected, n.Name), cmp.Or(why, reason)
			}
		}
		if len(unselected) > 0 {
			c.found.Warn(RangeSelector, fmt.Sprintf("pods of %s get no address on %s: %s", r.Name(), table.SomeOf(unselected), why),
				"label those nodes, or add a range for them")
		}
		isNamed := map[string]bool{}
		for _, z := range slices.Concat(r.Zones...) {
			if !isNamed[z.Name] && !slices.ContainsFunc(nodes, func(n *foreign.Node) bool { return z.Selects(n.Labels) }) {
				isNamed[z.Name] = true
				c.found.Warn(RangeSelector, fmt.Sprintf("the IPAMRange %s has the nodeSelector {%s}, which matches no node", r.Name(), z.Name),
					"run: kubectl get nodes --show-labels")
			}
		}
	}
}

func (c *checker) checkNamespaces(ctx context.Context, all []*ranges.Range) {
	if !slices.ContainsFunc(all, func(r *ranges.Range) bool { return r.SelectsNamespaces }) {
		return
	}
	namespaces, err := c.api.Namespaces.List(ctx)
	if err != nil {
		c.found.Skip("which namespaces the ranges select", err)
		return
	}
	c.namespaces = map[string]map[string]string{}
	for _, n := range namespaces {
		c.namespaces[n.Name] = n.Labels
	}
	for _, r := range all {
		isAdmitted := func(n *metav1.PartialObjectMetadata) bool { return r.Namespaces.Matches(labels.Set(n.Labels)) }
		if r.SelectsNamespaces && !slices.ContainsFunc(namespaces, isAdmitted) {
			c.found.Warn(RangeSelector, fmt.Sprintf("the IPAMRange %s has the namespaceSelector {%s}, which matches no namespace", r.Name(), r.Namespaces),
				"run: kubectl get namespaces --show-labels")
		}
	}
}

func (c *checker) checkDefinitions(ctx context.Context) {
	all, err := c.api.Definitions.ListIfServed(ctx)
	if err != nil {
		c.found.Skip("the NetworkAttachmentDefinitions", err)
	}
	hasOwnRange := map[string]bool{}
	for _, d := range all {
		summary := definitions.Summarise(d)
		r, name := c.ranges[summary.Range], "the definition "+d.FullName()
		switch {
		case summary.HasOwnRange:
			hasOwnRange[d.FullName()] = true
		case summary.Range == "":
		case r == nil:
			c.found.Fail(RangeMissing, fmt.Sprintf("%s uses the shared range %s, which does not exist", name, summary.Range), "run: kubectl get ipamranges")
		case c.namespaces != nil && r.Err == nil && r.WhyNotFor(d.Namespace, c.namespaces[d.Namespace]) != "":
			c.found.Warn(RangeNotAllowed, name+" is of no use to the pods beside it: "+r.WhyNotFor(d.Namespace, c.namespaces[d.Namespace]),
				"label the namespace, unless only pods of other namespaces use that definition")
		}
	}
	if len(hasOwnRange) > 0 {
		c.checkVMs(ctx, hasOwnRange)
	}
}

// checkVMs names those that a migration would part from their addresses.
func (c *checker) checkVMs(ctx context.Context, hasOwnRange map[string]bool) {
	vmis, err := c.api.VMIs.ListIfServed(ctx)
	if err != nil {
		c.found.Skip("the virtual machines", err)
	}
	onNetwork := map[string][]string{}
	for _, vmi := range vmis {
		for _, network := range vmi.Spec.Networks {
			if network.Multus == nil || !vmi.CanMigrate() {
				continue
			}
			name := network.Multus.NetworkName
			if !strings.Contains(name, "/") {
				name = vmi.Namespace + "/" + name
			}
			if hasOwnRange[name] {
				onNetwork[name] = append(onNetwork[name], vmi.Namespace+"/"+vmi.Name)
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(onNetwork)) {
		c.found.Warn(VMOnOwnRange, fmt.Sprintf("virtual machines can migrate on %s, where each node has its own range, so a pod can get a guest's address: %s",
			name, table.SomeOf(onNetwork[name])), "run: kubectl ipam adopt "+name+" --dry-run")
	}
}
