package clusterplan

import (
	"context"
	"maps"
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// This file adopts what running Pods show with no lease: the addresses of another IPAM, and those whose leases were lost.

// readings is the part of a view that says for what the Pods have been read.
type readings struct {
	// read has each range as it was when the last reading began.
	read map[ident.RangeName]*ranges.Range
	// vouched has the addresses of each range that may be leased, since no Pod can show one that the view does not know of.
	vouched     map[ident.RangeName]vouch
	hasReadPods bool
	// readErr is why the last reading has failed.
	readErr error
}

type vouch struct {
	uid       types.UID
	addresses iprange.Spans
}

func newReadings() readings { return readings{read: map[ident.RangeName]*ranges.Range{}} }

// vouchForServedRanges lets a new monitor serve at once the ranges that the last one has served as they are.
func (v *View) vouchForServedRanges() {
	if v.vouched != nil || !v.isListed {
		return
	}
	v.vouched = map[ident.RangeName]vouch{}
	for key := range v.leases {
		r := v.ranges[key.Range]
		if r != nil && r.Object.Status.ObservedGeneration == r.Object.Generation && !wasReading(r.Object) {
			v.vouched[key.Range] = vouch{r.Object.UID, r.Addresses}
		}
	}
}

func wasReading(object *v1alpha1.IPAMRange) bool {
	ready := meta.FindStatusCondition(object.Status.Conditions, v1alpha1.Ready)
	return ready != nil && ready.Reason == v1alpha1.ReadingPods
}

// whyUnread says why a range that is new, has been widened or has gained a network makes no lease yet. Otherwise it returns "".
func (v *View) whyUnread(r *ranges.Range) string {
	vouched := v.vouched[r.Name()]
	if vouched.uid == r.Object.UID && (slices.Equal(r.Addresses, vouched.addresses) || len(iprange.Difference(r.Addresses, vouched.addresses)) == 0) {
		return ""
	}
	why := "the IPAMRange " + r.Object.Name + " makes no lease until the monitor has read which of its addresses running pods have"
	if v.readErr != nil {
		why += ": " + v.readErr.Error()
	}
	return why
}

// Reading is one pass over the cluster's Pods. It touches no view until it is handed to [View.SeePods], so it can be slow.
type Reading struct {
	ranges    []*ranges.Range
	addresses iprange.Spans
	shown     []shown
	// launchers are the pods that may be virtual machines'. They are looked at once the VMIs have been listed.
	launchers []*foreign.Pod
	// Namespaces has the labels of each, and is needed only if [Reading.NeedsNamespaces].
	Namespaces map[string]map[string]string
}

// shown is one address on one interface of a running pod.
type shown struct {
	v1alpha1.AdoptedPod
	addr  netip.Addr
	owner lease.Owner
	vmi   types.UID
}

// NewReading returns nil unless some range has changed or gained a definition since the Pods were read for it, or `kubectl ipam adopt` has asked.
func (v *View) NewReading() *Reading {
	if !v.isListed {
		return nil
	}
	reading, isDue := new(Reading), false
	var spans []iprange.Span
	for _, name := range slices.Sorted(maps.Keys(v.ranges)) {
		r, read := v.ranges[name], v.read[name]
		if r.IsOpen() {
			isDue = isDue || !read.HasSpecOf(r.Object) || askedReading(read) != askedReading(r)
			reading.ranges, spans = append(reading.ranges, r), append(spans, r.Addresses...)
		}
	}
	if !isDue {
		return nil
	}
	reading.addresses = iprange.Merge(spans)
	return reading
}

func askedReading(r *ranges.Range) string {
	if r == nil {
		return ""
	}
	return r.Object.Annotations[v1alpha1.ReadPodsAnnotation]
}

// NeedsNamespaces reports whether any range selects some.
func (r *Reading) NeedsNamespaces() bool {
	return slices.ContainsFunc(r.ranges, func(r *ranges.Range) bool { return r.SelectsNamespaces })
}

// NeedsVMIs reports whether [Reading.AddVMIs] must follow the last Pod.
func (r *Reading) NeedsVMIs() bool { return len(r.launchers) > 0 }

// AddPod keeps only what a pod has of the ranges.
func (r *Reading) AddPod(pod *foreign.Pod) {
	if pod.With("").MayBeVM() && pod.ControllingVMI() != nil {
		r.launchers = append(r.launchers, pod)
		pod.Annotations = map[string]string{foreign.NetworkStatusAnnotation: pod.Annotations[foreign.NetworkStatusAnnotation]}
		pod.Labels = nil
		return
	}
	r.add(pod, nil)
}

// AddVMIs takes all that the cluster has, by UID.
func (r *Reading) AddVMIs(all map[types.UID]*foreign.VMI) {
	for _, pod := range r.launchers {
		vmi := all[pod.ControllingVMI().UID]
		if vmi != nil && vmi.Namespace != pod.Namespace {
			vmi = nil
		}
		r.add(pod, vmi)
	}
	r.launchers = nil
}

// add takes a pod with its VMI, which is nil for an ordinary one.
func (r *Reading) add(pod *foreign.Pod, vmi *foreign.VMI) {
	isOfRanges := func(addr netip.Addr) bool { _, found := r.addresses.Find(addr); return found }
	for _, i := range pod.Interfaces() {
		s := shown{AdoptedPod: v1alpha1.AdoptedPod{Pod: pod.With(i.Name), Node: pod.Spec.NodeName, Definition: i.Definition}}
		own, ofGuest, hasGuest := i.Addresses(), []netip.Addr(nil), vmi != nil && vmi.GivesToGuest(i.Name)
		if hasGuest {
			ofGuest = slices.DeleteFunc(vmi.GuestAddresses(i.Name), func(addr netip.Addr) bool { return !isOfRanges(addr) })
		}
		all := slices.Concat(own, ofGuest)
		slices.SortFunc(all, netip.Addr.Compare)
		for _, addr := range slices.Compact(all) {
			s.addr, s.InGuest, s.owner, s.vmi = addr, !slices.Contains(own, addr), lease.OwnerOf(s.Pod), ""
			if hasGuest && isVirtualMachines(addr, own, ofGuest) {
				s.owner, s.vmi = vmi.OwnerOf(i.Name), vmi.UID
			}
			if isOfRanges(addr) {
				r.shown = append(r.shown, s)
			}
		}
	}
}

// isVirtualMachines picks the pod's own addresses, unless the guest has only others of their family, as after a migration
// under another IPAM. Then it is the guest's first. Any that the guest has added for itself is taken only while this pod runs.
func isVirtualMachines(addr netip.Addr, own, ofGuest []netip.Addr) bool {
	ofFamily := slices.DeleteFunc(slices.Clone(ofGuest), func(other netip.Addr) bool { return other.Is4() != addr.Is4() })
	isOwn := func(addr netip.Addr) bool { return slices.Contains(own, addr) }
	if len(ofFamily) == 0 || slices.ContainsFunc(ofFamily, isOwn) {
		return isOwn(addr)
	}
	return addr == ofFamily[0]
}

// SeePods takes a reading that has ended. If it has failed, nothing of it counts.
func (v *View) SeePods(reading *Reading, err error) {
	if v.readErr = err; err != nil {
		return
	}
	v.vouchForServedRanges()
	for _, s := range reading.shown {
		// The range that the pod's definition uses comes first, and the others on its link then find the address taken.
		used := v.definitions[s.Definition].Range
		for _, isUsed := range []bool{true, false} {
			for _, r := range reading.ranges {
				if (r.Name() == used) == isUsed && v.counts(r, s, reading.Namespaces[s.Namespace]) {
					v.expectLease(r, s)
				}
			}
		}
	}
	clear(v.read)
	for _, r := range reading.ranges {
		v.read[r.Name()], v.vouched[r.Name()] = r, vouch{r.Object.UID, r.Addresses}
	}
	v.hasReadPods = true
}

// counts reports whether what a pod shows is taken in r. A pod's author can write the annotation, so only the selected namespaces count.
func (v *View) counts(r *ranges.Range, s shown, namespaceLabels map[string]string) bool {
	return r.SetOf(s.addr) >= 0 && v.countsDefinition(r, s.Definition) && r.WhyNotFor(s.Namespace, namespaceLabels) == ""
}

// countsDefinition is true of all, unless r names its link. Then it is of those that use r, or are being adopted into it.
func (v *View) countsDefinition(r *ranges.Range, name string) bool {
	if r.Link() == "" {
		return true
	}
	_, isAdopted := r.Object.AdoptedDefinitions()[name]
	return v.definitions[name].Range == r.Name() || isAdopted
}

// expectLease notes the lease that a pod's address should have, unless the view has it or expects it already.
func (v *View) expectLease(r *ranges.Range, s shown) {
	for _, key := range v.at(s.addr).others {
		for _, m := range v.missing[key] {
			if v.isOnLink(r, key.Range) && slices.ContainsFunc(m.Spec.Adopted, s.isSamePod) {
				return
			}
		}
	}
	for _, e := range v.besideOf(r).Entries(s.addr) {
		if e.Pod == s.FullName() {
			s.Sandbox = e.ID
		}
	}
	spec := v1alpha1.LeaseSpec{
		Key: v1alpha1.KeyOf(r.Name(), s.addr), Holder: v.holderOfShown(s), Owner: s.owner, VMI: s.vmi, Adopted: []v1alpha1.AdoptedPod{s.AdoptedPod},
	}
	if r.Link() != "" || v.definitions[s.Definition].Range == r.Name() { // the pod is on r's link, whatever becomes of its definition
		spec.Adopted[0].Definition = ""
	}
	if l := v1alpha1.NewLease(spec, v1alpha1.LeaseStatus{}); v.isStillShown(&missingLease{IPAMLease: l}) {
		v.miss(l)
	}
}

func (s shown) isSamePod(other v1alpha1.AdoptedPod) bool { return other.UID == s.UID }

// holderOfShown takes the pod's node to be in the boot that its Node names, or else the last that is known under its name.
func (v *View) holderOfShown(s shown) v1alpha1.Holder {
	node, d := v.nodes[s.Node], v.definitions[s.Definition]
	h := v1alpha1.Holder{
		Node: s.Node, NodeUID: node.UID, GoesWithNode: node.GoesWithMachine, Identity: lease.Identity{Boot: node.Boot},
		Network: d.Name, DataDir: d.DataDir, Request: lease.RequestID("adopted-" + s.UID),
	}
	if !h.Network.Valid() { // the definition is not one that can be read, so no reservation will have the address
		h.Network, h.DataDir = "adopted", ident.DefaultDataDir
	}
	request := v.requests[s.Node]
	if request != nil && (h.Boot == "" || h.Boot == request.Spec.Boot) {
		h.Identity = request.Spec.Identity
	}
	for boot := range v.fences {
		if boot.Node == s.Node && h.Boot == "" {
			h.Boot = boot.ID
		}
	}
	return h
}

// isStillShown reports whether an adopted lease that is missing still tells the view something.
func (v *View) isStillShown(m *missingLease) bool {
	if v.isFenced(m.Spec.Range, m.Spec.Holder) || len(v.adoptedOnLink(m.IPAMLease)) == 0 {
		return false
	}
	for _, l := range v.leasesOnLink(v.ranges[m.Spec.Range], m.Addr()) {
		isOwnerKnown := m.Spec.VMI == "" || l.Spec.VMI != ""
		if l.UID != "" && isOwnerKnown && !slices.ContainsFunc(m.Spec.Adopted, func(pod v1alpha1.AdoptedPod) bool { return !v.standsFor(l, pod) }) {
			return false
		}
	}
	return true
}

// standsFor reports whether a lease keeps its address taken for as long as this pod has it.
func (v *View) standsFor(l *v1alpha1.IPAMLease, pod v1alpha1.AdoptedPod) bool {
	if slices.ContainsFunc(l.Spec.Adopted, func(other v1alpha1.AdoptedPod) bool { return other.UID == pod.UID }) {
		return true
	}
	return slices.ContainsFunc(l.Holders(), func(h v1alpha1.Holder) bool {
		listed := v.listingOf(l.Key(), h)
		isPods := listed != nil && listed.Pod.FullName() == pod.FullName()
		return h.Node == pod.Node && (isPods || (len(l.Spec.Adopted) == 0 && v.hasEarlierLeaser(h.Node)))
	})
}

// adopt brings a missing adopted lease about. If the address has a lease for something else, the pods are read again, since they may have ended.
func (p *plan) adopt(m *missingLease) {
	leases := p.leasesOnLink(p.ranges[m.Spec.Range], m.Addr())
	if len(leases) == 0 {
		p.remake(m.Spec)
		return
	}
	l, pod := leases[0], m.Spec.Adopted[0]
	changed := l.DeepCopy()
	switch {
	case p.standsFor(l, pod) && l.Spec.VMI == "" && m.Spec.VMI != "":
		changed.Spec.Owner, changed.Spec.VMI = m.Spec.Owner, m.Spec.VMI
	case len(l.Spec.Adopted) > 0:
		changed.Spec.Adopted = append(changed.Spec.Adopted, slices.DeleteFunc(slices.Clone(m.Spec.Adopted),
			func(pod v1alpha1.AdoptedPod) bool { return p.standsFor(l, pod) })...)
	default:
		p.add(Recheck{m})
		return
	}
	p.add(Update{changed})
}

// Recheck reads again the pods that showed an address which is leased to something else.
type Recheck struct{ missing *missingLease }

// Subject implements [Step].
func (s Recheck) Subject() string {
	return "pods of " + s.missing.Name + " " + string(s.missing.Spec.Request)
}

// Take implements [Step].
func (s Recheck) Take(ctx context.Context, c Cluster) (Outcome, error) {
	switch isShown, err := anyPodHas(ctx, c, s.missing.Spec.Adopted, s.missing.Addr()); {
	case err != nil:
		return nil, err
	case isShown:
		return func(*View) { s.missing.isChecked = true }, ErrNotYet
	}
	return func(v *View) { v.stopMissing(s.missing) }, nil
}
