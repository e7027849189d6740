package remote

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ipamlocal/ipam-local/controller/internal/shared/lending"
	"github.com/ipamlocal/ipam-local/internal/holdings"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/output"
)

// This file adds what only the cluster knows of shared ranges.

// SharedRange is an IPAMRange's status. The fields are documented output.
type SharedRange struct {
	Name string `json:"name"`
	lending.RangeStatus
	isStale bool
}

// Shared returns the cluster's objects of shared ranges.
func (f Fleet) Shared() lending.API { return lending.NewAPI(f.API.CoreV1().RESTClient()) }

// Ranges returns the one of this name, or all of them if it is "". A cluster without that resource has none.
func (f Fleet) Ranges(ctx context.Context, name string) (all []SharedRange, _ error) {
	objects, err := f.Shared().Ranges.List(ctx)
	for _, r := range objects {
		if name == "" || name == r.Name {
			all = append(all, SharedRange{r.Name, r.Status, r.Status.ObservedGeneration != r.Generation})
		}
	}
	if err != nil && !apierrors.IsNotFound(err) {
		return nil, err
	}
	if name != "" && len(all) == 0 {
		return nil, fmt.Errorf("there is no IPAMRange named %q", name)
	}
	return all, nil
}

// RangesTable has a row for each.
func RangesTable(all []SharedRange) string {
	var rows [][]string
	for _, r := range all {
		row := []string{r.Name, r.Capacity}
		for _, count := range []int{r.Used, r.Spare, r.Cooling, r.SetAside, r.Stranded} {
			row = append(row, strconv.Itoa(count))
		}
		rows = append(rows, append(row, r.Free, r.Message))
	}
	return render("SHARED RANGE,CAPACITY,USED,SPARE,COOLING,SET ASIDE,STRANDED,FREE,MESSAGE", rows)
}

func (f Fleet) checkRanges(ctx context.Context, c *Cluster) {
	ranges, err := f.Ranges(ctx, "")
	if err != nil {
		c.Skipped = append(c.Skipped, "the shared ranges: "+err.Error())
	}
	for _, r := range ranges {
		name, show := "the IPAMRange "+r.Name, "run: kubectl ipam list --range "+r.Name
		warnings := r.Warnings
		switch {
		case r.isStale:
			c.Problems = append(c.Problems, problem("", RangeNotReady, "the monitor has yet to read "+name+" as it is now",
				"if that lasts, run: kubectl -n "+f.Namespace+" logs deployment/ipam-monitor"))
		case !r.Ready:
			c.Problems = append(c.Problems, problem("", RangeNotReady, r.Message, "run: kubectl edit ipamrange "+r.Name))
		case r.Free == "0" && r.Spare+r.SetAside+r.Cooling == 0 && r.Capacity != "0":
			c.Problems = append(c.Problems, problem("", RangeFull, name+" is full", show+"\nor widen it, which no pod notices"))
		}
		if r.Conflicts > 0 && len(warnings) > 0 {
			c.Problems = append(c.Problems, problem("", RangeConflict, name+": "+warnings[0], show))
			warnings = warnings[1:]
		}
		for _, text := range warnings {
			c.Warnings = append(c.Warnings, problem("", RangeWarning, name+": "+text, "run: kubectl get ipamleases --field-selector spec.range="+r.Name))
		}
	}
}

// Lease is one that no reservation on a node that has answered stands for. The fields are documented output.
type Lease struct {
	Address netip.Addr     `json:"address"`
	Node    string         `json:"node"`
	Network ident.Network  `json:"network"`
	State   lending.State  `json:"state"`
	Pod     ident.Follower `json:"pod,omitempty"`
}

// LeaseOf returns its row.
func LeaseOf(l *lending.IPAMLease) Lease {
	return Lease{l.Spec.Address, l.Spec.Node, l.Spec.Name, l.Status.State, l.Spec.Follower}
}

// OtherLeases returns those of a range that the answers to list do not show, and that match its argument.
func (f Fleet) OtherLeases(ctx context.Context, name, query string, answers []Answer) (others []Lease, _ error) {
	type place struct {
		node string
		addr netip.Addr
	}
	shown := map[place]bool{}
	for a, result := range results[output.Findings](answers) {
		for _, finding := range result.Findings {
			shown[place{a.Node, finding.Address}] = true
		}
		for _, w := range result.Withheld {
			shown[place{a.Node, w.Address}] = true
		}
	}
	filter := holdings.ParseFilter(query)
	leases, err := f.Shared().Leases.Where("spec.range", name).List(ctx)
	for _, l := range leases {
		isChosen := len(f.Nodes) == 0 || slices.Contains(f.Nodes, l.Spec.Node)
		matches := filter.Matches(l.Spec.Address, "", ident.ParsePod(string(l.Spec.Follower))) || strings.EqualFold(query, string(l.Status.State))
		if isChosen && matches && !shown[place{l.Spec.Node, l.Spec.Address}] {
			others = append(others, LeaseOf(l))
		}
	}
	slices.SortFunc(others, func(a, b Lease) int { return a.Address.Compare(b.Address) })
	return others, err
}

// LeasesTable has a row for each.
func LeasesTable(all []Lease) string {
	var rows [][]string
	for _, l := range all {
		rows = append(rows, []string{l.Node, string(l.Network), l.Address.String(), string(l.State), string(l.Pod)})
	}
	return render("NODE,NETWORK,ADDRESS,LEASE,FOLLOWS", rows)
}
