package lending

import (
	"maps"
	"slices"
	"strconv"

	"github.com/ipamlocal/ipam-local/internal/lease"
)

// This file is all that can go wrong in the model. It assumes what the docs do: a fence is truthful, and
// after a restore of etcd the allocators list again, and can reach the agent of every node that runs.

type fault uint16

const (
	staleLeasers fault = 1 << iota
	staleAllocators
	lostReplies
	crashes
	reboots
	partitions
	deletedNodes
	// namesakes are new machines that take the name of one that is cut off.
	namesakes
	lostDataDirs
	// lostLeaseDirs are not tried with another loss of the same fact: of the data directory, or of the lease in etcd.
	lostLeaseDirs
	restores

	staleViews = staleLeasers | staleAllocators
)

func (w *world) faultMoves() (all []move) {
	if w.faults >= w.mostFaults {
		return nil
	}
	add := func(kind fault, isPossible bool, actor, what string, do func(*world)) {
		if w.kinds&kind != 0 && isPossible {
			all = append(all, move{actor, what, func(w *world) { w.faults++; do(w) }})
		}
	}
	for i, m := range w.machines {
		if !m.isOn {
			continue
		}
		_, hasNode := w.api.nodes[m.name]
		add(staleLeasers, m.stale == nil, m.name, "stops seeing changes", func(w *world) { w.editMachine(i).stale = w.api })
		add(crashes, true, m.name, "loses its leaser", func(w *world) { w.editMachine(i).forget() })
		add(crashes, len(w.r.Sets) > 1 && len(m.giveUps) == 0, m.name, "loses its leaser between two leases", func(w *world) {
			w.think(i, 1)
			w.machines[i].forget()
		})
		add(reboots, true, m.name, "loses power", func(w *world) { w.powerOff(i) })
		add(partitions, !m.isCutOff && !w.awaitsAgents(), m.name, "is cut off", func(w *world) { w.cutOff(i) })
		add(deletedNodes, hasNode && !w.r.FenceDeletedNodes && !w.awaitsAgents(), m.name, "has its Node deleted", func(w *world) {
			delete(w.editAPI().nodes, m.name)
		})
		add(namesakes, m.Machine == m.name && !m.isCutOff && !w.awaitsAgents(), m.name, "is cut off and replaced", func(w *world) {
			w.cutOff(i)
			twin := newMachine(m.name, m.name+"twin")
			w.machines = append(w.machines, twin)
			w.register(twin)
		})
		add(lostDataDirs, len(m.pods) > 0, m.name, "loses its data directory", func(w *world) {
			m := w.editMachine(i)
			for at := range m.pods {
				m.pods[at].hasFile = false
			}
		})
		add(lostLeaseDirs, len(m.held) > 0, m.name, "loses its lease directory", func(w *world) {
			m := w.editMachine(i)
			clear(m.held)
			m.forget()
		})
	}
	for i, a := range w.allocators {
		name := "allocator " + strconv.Itoa(i)
		for _, l := range []lag{leasesLag, othersLag, leasesLag | othersLag} {
			add(staleAllocators, a.lag == 0, name, "stops seeing changes "+strconv.Itoa(int(l)), func(w *world) { w.editAllocator(i).lag = l })
		}
		add(crashes, true, name, "starts again", func(w *world) {
			w.allocators[i] = w.newAllocator()
			w.catchUp(i)
		})
		for _, step := range a.plan() {
			add(lostReplies, true, name, "gets no reply to "+step.Subject(), func(w *world) { w.take(i, step, false) })
			grant, _ := step.(Grant)
			add(crashes, len(grant.Placeholders) > 0, name, "writes only the placeholder of "+step.Subject(), func(w *world) {
				w.editAPI()
				w.hold(grant.Placeholders...)
			})
		}
	}
	add(restores, w.backup != nil && w.canReachAll(), "etcd", "is restored", (*world).restore)
	if w.kinds&restores != 0 && w.backup == nil && !w.isSavedFirst {
		all = append(all, move{"etcd", "is saved", func(w *world) { w.backup = w.api }})
	}
	return all
}

func newMachine(name, id string) *machine {
	return &machine{name: name, Identity: lease.Identity{Boot: id + "-boot", Machine: id}, isOn: true, held: map[Key]Holding{}}
}

// forget is the loss of the leaser's memory.
func (m *machine) forget() { m.open, m.giveUps, m.wanted = nil, nil, nil }

func (w *world) markSilent(m *machine) {
	if node, exists := w.api.nodes[m.name]; exists && node.Boot == m.Boot {
		node.IsReady, node.IsSilent = false, true
		w.editAPI().nodes[m.name] = node
	}
}

func (w *world) cutOff(i int) {
	m := w.editMachine(i)
	m.isCutOff = true
	if m.stale == nil {
		m.stale = w.api
	}
	w.markSilent(m)
}

func (w *world) powerOff(i int) {
	m := w.editMachine(i)
	m.forget()
	m.isOn, m.isCutOff, m.pods, m.held, m.warm, m.stale = false, false, nil, map[Key]Holding{}, nil, nil
	w.markSilent(m)
}

func (w *world) isReplaced(i int) bool {
	return slices.ContainsFunc(w.machines[i+1:], func(m *machine) bool { return m.name == w.machines[i].name })
}

// canReachAll is what a restore assumes.
func (w *world) canReachAll() bool {
	return !slices.ContainsFunc(w.machines, func(m *machine) bool {
		_, hasNode := w.backup.nodes[m.name]
		return m.isOn && (m.isCutOff || !hasNode)
	})
}

// awaitsAgents reports whether that assumption still binds: some address of a node has no lease.
func (w *world) awaitsAgents() bool {
	return w.isRestored && slices.ContainsFunc(w.machines, func(m *machine) bool {
		return slices.ContainsFunc(inKeyOrder(m.held), func(h Holding) bool { return !h.IsConfirmedBy(w.api.leases[h.ObjectName()], m.name) })
	})
}

func (w *world) restore() {
	w.api, w.backup, w.isRestored = w.backup.clone(), nil, true
	for i := range w.allocators {
		w.relist(i)
	}
}

// recoveries are the ends of faults, and what admins do about them. They cost nothing, and may never come.
func (w *world) recoveries() (all []move) {
	for i, m := range w.machines {
		node, hasNode := w.api.nodes[m.name]
		add := func(isPossible bool, what string, do func(*world)) {
			if isPossible {
				all = append(all, move{m.name, what, do})
			}
		}
		isCurrent := !w.isReplaced(i)
		add(m.isOn && isCurrent && (m.stale != nil || !node.IsReady || node.Boot != m.Boot), "is in touch again", func(w *world) {
			m := w.editMachine(i)
			m.stale, m.isCutOff = nil, false
			w.register(m)
		})
		add(!m.isOn && isCurrent, "boots", func(w *world) {
			m := w.editMachine(i)
			m.isOn, m.Boot = true, m.Boot+"+"
		})
		add(m.isOn && !isCurrent, "is found and powered off", func(w *world) { w.powerOff(i) })
		add(!m.isOn && hasNode && isCurrent && !node.IsOutOfService, "is tainted", func(w *world) {
			node.IsOutOfService = true
			w.editAPI().nodes[m.name] = node
		})
		add(!m.isOn && hasNode && isCurrent && w.r.FenceDeletedNodes, "has its Node deleted", func(w *world) { delete(w.editAPI().nodes, m.name) })
		isUnfenced := func(l *IPAMLease) bool { return l.Spec.Machine == m.Machine && !l.Spec.Fenced }
		add(!m.isOn && slices.ContainsFunc(slices.Collect(maps.Values(w.api.leases)), isUnfenced), "is fenced", func(w *world) {
			for name, l := range w.editAPI().leases {
				if isUnfenced(l) {
					fenced := *l
					fenced.Spec.Fenced = true
					w.api.leases[name] = &fenced
				}
			}
		})
	}
	for i, a := range w.allocators {
		if a.lag != 0 {
			all = append(all, move{"allocator " + strconv.Itoa(i), "sees changes again", func(w *world) {
				w.editAllocator(i).lag = 0
				w.catchUp(i)
			}})
		}
	}
	return all
}
