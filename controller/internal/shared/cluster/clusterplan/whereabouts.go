package clusterplan

import (
	"cmp"
	"context"
	"net/netip"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/cluster/pools"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/ident"
)

// This file writes to whereabouts' pools, so that both IPAMs can serve one range. Package pools knows their form.
// A stale pool is safe, since each write to one tests its entry.

// PutPool adds an IPPool, or a new version of one.
func (v *View) PutPool(object *foreign.IPPool) {
	name := object.Namespace + "/" + object.Name
	if old := v.whereabouts.Pools[name]; old == nil || !resource.IsOlder(object, old.Object) {
		v.whereabouts.Pools[name] = pools.Parse(object)
	}
}

// RemovePool forgets one.
func (v *View) RemovePool(object *foreign.IPPool) {
	delete(v.whereabouts.Pools, object.Namespace+"/"+object.Name)
}

// ReplacePools takes a whole list, or why there is none. A cluster that lacks the resource has no pools, which stops nothing.
func (v *View) ReplacePools(all []*foreign.IPPool, err error) {
	if v.whereabouts.Err = resource.UnlessNotFound(err); v.whereabouts.Err != nil {
		return
	}
	v.whereabouts.IsInstalled = err == nil
	clear(v.whereabouts.Pools)
	for _, object := range all {
		v.PutPool(object)
	}
}

func (v *View) besideOf(r *ranges.Range) *pools.Beside {
	return v.whereabouts.Beside(r, func(name string) bool { return v.nodes[name].Exists() })
}

func (p *plan) beside(r *ranges.Range) *pools.Beside {
	if p.besides[r.Name()] == nil {
		p.besides[r.Name()] = p.besideOf(r)
	}
	return p.besides[r.Name()]
}

func (p *plan) placeholderOwner(r *ranges.Range, addr netip.Addr) (requestKey, bool) {
	for _, e := range p.beside(r).Entries(addr) {
		if mark, isPlaceholder := pools.MarkOf(e.Allocation); isPlaceholder {
			return requestKey{mark.Node, mark.Request}, true
		}
	}
	return requestKey{}, false
}

// hasOthersPlaceholder reports whether addr must wait for one to be removed. Another monitor may be
// about to make that one's lease, so it is never overwritten.
func (p *plan) hasOthersPlaceholder(a asker, addr netip.Addr) bool {
	own := pools.Mark{Range: a.Range, Node: a.node, Request: a.ID}.Placeholder()
	return slices.ContainsFunc(p.beside(a.r).Entries(addr), func(e pools.Entry) bool { return e.Allocation != own })
}

func (p *plan) missingPlaceholders(r *ranges.Range, l *v1alpha1.IPAMLease) []pools.Entry {
	return p.beside(r).MissingPlaceholders(l.Addr(), pools.Mark{Range: r.Name(), Node: l.Spec.Node, Request: l.Spec.Request})
}

// entriesOfAdoptedPods returns whereabouts' entries for the very sandboxes that a lease was adopted from.
// They go with the lease, since whereabouts would keep those of a dead node for up to a day.
func (p *plan) entriesOfAdoptedPods(l *v1alpha1.IPAMLease) []pools.Entry {
	r := p.ranges[l.Spec.Range]
	if r == nil || len(l.Spec.Adopted) == 0 {
		return nil
	}
	return slices.DeleteFunc(p.beside(r).Entries(l.Addr()), func(e pools.Entry) bool {
		return !slices.ContainsFunc(l.Spec.Adopted, func(pod v1alpha1.AdoptedPod) bool { return pod.Sandbox == e.ID && pod.FullName() == e.Pod })
	})
}

// guard adds the placeholders that a lease lacks, as it does in a pool that was made after it.
func (p *plan) guard(r *ranges.Range, l *v1alpha1.IPAMLease) {
	for _, e := range p.missingPlaceholders(r, l) {
		if e.Pool.Fault == "" && l.UID != "" {
			p.add(Hold{e})
		}
	}
}

// tidyPlaceholders removes those whose leases have gone, and counts those of each range.
func (p *plan) tidyPlaceholders() map[ident.RangeName]int {
	counts := map[ident.RangeName]int{}
	for _, pool := range p.whereabouts.Pools {
		for addr, a := range pool.Entries {
			mark, isPlaceholder := pools.MarkOf(a)
			if !isPlaceholder {
				continue
			}
			counts[mark.Range]++
			r := p.ranges[mark.Range]
			_, isHeld := p.unleasedHolder(r, addr)
			if p.open[requestKey{mark.Node, mark.Request}] == nil && len(p.leasesOnLink(r, addr)) == 0 && !isHeld {
				p.add(Unhold{pools.Entry{Pool: pool, Addr: addr, Allocation: a}})
			}
		}
	}
	return counts
}

// MakePool creates one of whereabouts' pools before whereabouts does.
type MakePool struct{ Pool *foreign.IPPool }

// Subject implements [Step].
func (s MakePool) Subject() string { return "pool " + s.Pool.Namespace + "/" + s.Pool.Name }

// Take implements [Step].
func (s MakePool) Take(ctx context.Context, c Cluster) (Outcome, error) {
	written, err := c.CreatePool(ctx, s.Pool)
	if apierrors.IsNotFound(err) { // the range's status says that the namespace must exist
		return nil, ErrNotYet
	}
	if err != nil {
		return nil, err
	}
	return func(v *View) { v.PutPool(written) }, nil
}

// Hold writes a placeholder for a lease that exists already. It fails if the pool has any entry for the address.
type Hold struct{ pools.Entry }

// Subject implements [Step].
func (s Hold) Subject() string { return "entry " + s.Pool.FullName() + " " + s.Addr.String() }

// Take implements [Step].
func (s Hold) Take(ctx context.Context, c Cluster) (Outcome, error) {
	return eachEntry(ctx, c.AddEntry, []pools.Entry{s.Entry})
}

// Unhold removes a placeholder.
type Unhold struct{ pools.Entry }

// Subject implements [Step].
func (s Unhold) Subject() string { return Hold(s).Subject() }

// Take first sees that the placeholder's request is closed, and then that it has no lease. It asks in
// this order because a closed request stays closed, and a node takes no lease that is made for one.
func (s Unhold) Take(ctx context.Context, c Cluster) (Outcome, error) {
	if mark, _ := pools.MarkOf(s.Allocation); mark.Node != "" {
		request, err := c.GetRequest(ctx, mark.Node)
		if resource.UnlessNotFound(err) != nil {
			return nil, err
		}
		if err == nil && slices.ContainsFunc(request.Spec.Open, func(ask v1alpha1.Ask) bool { return ask.ID == mark.Request }) {
			return nil, ErrNotYet
		}
		if _, err := c.GetLease(ctx, v1alpha1.KeyOf(mark.Range, s.Addr)); !apierrors.IsNotFound(err) {
			return nil, cmp.Or(err, ErrNotYet)
		}
	}
	return eachEntry(ctx, c.RemoveEntry, []pools.Entry{s.Entry})
}

// eachEntry writes until one fails. The outcome has the pools that were changed before that.
func eachEntry(ctx context.Context, write func(context.Context, pools.Entry) (*foreign.IPPool, error), entries []pools.Entry) (Outcome, error) {
	var changed []*foreign.IPPool
	outcome := func(v *View) {
		for _, object := range changed {
			if v.whereabouts.Pools[object.Namespace+"/"+object.Name] != nil {
				v.PutPool(object)
			}
		}
	}
	for _, e := range entries {
		written, err := write(ctx, e)
		if err != nil {
			return outcome, err
		}
		changed = append(changed, written)
	}
	return outcome, nil
}
