package clusterplan

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// This file is about KubeVirt's virtual machines. One keeps its address as a sticky pod does, but for as long as
// it exists. While it migrates, its one lease has the target as a further holder.

// guest is whose a pod is.
type guest struct {
	// owner is nobody for a pod that is no virtual machine's.
	owner lease.Owner
	vmi   types.UID
	// isTarget is whether the VMI is migrating to the pod, from the node source.
	isTarget bool
	source   string
	// unreadable is why it cannot be told.
	unreadable string
}

// vms is the part of a view that is about them.
type vms struct {
	// guests has whose the pods of open requests are. A lease is in ordinary once its pod has turned out to be no VM's.
	guests   map[requestKey]guest
	ordinary map[types.UID]bool
	// hasVMs is set once any address has had one as its owner. Until then nobody need watch them.
	hasVMs bool
	// existing is by NAMESPACE/NAME, and is false for a VirtualMachine that was seen to go. It is nil while they are not known.
	existing map[string]bool
}

func newVMs() vms { return vms{guests: map[requestKey]guest{}, ordinary: map[types.UID]bool{}} }

// HasVMs reports whether the view should be told of the cluster's VirtualMachines.
func (v *View) HasVMs() bool { return v.hasVMs }

// ReplaceVMs takes NAMESPACE/NAME of all that exist.
func (v *View) ReplaceVMs(names []string) {
	if v.existing == nil {
		v.existing = map[string]bool{}
	}
	for name := range v.existing {
		v.existing[name] = false
	}
	for _, name := range names {
		v.existing[name] = true
	}
}

// PutVM takes the news that a VirtualMachine exists, or has gone. It reports whether that is news.
func (v *View) PutVM(name string, exists bool) bool {
	before, isKnown := v.existing[name]
	v.existing[name] = exists
	return !isKnown || before != exists
}

// mayExist reports whether the VM that owns an address may start again. One that was never seen may be on its way back from a backup.
func (p *plan) mayExist(s *v1alpha1.IPAMStickyAddress) bool {
	exists, wasSeen := p.existing[s.Spec.Owner.FullName()]
	return p.existing == nil || exists || (!wasSeen && s.Spec.Until.IsZero() && p.now.Sub(s.CreationTimestamp.Time) < restoreLasts)
}

// forgetGuests frees the memory of requests, leases and VMs that are no more.
func (v *View) forgetGuests() {
	maps.DeleteFunc(v.guests, func(key requestKey, _ guest) bool { return v.open[key] == nil })
	isLeased, isOwner := map[types.UID]bool{}, map[string]bool{}
	for owner := range v.owned {
		isOwner[owner.FullName()] = true
	}
	if len(v.ordinary) > 0 {
		for _, l := range v.leases {
			isLeased[l.UID] = v.ordinary[l.UID]
		}
	}
	maps.DeleteFunc(v.ordinary, func(uid types.UID, _ bool) bool { return !isLeased[uid] })
	maps.DeleteFunc(v.existing, func(name string, exists bool) bool { return !exists && !isOwner[name] })
}

// vmOnLink returns the virtual machine that owns an address on r's link, or nobody.
func (p *plan) vmOnLink(r *ranges.Range, addr netip.Addr) lease.Owner {
	for _, l := range p.leasesOnLink(r, addr) {
		if l.Spec.Owner.Kind == lease.VM {
			return l.Spec.Owner
		}
	}
	if key, isKept := p.setAsideOnLink(r, addr); isKept && p.leases[key] == nil && p.sticky[key].Spec.Owner.Kind == lease.VM {
		return p.sticky[key].Spec.Owner
	}
	return lease.Owner{}
}

// guestOf returns whose a request's pod is. Until that is known, the request gets no address at all, and answer may say why.
func (p *plan) guestOf(a asker) (g guest, answer lease.Answer, isKnown bool) {
	g, isKnown = p.guests[a.requestKey]
	switch {
	case !isKnown:
		p.add(Identify{request: a.requestKey, pod: a.For})
		return g, answer, false
	case g.unreadable != "":
		return g, lease.Answer{Outcome: lease.Unreadable, Message: g.unreadable}, false
	case g.isTarget && p.hasEarlierLeaser(g.source):
		return g, waiting("the virtual machine runs on node " + g.source + ", whose leaser must be upgraded before it can share an address"), false
	case g.isTarget && (!p.hasReadPods || p.hasUnidentifiedLease(g.source, g.owner.Namespace)):
		return g, waiting("the monitor has yet to find which addresses the virtual machine has"), false
	}
	return g, answer, true
}

// needsOwner reports whether a lease's pod may be a virtual machine that got its address before the monitor knew of those.
func (p *plan) needsOwner(l *v1alpha1.IPAMLease, listed *v1alpha1.ListedLease) bool {
	return listed != nil && listed.Pod.MayBeVM() && l.UID != "" && l.Spec.VMI == "" && !p.ordinary[l.UID] && p.open[requestOf(l.Spec.Holder)] == nil
}

func (p *plan) hasUnidentifiedLease(node, namespace string) bool {
	request := p.requests[node]
	if request == nil {
		return false
	}
	for _, network := range request.Spec.Networks {
		for i, listed := range network.Leases {
			l := p.leases[v1alpha1.Key{Range: network.Range, Address: listed.Address}]
			if listed.Pod.Namespace == namespace && listed.Pod.MayBeVM() && (l == nil || p.needsOwner(l, &network.Leases[i])) {
				return true
			}
		}
	}
	return false
}

// migrationSource lets a target join the lease of its own VMI. Any other pod of the virtual machine waits until that has gone.
func (p *plan) migrationSource(a asker, addr netip.Addr) (s source, isMigration bool) {
	l := p.leases[v1alpha1.KeyOf(a.Range, addr)]
	if !a.isTarget || l == nil || l.Spec.VMI != a.vmi || p.isLeaving(l) {
		return s, false
	}
	// It does not queue: the target of a migration that has failed may have asked earlier, and waits for the lease to go.
	s = source{addr: addr, isFree: l.UID != "", joins: l}
	if slices.ContainsFunc(l.Holders(), func(h v1alpha1.Holder) bool { return h.Node == a.node }) { // a node has one file for an address
		s.isFree, s.steps = false, p.release(l, true)
		s.answer = waiting(fmt.Sprintf("the virtual machine's earlier pod on node %s still has %s", a.node, addr))
	}
	return s, true
}

// whyTargetCannotMove is for a target that could not join a lease which its guest has. Another address would be of no use to
// the guest, and its own would go to a pod once the source had ended.
func (p *plan) whyTargetCannotMove(a asker) string {
	for _, key := range p.owned[a.owner] {
		l := p.leases[key]
		switch {
		case !a.isTarget || l == nil || l.Spec.VMI != a.vmi || !p.isOnLink(a.r, key.Range):
		case key.Range != a.Range:
			return fmt.Sprintf("the virtual machine has %s from the IPAMRange %s; restart it, so that it has that from %s, and can migrate", key.Addr(), key.Range, a.Range)
		case a.share.SetOf(key.Addr()) < 0:
			return fmt.Sprintf("the virtual machine has %s, and no range of the IPAMRange %s with that address selects node %s", key.Addr(), a.Range, a.node)
		}
	}
	return ""
}

// withHolder adds one by a conditional update. A second lease would be unsafe with two monitors, since each could miss the other's.
func withHolder(l *v1alpha1.IPAMLease, h v1alpha1.Holder) Update {
	joined := l.DeepCopy()
	joined.Spec.Targets = append(joined.Spec.Targets, h)
	joined.SetOurLabels()
	return Update{joined}
}

// Identify finds whose a pod is, for an open request or for a lease that has no owner yet.
type Identify struct {
	request requestKey
	lease   *v1alpha1.IPAMLease
	pod     lease.Pod
}

// Subject implements [Step].
func (s Identify) Subject() string {
	if s.lease != nil {
		return "lease " + s.lease.Name
	}
	return "guest " + s.request.node + "/" + string(s.request.id)
}

// Take implements [Step].
func (s Identify) Take(ctx context.Context, c Cluster) (Outcome, error) {
	g, err := findGuest(ctx, c, s.request.node, s.pod)
	switch {
	case s.lease == nil:
		if err != nil {
			g.unreadable = fmt.Sprintf("the monitor cannot tell which virtual machine %s is of: %s", s.pod.FullName(), err)
		}
		return func(v *View) { v.guests[s.request] = g }, nil
	case err != nil:
		return nil, err
	case g.vmi == "":
		return func(v *View) { v.ordinary[s.lease.UID] = true }, nil
	}
	owned := s.lease.DeepCopy()
	owned.Spec.Owner, owned.Spec.VMI = g.owner, g.vmi
	return Update{owned}.Take(ctx, c)
}

// findGuest goes by UIDs and by the pod's controller, which are of the pod's own namespace. Its labels can say only that it is a target.
func findGuest(ctx context.Context, c Cluster, node string, named lease.Pod) (guest, error) {
	pod, err := c.GetPod(ctx, named.Namespace, named.Name)
	if err != nil {
		return guest{}, resource.UnlessNotFound(err)
	}
	controller := pod.ControllingVMI()
	if controller == nil || pod.Spec.NodeName != node || (named.UID != "" && string(named.UID) != string(pod.UID)) {
		return guest{}, nil
	}
	vmi, err := c.GetVMI(ctx, pod.Namespace, controller.Name)
	if err != nil || vmi.UID != controller.UID || !vmi.GivesToGuest(named.Interface) {
		return guest{}, resource.UnlessNotFound(err)
	}
	g := guest{owner: vmi.OwnerOf(named.Interface), vmi: vmi.UID, source: vmi.Status.NodeName}
	name := pod.Annotations[foreign.MigrationNameAnnotation]
	if name == "" {
		return g, nil
	}
	migration, err := c.GetMigration(ctx, pod.Namespace, name)
	if err != nil {
		return g, resource.UnlessNotFound(err)
	}
	isNamed := string(migration.UID) == pod.Labels[foreign.MigrationUIDLabel]
	g.isTarget = isNamed && migration.Spec.VMIName == vmi.Name && !migration.IsFinished()
	return g, nil
}
