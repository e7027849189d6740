package adopt

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/controller/internal/shared/lending"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/whereabouts"
)

// This file decides, from the cluster's objects alone, what an adoption writes.

// facts are those objects.
type facts struct {
	definitions []*definition
	ranges      []*lending.IPAMRange
	pools       []*lending.Pool
	nodes       map[string]*lending.NodeObject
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
	object *lending.IPAMRange
	// isChanged is whether one that exists needs its new spec.
	isChanged bool
	members   []member
	// sharing has every definition whose pods have addresses of the range, by NAMESPACE/NAME.
	sharing map[string]network
	notes   []string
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
	return p.members[0].keeper()
}

// edits returns the definitions that have yet to be changed, as they should be.
func (p *plan) edits() (all []*definition) {
	for _, m := range p.members {
		if !m.isAdopted() {
			all = append(all, m.edited(m.ipam(p.name()), string(m.now.IPAM())))
		}
	}
	return all
}

func (a Adoption) plan(f facts, first network) (*plan, error) {
	t, err := first.translate(f.flatFile)
	if err != nil {
		return nil, err
	}
	p := &plan{members: []member{{first, t}}, sharing: map[string]network{first.fullName(): first}, notes: t.notes}
	for _, d := range f.definitions {
		if d.fullName() != first.fullName() {
			p.consider(d, f.flatFile, a.DryRun != nil)
		}
	}
	spec := maps.Clone(t.spec)
	if a.Sticky > 0 {
		spec["sticky"] = encode(a.Sticky.String())
	}
	if first.usedWhereabouts() {
		scope, err := a.findScope(f, t)
		if err != nil {
			return nil, err
		}
		spec["whereabouts"] = encode(scope)
	}
	name := a.Range
	for _, m := range p.members {
		name = cmp.Or(m.now.SharedRange(), name)
	}
	p.object = &lending.IPAMRange{Spec: encode(spec)}
	p.object.Name = string(cmp.Or(name, ident.RangeNameFor(first.Name)))
	return p, a.fitAmong(p, f.ranges)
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
func (p *plan) consider(d *definition, flatFile whereabouts.Keys, isDryRun bool) {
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
	if !isOneScope && !isOneLink {
		p.note(n.fullName() + " has some of the same addresses, and is left alone; on one link with this, two pods can get one")
		return
	}
	p.sharing[n.fullName()] = n
	var why string
	switch {
	case err != nil:
		why = err.Error()
	case !bytes.Equal(encode(t.spec), encode(first.spec)):
		why = "its ranges or its gateway differ"
	case n.isAdopted() && first.isAdopted() && n.now.SharedRange() != first.now.SharedRange():
		why = "it uses the shared range " + string(n.now.SharedRange())
	case n.keeper() != "" && !n.isAdopted() && !isDryRun:
		why = n.keeper() + " would put it back"
	default:
		p.members = append(p.members, member{n, t})
		p.note(n.fullName() + " has the same range, and is adopted with it")
		for _, text := range t.notes {
			p.note(text)
		}
		return
	}
	consequence := "it can still give a pod an address that another has"
	if isOneScope {
		consequence = "whereabouts keeps the two apart for as long as it is installed"
	}
	p.note(fmt.Sprintf("%s shares addresses with it, and is not adopted, since %s; %s", n.fullName(), why, consequence))
}

// findScope goes by the flag, then by the pools that there are, and then by where whereabouts runs.
func (a Adoption) findScope(f facts, t translation) (lending.Scope, error) {
	namespaces := map[string]bool{}
	subnets := t.sets.Subnets()
	for _, pool := range f.pools {
		if !pool.Subnet.IsValid() || !f.includes(lending.Scope{Namespace: pool.Object.Namespace, NetworkName: t.networkName}, pool) {
			continue
		}
		if _, overlaps := subnets.Overlapping(iprange.SpanOf(pool.Subnet)); overlaps {
			namespaces[pool.Object.Namespace] = true
		}
	}
	found := slices.Sorted(maps.Keys(namespaces))
	if a.PoolNamespace == "" && len(found) > 1 {
		return lending.Scope{}, fmt.Errorf("the namespaces %s each have an IPPool for it; name one with --whereabouts-namespace",
			strings.Join(found, " and "))
	}
	return lending.Scope{Namespace: cmp.Or(a.PoolNamespace, cmp.Or(found...), f.installedIn, "kube-system"), NetworkName: t.networkName}, nil
}

func (f facts) includes(scope lending.Scope, pool *lending.Pool) bool {
	return scope.Includes(pool, func(name string) bool { return f.nodes[name] != nil })
}

// fitAmong takes over an IPAMRange of the plan's name, if that has all the addresses. An earlier run may have made it.
func (a Adoption) fitAmong(p *plan, ranges []*lending.IPAMRange) error {
	wanted := lending.NewRange(p.object)
	for _, object := range ranges {
		other := lending.NewRange(object)
		isOneScope := wanted.Whereabouts != nil && other.Whereabouts != nil && *wanted.Whereabouts == *other.Whereabouts
		if object.Name != p.object.Name {
			if shareAddresses(wanted.Sets, other.Sets) && !isOneScope {
				p.note("the IPAMRange " + object.Name + " has some of the same addresses; on one link with this, two pods can get one")
			}
			continue
		}
		if why := lending.WhyClosed(other.Name(), other); why != "" {
			return errors.New(why)
		}
		isInUse := slices.ContainsFunc(p.members, member.isAdopted)
		if !isInUse && (!covers(other.Sets, wanted.Sets) || (wanted.Whereabouts != nil && !isOneScope)) {
			return fmt.Errorf("an IPAMRange named %s exists, with other addresses or another spec.whereabouts; choose a name with --range", object.Name)
		}
		var spec keys
		_ = json.Unmarshal(object.Spec, &spec) // it has been checked
		if a.Sticky > 0 && a.Sticky != other.Sticky {
			spec["sticky"], p.isChanged = encode(a.Sticky.String()), true
		}
		p.object = &lending.IPAMRange{Meta: object.Meta, Spec: encode(spec)}
	}
	return nil
}

func covers(outer, inner iprange.Sets) bool {
	return slices.EqualFunc(outer, inner, func(o, i iprange.Set) bool { return len(iprange.Difference(i.UsableSpans(), o.UsableSpans())) == 0 })
}
