package clusterplan

import (
	"context"
	"net/netip"
	"slices"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// This file decides when an adopted lease, or one pod of it, has ended.

// podHas asks the API server whether a pod still shows the address.
func podHas(ctx context.Context, c Cluster, adopted v1alpha1.AdoptedPod, addr netip.Addr) (bool, error) {
	pod, err := c.GetPod(ctx, adopted.Namespace, adopted.Name)
	if err != nil {
		return false, resource.UnlessNotFound(err)
	}
	return string(pod.UID) == string(adopted.UID) && (pod.Has(addr) || (adopted.InGuest && !pod.HasEnded())), nil
}

func anyPodHas(ctx context.Context, c Cluster, pods []v1alpha1.AdoptedPod, addr netip.Addr) (bool, error) {
	for _, adopted := range pods {
		if isShown, err := podHas(ctx, c, adopted, addr); isShown || err != nil {
			return isShown, err
		}
	}
	return false, nil
}

// isRestarting reports whether an adopted pod asks for a new address on the same boot. Its earlier sandbox
// has ended then, though the annotation stays until the new one has its addresses.
func (p *plan) isRestarting(l *v1alpha1.IPAMLease, pod v1alpha1.AdoptedPod) bool {
	request := p.requests[pod.Node]
	if request == nil || pod.Node != l.Spec.Node || request.Spec.Boot != l.Spec.Boot {
		return false
	}
	return slices.ContainsFunc(request.Spec.Open, func(ask v1alpha1.Ask) bool {
		// The UIDs say no more: a later pod of the name has replaced this one, and a static pod's is not that of its Pod.
		return ask.For.FullName() == pod.FullName() && (pod.Interface == "" || ask.For.Interface == pod.Interface)
	})
}

// adoptedPodsToCheck returns those that must be seen not to have an adopted address, before its lease goes.
func (p *plan) adoptedPodsToCheck(l *v1alpha1.IPAMLease, isFenced bool) []v1alpha1.AdoptedPod {
	return slices.DeleteFunc(slices.Clone(l.Spec.Adopted), func(pod v1alpha1.AdoptedPod) bool {
		return (isFenced && pod.Node == l.Spec.Node) || p.isRestarting(l, pod)
	})
}

// isOfRestartingPod reports whether nothing but a stale annotation keeps an adopted lease, which is then about to go.
func (p *plan) isOfRestartingPod(l *v1alpha1.IPAMLease) bool {
	return len(l.Spec.Adopted) > 0 && p.returnOf(l, l.Spec.Holder) != nil && len(p.adoptedPodsToCheck(l, false)) == 0
}

// hasNoLeaser reports whether a boot runs on a node that the chart leaves out. Only the Pod can then tell that an adopted lease has ended.
func (v *View) hasNoLeaser(h v1alpha1.Holder) bool {
	node := v.nodes[h.Node]
	return v.lists[v1alpha1.BootOf(h)] == nil && node.Runs(h.Boot) && !v.WantsLeaser(h.Node, node)
}

// adoptedOnLink leaves out the pods that are known to be on another link. They were adopted before the range named its own.
func (v *View) adoptedOnLink(l *v1alpha1.IPAMLease) []v1alpha1.AdoptedPod {
	r := v.ranges[l.Spec.Range]
	return slices.DeleteFunc(slices.Clone(l.Spec.Adopted), func(pod v1alpha1.AdoptedPod) bool {
		d := v.definitions[pod.Definition]
		isKnown := d.Name != "" // a definition that has gone, or has a slip in it, shows nothing
		usesNeighbour := d.Range != "" && v.isOnLink(r, d.Range)
		return isKnown && !usesNeighbour && !v.countsDefinition(r, pod.Definition)
	})
}

// isOfAnotherLink reports whether l was adopted, and has nothing to keep taken on its range's link.
func (v *View) isOfAnotherLink(l *v1alpha1.IPAMLease) bool {
	return len(l.Spec.Adopted) > 0 && len(l.Spec.Targets) == 0 && len(v.adoptedOnLink(l)) == 0
}

// dropStranger deletes such a lease. Its owner is forgotten first, or the range would keep the address for a stranger.
func (p *plan) dropStranger(l *v1alpha1.IPAMLease) Step {
	if s := p.sticky[l.Key()]; s != nil && s.Spec.Owner == l.Spec.Owner {
		return Forget{s}
	}
	return Release{Lease: l, Holder: l.Spec.Holder}
}

// isDuplicate reports whether several pods were found with l's address. Those of a migrating virtual machine are no duplicate.
func isDuplicate(l *v1alpha1.IPAMLease) bool { return len(l.Spec.Adopted) > 1 && l.Spec.VMI == "" }

// EndDuplicate reads a duplicate's pods again, and takes those that no longer have the address off its lease.
type EndDuplicate struct {
	Lease *v1alpha1.IPAMLease
	// OnLink are those of its pods that count.
	OnLink []v1alpha1.AdoptedPod
}

// Subject implements [Step].
func (s EndDuplicate) Subject() string { return "pods of " + s.Lease.Name }

// Take implements [Step]. If no pod is left, the lease stays as it is until its node has returned it.
func (s EndDuplicate) Take(ctx context.Context, c Cluster) (Outcome, error) {
	var left []v1alpha1.AdoptedPod
	for _, pod := range s.OnLink {
		isShown, err := podHas(ctx, c, pod, s.Lease.Addr())
		if err != nil {
			return nil, err
		}
		if isShown {
			left = append(left, pod)
		}
	}
	if len(left) == 0 || len(left) == len(s.Lease.Spec.Adopted) {
		return nil, ErrNotYet
	}
	changed := s.Lease.DeepCopy()
	changed.Spec.Adopted = left
	// A pod of the owner's name would otherwise wait for as long as the other runs.
	isOwner := func(pod v1alpha1.AdoptedPod) bool { return lease.OwnerOf(pod.Pod) == changed.Spec.Owner }
	if !slices.ContainsFunc(left, isOwner) {
		changed.Spec.Owner = lease.Owner{}
	}
	return Update{changed}.Take(ctx, c)
}
