package admin

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/remote"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/cluster/pools"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/holdings"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// This file adds to `list` and `history` what only the cluster knows of a range.

// Lease is an address that no reservation on a node that has answered stands for. The fields are documented output.
type Lease struct {
	Address netip.Addr `json:"address"`
	// Node is "" for an address that is set aside on no node, or that only whereabouts has.
	Node    string         `json:"node"`
	Network ident.Network  `json:"network"`
	State   v1alpha1.State `json:"state"`
	UsedBy  string         `json:"usedBy,omitempty"`
	Owner   lease.Owner    `json:"pod,omitzero"`
}

// inAPool is the state of an address that has no lease, and an entry in one of whereabouts' pools.
const inAPool v1alpha1.State = "Whereabouts"

func rowOf(l *v1alpha1.IPAMLease, h v1alpha1.Holder) Lease {
	return Lease{l.Addr(), h.Node, h.Network, l.Status.State, l.Status.UsedBy, l.Spec.Owner}
}

// Listing is the cluster's part of `list --range`.
type Listing struct {
	Leases []Lease
	// Namespaces counts the addresses that the pods of each have.
	Namespaces map[string]int
	// Notes say how to free whereabouts' entries.
	Notes []string
}

// List returns what a range has that the answers to list do not show, and that matches its argument. A virtual machine's address is always there.
func (a Admin) List(ctx context.Context, name, query string, answers []remote.Answer) (Listing, error) {
	object, err := a.api.Ranges.Get(ctx, name)
	if apierrors.IsNotFound(err) {
		return Listing{}, fmt.Errorf("there is no IPAMRange named %q", name)
	}
	if err != nil {
		return Listing{}, err
	}
	rows, err := a.rowsOf(ctx, name)
	if err != nil {
		return Listing{}, err
	}
	listing := Listing{Namespaces: map[string]int{}}
	isListed := map[netip.Addr]bool{}
	for _, row := range rows {
		if namespace, _, found := strings.Cut(strings.TrimPrefix(row.UsedBy, "VM "), "/"); found && !isListed[row.Address] {
			listing.Namespaces[namespace]++
		}
		isListed[row.Address] = true
	}
	entries, err := a.entriesOf(ctx, ranges.Parse(object))
	for _, addr := range slices.SortedFunc(maps.Keys(entries), netip.Addr.Compare) {
		if !isListed[addr] {
			rows = append(rows, Lease{Address: addr, State: inAPool, UsedBy: entries[addr].Pod})
		}
	}
	shown, filter := remote.Listed(answers), holdings.ParseFilter(query)
	for _, row := range rows {
		isChosen := len(a.fleet.Nodes) == 0 || slices.Contains(a.fleet.Nodes, row.Node)
		isNews := row.Owner.Kind == lease.VM || !shown[remote.Place{Node: row.Node, Addr: row.Address}]
		if isChosen && isNews && (row.matches(filter) || strings.EqualFold(query, string(row.State))) {
			listing.Leases = append(listing.Leases, row)
		}
	}
	slices.SortStableFunc(listing.Leases, func(a, b Lease) int { return a.Address.Compare(b.Address) })
	if at := slices.IndexFunc(listing.Leases, func(row Lease) bool { return row.State == inAPool }); at >= 0 {
		e := entries[listing.Leases[at].Address]
		listing.Notes = append(listing.Notes, fmt.Sprintf("whereabouts' entries stay taken until it frees them. If the pod of %s has gone, run: "+
			`kubectl patch -n %s ippools.whereabouts.cni.cncf.io %s --type json -p '[{"op":"remove","path":%q}]'`,
			e.Addr, e.Pool.Object.Namespace, e.Pool.Object.Name, e.Path()))
	}
	return listing, err
}

func (l Lease) matches(filter holdings.Filter) bool {
	return filter.Matches(l.Address, "", ident.ParsePod(l.UsedBy)) || filter.Matches(l.Address, "", ident.Pod{Namespace: l.Owner.Namespace, Name: l.Owner.Name})
}

// rowsOf returns one for each holder of a range's leases, and one for each address that is set aside with no lease.
func (a Admin) rowsOf(ctx context.Context, name string) (rows []Lease, _ error) {
	isLeased := map[netip.Addr]bool{}
	err := a.api.Leases.Where("spec.range="+name).Each(ctx, func(l *v1alpha1.IPAMLease) {
		isLeased[l.Addr()] = true
		for _, h := range l.Holders() {
			rows = append(rows, rowOf(l, h))
		}
	})
	if err != nil {
		return nil, err
	}
	err = a.api.Sticky.Each(ctx, func(s *v1alpha1.IPAMStickyAddress) {
		if string(s.Spec.Range) != name || isLeased[s.Spec.Addr()] {
			return
		}
		row := Lease{Address: s.Spec.Addr(), State: v1alpha1.SetAside, Owner: s.Spec.Owner}
		if row.Owner.Kind == lease.VM {
			row.UsedBy = "VM " + row.Owner.FullName()
		}
		rows = append(rows, row)
	})
	return rows, err
}

// entriesOf returns whereabouts' allocations in a range, as far as the user may read them.
func (a Admin) entriesOf(ctx context.Context, r *ranges.Range) (map[netip.Addr]pools.Entry, error) {
	all, err := a.api.Pools.ListIfServed(ctx)
	if apierrors.IsForbidden(err) {
		return nil, nil
	}
	cluster := pools.Cluster{Pools: map[string]*pools.Pool{}}
	for _, object := range all {
		pool := pools.Parse(object)
		cluster.Pools[pool.FullName()] = pool
	}
	return cluster.Beside(r, func(string) bool { return false }).Allocated(), err
}

// Text is the tables and the notes.
func (l Listing) Text() string {
	var rows [][]string
	for _, name := range slices.Sorted(maps.Keys(l.Namespaces)) {
		rows = append(rows, []string{name, strconv.Itoa(l.Namespaces[name])})
	}
	text := table.Join(LeasesTable(l.Leases), table.Render([]string{"NAMESPACE", "ADDRESSES"}, rows))
	return table.Join(text, Lines(l.Notes))
}

// Lines puts each note on one.
func Lines(notes []string) (text string) {
	for _, note := range notes {
		text += table.Line(note) + "\n"
	}
	return text
}

// LeasesTable has a row for each.
func LeasesTable(all []Lease) string {
	var rows [][]string
	for _, l := range all {
		rows = append(rows, []string{l.Node, string(l.Network), l.Address.String(), string(l.State), l.UsedBy, l.Owner.String()})
	}
	return table.Render([]string{"NODE", "NETWORK", "ADDRESS", "LEASE", "USED BY", "FOLLOWS"}, rows)
}

// HistoryNotes says what the nodes' own logs cannot: which nodes have gone, and which virtual machine an address is of.
// name is the range's, or "" for all.
func (a Admin) HistoryNotes(ctx context.Context, name, query string) (notes []string, _ error) {
	all, err := a.Ranges(ctx, name)
	filter := holdings.ParseFilter(query)
	for _, r := range all {
		for _, gone := range r.GoneNodes {
			notes = append(notes, fmt.Sprintf("node %s had addresses of the IPAMRange %s, and has been gone since %s, with its history",
				gone.Name, r.Name, gone.Since.In(time.Local).Format(holdings.TimeLayout)))
		}
		if r.VMs == 0 || query == "" {
			continue
		}
		rows, rowsErr := a.rowsOf(ctx, r.Name)
		err = cmp.Or(err, rowsErr)
		for _, row := range rows {
			note := fmt.Sprintf("%s is kept for the %s", row.Address, row.UsedBy)
			if row.Owner.Kind == lease.VM && row.matches(filter) && !slices.Contains(notes, note) {
				notes = append(notes, note)
			}
		}
	}
	return notes, err
}
