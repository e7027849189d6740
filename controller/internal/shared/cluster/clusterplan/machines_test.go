package clusterplan

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/cluster/pools"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/nodeplan"
	"github.com/ipamlocal/ipam-local/internal/lease"
	"github.com/ipamlocal/ipam-local/internal/whereabouts"
)

// This file has the moves of pods, plugins and leasers. Every decision of a leaser's is made by Node.Next or Node.IsConfirmedBy.

const vmName = "vm"

// trace is what the node shows. A lease's mark stands in for a file that was lost.
func (m *machine) trace(key v1alpha1.Key) nodeplan.Trace {
	shows := func(p pod) bool {
		return !p.isForeign && p.need.Range == key.Range && slices.Contains(p.addrs, key.Addr()) && (p.hasFile || m.held[key].WasUsed)
	}
	switch {
	case slices.ContainsFunc(m.pods, shows):
		return nodeplan.Reserved
	case slices.Contains(m.warm, key):
		return nodeplan.Cooling
	}
	return nodeplan.Cooled
}

func (m *machine) isWaiting(name nodeplan.WaiterID) bool {
	return slices.ContainsFunc(m.pods, func(p pod) bool { return p.name == name && p.addrs == nil })
}

// choose is the plugin's ADD. It returns nil unless the node has a lease from every range set.
func (w *world) choose(m *machine, p pod) (addrs []netip.Addr) {
	share, _ := w.ranges[p.need.Range].ShareOf(m.name, foreign.NodeFacts{UID: "any", Labels: m.labels})
	held := nodeplan.InKeyOrder(m.held)
	for i := range share {
		requested := slices.IndexFunc(p.need.Addresses, func(addr netip.Addr) bool { return share.SetOf(addr) == i })
		at := slices.IndexFunc(held, func(h nodeplan.Held) bool {
			fits, isOwn := h.Owner == p.need.Owner && (h.Waiter == p.name || !m.isWaiting(h.Waiter)), p.need.Owner.Kind != lease.Nobody
			if p.need.For.MayBeVM() || h.Pod.MayBeVM() {
				fits, isOwn = h.Waiter == p.name, true
			}
			if requested >= 0 {
				fits, isOwn = fits && h.Addr() == p.need.Addresses[requested], true
			}
			trace := m.trace(h.Key)
			return fits && h.Range == p.need.Range && share.SetOf(h.Addr()) == i && h.Readiness == nodeplan.Usable &&
				(trace == nodeplan.Cooled || (trace == nodeplan.Cooling && isOwn))
		})
		if at < 0 {
			return nil
		}
		addrs = append(addrs, held[at].Addr())
	}
	return addrs
}

func (w *world) tryPod(i, at int) {
	m := w.editMachine(i)
	p := &m.pods[at]
	p.addrs, p.hasFile = w.choose(m, *p), true
	for _, addr := range p.addrs {
		key := v1alpha1.KeyOf(p.need.Range, addr)
		h := m.held[key]
		h.WasUsed, h.Waiter, h.Pod = true, "", p.need.For
		m.held[key] = h
		// The ADD's mark tells the leaser that what it saw is out of date.
		m.giveUps = slices.DeleteFunc(slices.Clone(m.giveUps), func(h nodeplan.Held) bool { return h.Key == key })
		m.warm = slices.DeleteFunc(m.warm, func(other v1alpha1.Key) bool { return other == key })
	}
	if p.addrs != nil && w.hasMultus {
		w.writePod(m, *p)
	}
}

// writePod writes the Pod as Multus would, with the addresses that it has now.
func (w *world) writePod(m *machine, p pod) {
	object := &foreign.Pod{Spec: foreign.PodSpec{NodeName: m.name}}
	if old := w.api.pods[p.need.For.Name]; old != nil {
		object = old.DeepCopy()
	}
	object.Namespace, object.Name, object.UID = "default", p.need.For.Name, types.UID(p.need.For.UID)
	status, _ := json.Marshal(p.addrs)
	metav1.SetMetaDataAnnotation(&object.ObjectMeta, foreign.NetworkStatusAnnotation, `[{"name":"net","interface":"net1","ips":`+string(status)+`}]`)
	w.editAPI().pods[object.Name] = object
}

// newPod returns the next, and writes the Pod of a virtual machine's.
func (w *world) newPod(m *machine, wish wish) pod {
	name := "pod" + strconv.Itoa(w.started)
	w.started++
	p := pod{name: nodeplan.WaiterID(name), need: wish.need(name)}
	if wish.vm == notAVM {
		return p
	}
	object := &foreign.Pod{Spec: foreign.PodSpec{NodeName: m.name}}
	w.migration = ""
	if wish.vm == vmStarts {
		w.vmi = types.UID("run-of-" + name)
	} else {
		w.migration = "to-" + name
		object.Labels = map[string]string{foreign.MigrationUIDLabel: w.migration}
		object.Annotations = map[string]string{foreign.MigrationNameAnnotation: w.migration}
	}
	p.vmi = w.vmi
	object.Namespace, object.Name, object.UID = "default", p.need.For.Name, types.UID(p.need.For.UID)
	object.OwnerReferences = []metav1.OwnerReference{{APIVersion: "kubevirt.io/v1", Kind: "VirtualMachineInstance", Name: vmName, UID: w.vmi, Controller: new(true)}}
	w.editAPI().pods[object.Name] = object
	return p
}

func (w *world) podMoves(i int) (all []move) {
	m := w.machines[i]
	if w.started < len(w.pods) && w.pods[w.started].on == m.name {
		all = append(all, move{m.name, "starts a pod", func(w *world) {
			m := w.editMachine(i)
			m.pods = append(m.pods, w.newPod(m, w.pods[w.started]))
			w.tryPod(i, len(m.pods)-1)
		}})
	}
	for at, p := range m.pods {
		if p.addrs == nil && w.choose(m, p) != nil {
			all = append(all, move{m.name, "gives a pod its addresses", func(w *world) { w.tryPod(i, at) }})
		}
		if w.ended < w.mayEnd {
			all = append(all, move{m.name, "ends a pod, or its ADD gives up", func(w *world) { w.endPod(i, at) }})
		}
		if w.ended < w.mayEnd && w.hasMultus && p.addrs != nil {
			all = append(all, move{m.name, "makes a pod's sandbox again", func(w *world) { w.endSandbox(i, at) }})
		}
	}
	if len(m.warm) > 0 {
		all = append(all, move{m.name, "cools", func(w *world) { w.editMachine(i).warm = nil }})
	}
	return all
}

// endSandbox leaves the pod waiting, and its annotation as it was.
func (w *world) endSandbox(i, at int) {
	m := w.editMachine(i)
	p := &m.pods[at]
	for _, addr := range p.addrs {
		if w.ranges[p.need.Range].Cooldown > 0 && !p.isForeign {
			m.warm = append(m.warm, v1alpha1.KeyOf(p.need.Range, addr))
		}
	}
	p.addrs, p.isForeign = nil, false
	w.ended++
}

func (w *world) endPod(i, at int) {
	w.endSandbox(i, at)
	m := w.machines[i]
	w.deletePod(m.pods[at])
	m.pods = slices.Delete(m.pods, at, at+1)
}

func (w *world) deletePod(p pod) {
	if w.api.pods[p.need.For.Name] != nil {
		delete(w.editAPI().pods, p.need.For.Name)
	}
}

func (w *world) leaserMoves(i int) []move {
	m := w.machines[i]
	var all []move
	if len(m.giveUps) > 0 {
		all = append(all, move{m.name, "gives a lease up", func(w *world) {
			m := w.editMachine(i)
			delete(m.held, m.giveUps[0].Key)
			m.giveUps = m.giveUps[1:]
		}})
	} else if m.ids < w.mostRequests {
		all = append(all, move{m.name, "takes a step", func(w *world) { w.think(i, anyNumber, false) }})
	}
	if m.isCutOff {
		return all
	}
	if m.wanted != nil {
		all = append(all, move{m.name, "writes its request", func(w *world) { w.publish(i) }})
	}
	for _, h := range nodeplan.InKeyOrder(m.held) {
		if h.Readiness == nodeplan.Unconfirmed {
			return append(all, move{m.name, "confirms a lease", func(w *world) { w.confirm(i, h) }})
		}
		if h.Readiness == nodeplan.Occupied && !w.isAnswered(m, h.Addr()) {
			return append(all, move{m.name, "finds an address vacated", func(w *world) { h.Readiness = nodeplan.Vacated; w.editMachine(i).held[h.Key] = h }})
		}
	}
	return all
}

const anyNumber = 1 << 30

// observe gathers what a leaser knows.
func (w *world) observe(m *machine) nodeplan.Node {
	seen := w.api
	if m.stale != nil {
		seen = m.stale
	}
	n := nodeplan.Node{
		Name: m.name, EarlierNames: m.earlierNames, Identity: m.Identity,
		Now: epoch, InTouch: true, Facts: seen.nodes[m.name], Ranges: w.ranges, Held: m.held, WasOpen: m.open,
		Leases: map[v1alpha1.Key]*v1alpha1.IPAMLease{}, Traces: map[v1alpha1.Key]nodeplan.Trace{}, CooledAt: map[v1alpha1.Key]time.Time{},
		Waiters: map[nodeplan.WaiterID]lease.Need{}, Spares: map[lease.Network]int{},
		NewID: func() lease.RequestID { m.ids++; return lease.RequestID(m.Boot + "-" + strconv.Itoa(m.ids)) },
	}
	for _, l := range seen.leases {
		if slices.ContainsFunc(l.Holders(), func(h v1alpha1.Holder) bool { return h.Node == m.name }) {
			n.Leases[l.Key()] = l
		}
	}
	if m.mustRebuild {
		m.rebuild(n)
	}
	for _, key := range slices.AppendSeq(slices.Collect(maps.Keys(n.Leases)), maps.Keys(m.held)) {
		n.Traces[key], n.CooledAt[key] = m.trace(key), epoch.Add(time.Second)
	}
	for _, p := range m.pods {
		if p.addrs == nil {
			n.Waiters[p.name] = p.need
		}
		n.Spares[p.need.Network] = w.spares
	}
	for _, c := range byName(seen.calls) {
		if c.Spec.Node == "" || c.Spec.Node == m.name {
			n.RollCalls = append(n.RollCalls, c.Name)
		}
	}
	if request := seen.requests[m.name]; request != nil {
		n.Written = *request
	}
	return n
}

// rebuild does what the leaser's disk does for each reservation that has no lease's file.
func (m *machine) rebuild(n nodeplan.Node) {
	m.mustRebuild = false
	for _, p := range m.pods {
		for _, addr := range p.addrs {
			key := v1alpha1.KeyOf(p.need.Range, addr)
			h := nodeplan.Held{Key: key, Network: p.need.Network, Request: "rebuilt", Readiness: nodeplan.Rebuilt, Pod: p.need.For, WasUsed: true}
			if l := n.Leases[key]; l != nil && l.Spec.Boot == m.Boot {
				h.Request, h.Owner = l.Spec.Request, l.Spec.Owner
			}
			if p.hasFile && !p.isForeign {
				m.held[key] = h
			}
		}
	}
}

// think takes at most so many leases, since the leaser can crash between two.
func (w *world) think(i, mostTaken int, isStopping bool) {
	m := w.editMachine(i)
	n := w.observe(m)
	n.IsStopping = isStopping
	step := n.Next()
	m.open, m.giveUps = step.Open, step.GiveUp
	for _, t := range step.Take[:min(len(step.Take), mostTaken)] {
		m.held[t.Lease.Key()] = t.Held()
	}
	if len(step.Take)+len(step.GiveUp) == 0 {
		m.wanted = &step.Request
		if n.Written.Name != "" && specText(&n.Written.Spec) == specText(&step.Request) {
			m.wanted = nil
		}
	}
	// An ADD that is refused, or that cannot use its answer, ends. kubelet sends another.
	for at, p := range m.pods {
		if step.Replies[p.name].IsFinal() && w.choose(m, p) == nil {
			m.pods[at].name += "'"
		}
	}
}

func (w *world) publish(i int) {
	m, api := w.editMachine(i), w.editAPI()
	request := &v1alpha1.IPAMRequest{Spec: *m.wanted}
	request.Name, request.CreationTimestamp = m.name, metav1.NewTime(epoch)
	if old := api.requests[m.name]; old != nil {
		request.Status = old.Status
	}
	api.requests[m.name], m.wanted = request, nil
}

func (w *world) confirm(i int, h nodeplan.Held) {
	m := w.editMachine(i)
	live := slices.DeleteFunc(byName(w.api.leases), func(l *v1alpha1.IPAMLease) bool { return l.Addr() != h.Addr() })
	delete(m.held, h.Key)
	if !(nodeplan.Node{Name: m.name, Ranges: w.ranges}).IsConfirmedBy(h, live) {
		return
	}
	h.Readiness = nodeplan.Usable
	isTarget := len(w.api.leases[h.ObjectName()].Spec.Targets) > 0
	if w.probes && !h.EchoUntil.After(epoch) && !isTarget && w.isAnswered(m, h.Addr()) {
		h.Readiness, h.Occupant = nodeplan.Occupied, "a MAC"
	}
	m.held[h.Key] = h
}

// isAnswered is the link, as a machine hears it.
func (w *world) isAnswered(asker *machine, addr netip.Addr) bool {
	return slices.Contains(w.ofDevices, addr) || slices.ContainsFunc(w.machines, func(m *machine) bool {
		return m.boot() != asker.boot() && slices.ContainsFunc(m.pods, func(p pod) bool { return slices.Contains(p.addrs, addr) })
	})
}

// whereaboutsMoves are atomic, since it writes a pool only if that is as it was read.
func (w *world) whereaboutsMoves() (all []move) {
	if w.started < len(w.pods) && w.pods[w.started].on == "whereabouts" {
		all = append(all, move{"whereabouts", "starts a pod", (*world).startUnderWhereabouts})
	}
	if len(w.ofWhereabouts) > 0 && w.ended < w.mayEnd {
		all = append(all, move{"whereabouts", "ends a pod", func(w *world) {
			_, _ = apiServer{world: w}.RemoveEntry(context.Background(), w.theirEntry(w.ofWhereabouts[0]))
			w.ofWhereabouts = w.ofWhereabouts[1:]
			w.ended++
		}})
	}
	return all
}

func (w *world) theirEntry(addr netip.Addr) pools.Entry {
	return pools.Entry{Pool: pools.Parse(w.api.pool), Addr: addr, Allocation: foreign.Allocation{ID: "sandbox", Pod: "default/theirs"}}
}

func (w *world) startUnderWhereabouts() {
	set := w.ranges[rangeName].Sets[0]
	if w.api.pool == nil {
		subnet := set.Ranges[0].Subnet.String()
		pool := &foreign.IPPool{Spec: foreign.PoolSpec{Range: subnet, Allocations: map[string]foreign.Allocation{}}}
		pool.Namespace, pool.Name = "kube-system", whereabouts.PoolName("", subnet)
		w.editAPI().pool = pool
	}
	w.started++
	for addr := set.Ranges[0].First; set.InRange(addr); addr = addr.Next() {
		if _, err := (apiServer{world: w}).AddEntry(context.Background(), w.theirEntry(addr)); err == nil {
			w.ofWhereabouts = append(slices.Clone(w.ofWhereabouts), addr)
			return
		}
	}
}

// register keeps the Node of the machine's name, if there is one.
func (w *world) register(m *machine) {
	node := w.api.nodes[m.name]
	w.editAPI().nodes[m.name] = foreign.NodeFacts{
		UID: cmp.Or(node.UID, types.UID(m.Boot)), Boot: m.Boot, Labels: m.labels, IsReady: true, GoesWithMachine: w.hasKarpenter,
	}
}
