package adopt

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/cluster/pools"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/whereabouts"
)

// This file decides, from the cluster's objects alone, what an adoption writes.

// facts are those objects.
type facts struct {
	definitions []*foreign.Definition
	ranges      []*v1alpha1.IPAMRange
	pools       []*pools.Pool
	nodes       map[string]bool
	flatFile    whereabouts.Keys
	// installedIn is the namespace of whereabouts' DaemonSet, or "".
	installedIn string
}

// member is a definition that is adopted.
type member struct {
	network
	translation
}

// plan is an adoption's.
type plan struct {
	// object is the IPAMRange as it should be. It has a UID if it exists.
	object *v1alpha1.IPAMRange
	// isChanged is whether one that exists needs its new spec.
	isChanged bool
	members   []member
	// sharing has every definition whose pods have addresses of the range, by NAMESPACE/NAME.
	sharing map[string]network
	notes   []string
	// link is for spec.link. It is set if a network on another link has some of the same addresses.
	link string
}

func (p *plan) name() ident.RangeName { return ident.RangeName(p.object.Name) }

func (p *plan) note(text string) {
	if !slices.Contains(p.notes, text) {
		p.notes = append(p.notes, text)
	}
}

// keeper names what would put the named definition's config back, if that has yet to be changed.
func (p *plan) keeper() string {
	if p.members[0].isAdopted() {
		return ""
	}
	return keeperOf(p.members[0].Definition)
}

// edits returns the definitions that have yet to be changed, as they should be.
func (p *plan) edits() (all []*foreign.Definition) {
	for _, m := range p.members {
		if !m.isAdopted() {
			all = append(all, m.edited(m.ipam(p.name()), string(m.now.IPAM())))
		}
	}
	return all
}

// giveOnRequest puts addresses into requestOnly. whereabouts lets a pod ask for one that is excluded, and we do not,
// so an entry of exclude that covers one moves there too. It returns a note for each of those.
func (p *plan) giveOnRequest(addrs []netip.Addr) (notes []string) {
	spec := &p.object.Spec
	for _, addr := range addrs {
		spec.RequestOnly = append(spec.RequestOnly, v1alpha1.AddressOrCIDR(addr.String()))
		p.isChanged = true
	}
	var stillExcluded []v1alpha1.AddressOrCIDR
	for _, entry := range spec.Exclude {
		if !slices.ContainsFunc(addrs, prefixOf(entry).Contains) {
			stillExcluded = append(stillExcluded, entry)
			continue
		}
		spec.RequestOnly = append(spec.RequestOnly, entry)
		notes = append(notes, fmt.Sprintf("note: a pod has an address of %s, so that moves from exclude to requestOnly", entry))
	}
	spec.Exclude = stillExcluded
	return notes
}

func prefixOf(entry v1alpha1.AddressOrCIDR) netip.Prefix {
	if addr, err := netip.ParseAddr(string(entry)); err == nil {
		return netip.PrefixFrom(addr, addr.BitLen())
	}
	cidr, _ := netip.ParsePrefix(string(entry)) // the range has been checked
	return cidr
}

func (a Adoption) plan(f facts, first network) (*plan, error) {
	t, err := first.translate(f.flatFile)
	if err != nil {
		return nil, err
	}
	p := &plan{members: []member{{first, t}}, sharing: map[string]network{first.FullName(): first}, notes: t.notes}
	for _, d := range f.definitions {
		if d.FullName() != first.FullName() {
			p.consider(d, f.flatFile, a.DryRun != nil)
		}
	}
	spec := maps.Clone(t.spec)
	if a.Sticky > 0 {
		spec["sticky"] = encode(a.Sticky.String())
	}
	if p.link != "" {
		spec["link"] = encode(fmt.Sprintf("%.63s", p.link))
	}
	if first.usedWhereabouts() {
		scope, err := a.findScope(f, t)
		if err != nil {
			return nil, err
		}
		spec["whereabouts"] = encode(scope)
		if why := pools.BeyondOffsets(t.sets); why != "" {
			return nil, errors.New(why + ", so nothing could keep it off our addresses")
		}
	}
	name := a.Range
	for _, m := range p.members {
		name = cmp.Or(m.now.SharedRange(), name)
	}
	p.object = new(v1alpha1.IPAMRange)
	if err := json.Unmarshal(encode(spec), &p.object.Spec); err != nil {
		return nil, fmt.Errorf("as an IPAMRange it would be invalid: %w", err)
	}
	p.object.Name = string(cmp.Or(name, ident.RangeNameFor(first.Name)))
	if err := a.fitAmong(p, f.ranges); err != nil {
		return nil, err
	}
	if !p.object.Spec.FenceDeletedNodes {
		p.note("a node that vanishes keeps its addresses until it is fenced; if a Node is only ever deleted after its machine, set spec.fenceDeletedNodes")
	}
	return p, nil
}

func shareAddresses(a, b iprange.Sets) bool {
	return slices.ContainsFunc(a, func(x iprange.Set) bool {
		return slices.ContainsFunc(b, func(y iprange.Set) bool {
			theirs := y.UsableSpans()
			return slices.ContainsFunc(x.UsableSpans(), func(s iprange.Span) bool { _, found := theirs.Overlapping(s); return found })
		})
	})
}

// consider adopts another definition too if it has the very same range, and otherwise names it if it shares addresses.
func (p *plan) consider(d *foreign.Definition, flatFile whereabouts.Keys, isDryRun bool) {
	first := p.members[0]
	n, err := readNetwork(d)
	if err != nil {
		return
	}
	t, err := n.translate(flatFile)
	if !shareAddresses(first.sets, t.sets) {
		return
	}
	isOneScope := first.usedWhereabouts() && n.usedWhereabouts() && t.networkName == first.networkName
	isOneLink := !first.usedWhereabouts() && !n.usedWhereabouts() && n.now.Attachment().Link == first.now.Attachment().Link
	// Another network_name is how an admin tells whereabouts that two networks are on different links.
	if first.usedWhereabouts() && n.usedWhereabouts() && !isOneScope {
		p.link = cmp.Or(first.networkName, "default")
		p.note(n.FullName() + " has some of the same addresses on another link, and is left alone; the range needs a spec.link, or it counts that one's pods too")
		return
	}
	if !isOneScope && !isOneLink {
		p.note(n.FullName() + " has some of the same addresses, and is left alone; on one link with this, two pods can get one; " +
			"if it is on another, give the range a spec.link")
		return
	}
	p.sharing[n.FullName()] = n
	var why string
	switch {
	case err != nil:
		why = err.Error()
	case !bytes.Equal(encode(t.spec), encode(first.spec)):
		why = "its ranges or its gateway differ"
	case n.isAdopted() && first.isAdopted() && n.now.SharedRange() != first.now.SharedRange():
		why = "it uses the shared range " + string(n.now.SharedRange())
	case keeperOf(n.Definition) != "" && !n.isAdopted() && !isDryRun:
		why = keeperOf(n.Definition) + " would put it back"
	default:
		p.members = append(p.members, member{n, t})
		p.note(n.FullName() + " has the same range, and is adopted with it")
		for _, text := range t.notes {
			p.note(text)
		}
		return
	}
	consequence := "it can still give a pod an address that another has"
	if isOneScope {
		consequence = "whereabouts keeps the two apart for as long as it is installed"
	}
	p.note(fmt.Sprintf("%s shares addresses with it, and is not adopted, since %s; %s", n.FullName(), why, consequence))
}

// findScope goes by the flag, then by the pools that there are, and then by where whereabouts runs.
func (a Adoption) findScope(f facts, t translation) (v1alpha1.Whereabouts, error) {
	namespaces := map[string]bool{}
	subnets := t.sets.Subnets()
	for _, pool := range f.pools {
		if !pool.Subnet.IsValid() || !f.includes(v1alpha1.Whereabouts{Namespace: pool.Object.Namespace, NetworkName: t.networkName}, pool) {
			continue
		}
		if _, overlaps := subnets.Overlapping(iprange.SpanOf(pool.Subnet)); overlaps {
			namespaces[pool.Object.Namespace] = true
		}
	}
	found := slices.Sorted(maps.Keys(namespaces))
	if a.PoolNamespace == "" && len(found) > 1 {
		return v1alpha1.Whereabouts{}, fmt.Errorf("the namespaces %s each have an IPPool for it; name one with --whereabouts-namespace",
			strings.Join(found, " and "))
	}
	return v1alpha1.Whereabouts{Namespace: cmp.Or(a.PoolNamespace, cmp.Or(found...), f.installedIn, "kube-system"), NetworkName: t.networkName}, nil
}

func (f facts) includes(scope v1alpha1.Whereabouts, pool *pools.Pool) bool {
	return pool.IsOf(scope, func(name string) bool { return f.nodes[name] })
}

// fitAmong takes over an IPAMRange of the plan's name, if that has all the addresses. An earlier run may have made it.
func (a Adoption) fitAmong(p *plan, existing []*v1alpha1.IPAMRange) error {
	wanted, scope := ranges.Parse(p.object), p.object.Spec.Whereabouts
	for _, object := range existing {
		other := ranges.Parse(object)
		isOneScope := scope != nil && object.Spec.Whereabouts != nil && *scope == *object.Spec.Whereabouts
		if object.Name != p.object.Name {
			if shareAddresses(wanted.Sets, other.Sets) && !isOneScope && ranges.OnOneLink(wanted, other) {
				p.note("the IPAMRange " + object.Name + " has some of the same addresses, so each goes to one pod among both; if they are on different links, give each a spec.link")
			}
			continue
		}
		if _, why := ranges.WhyClosed(other.Name(), other); why != "" {
			return errors.New(why)
		}
		isInUse := slices.ContainsFunc(p.members, member.isAdopted)
		if !isInUse && (!covers(other.Sets, wanted.Sets) || (scope != nil && !isOneScope)) {
			return fmt.Errorf("an IPAMRange named %s exists, with other addresses or another spec.whereabouts; choose a name with --range", object.Name)
		}
		p.object = object.DeepCopy()
		if a.Sticky > 0 && a.Sticky != other.Sticky {
			p.object.Spec.Sticky, p.isChanged = new(intstr.FromString(a.Sticky.String())), true
		}
	}
	return nil
}

func covers(outer, inner iprange.Sets) bool {
	return slices.EqualFunc(outer, inner, func(o, i iprange.Set) bool { return len(iprange.Difference(i.UsableSpans(), o.UsableSpans())) == 0 })
}
