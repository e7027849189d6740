package clusterplan

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/nodeplan"
)

// This file is all that can go wrong in the model, and all that admins do. It assumes what the docs do. A node that runs
// and is in touch answers a call in time. With no probe, a fence is true or its boot can answer. And after a restore
// of etcd the monitors list again, and every node that runs can answer them.

type fault uint32

const (
	staleLeasers fault = 1 << iota
	staleMonitors
	lostReplies
	crashes
	brokenWatches
	reboots
	partitions
	deletedNodes
	// namesakes are new machines that take the name of one that is cut off.
	namesakes
	// clones have a running machine's name and all that it is known by.
	clones
	renames
	lostDataDirs
	// lostLeaseDirs are not tried with the loss of the data directory.
	lostLeaseDirs
	restores
	deletedLeases
	// A drain is a node that leaves, and a stop a leaser that is told to end.
	drains
	stops
	relabelling
	// mistakenFences are of boots that can answer, and untrueFences of those that are cut off.
	mistakenFences
	untrueFences
	failedMigrations

	staleViews = staleLeasers | staleMonitors
)

// faults gathers the moves of the kinds that a scenario allows.
type faults struct {
	*world
	all []move
}

func (f *faults) add(kind fault, isPossible bool, actor, what string, do func(*world)) {
	if f.kinds&kind != 0 && isPossible {
		f.all = append(f.all, move{actor, what, func(w *world) { w.faults++; do(w) }})
	}
}

func (w *world) faultMoves() []move {
	if w.faults >= w.mostFaults {
		return nil
	}
	f := &faults{world: w}
	for i, m := range w.machines {
		if m.isOn {
			f.ofMachine(i)
			f.ofNode(i)
		}
	}
	for i := range w.monitors {
		f.ofMonitor(i)
	}
	f.add(restores, w.backup != nil && w.canReachAll(), "etcd", "is restored", (*world).restore)
	f.add(deletedLeases, len(w.api.leases) > 0 && !slices.ContainsFunc(w.machines, isOutOfReach), "an admin", "deletes the leases",
		func(w *world) { clear(w.editAPI().leases); w.isRestored = true })
	f.add(failedMigrations, w.migration != "", "KubeVirt", "ends the migration", func(w *world) { w.migration = "" })
	if w.kinds&restores != 0 && w.backup == nil && !w.isSavedFirst {
		f.all = append(f.all, move{"etcd", "is saved", func(w *world) { w.backup = w.api }})
	}
	return f.all
}

func isOutOfReach(m *machine) bool { return m.isOn && m.isCutOff }

func (f *faults) ofMachine(i int) {
	m := f.machines[i]
	f.add(staleLeasers, m.stale == nil, m.name, "stops seeing changes", func(w *world) { w.editMachine(i).stale = w.api })
	f.add(crashes, true, m.name, "loses its leaser", func(w *world) { w.editMachine(i).forget() })
	f.add(crashes, len(f.ranges[rangeName].Sets) > 1 && len(m.giveUps) == 0, m.name, "loses its leaser between two leases", func(w *world) {
		w.think(i, 1, false)
		w.machines[i].forget()
	})
	f.add(stops, len(m.giveUps) == 0, m.name, "has its leaser stopped", func(w *world) { w.think(i, anyNumber, true) })
	f.add(reboots, true, m.name, "loses power", func(w *world) { w.powerOff(i) })
	f.add(partitions, !m.isCutOff && !f.awaitsLists(), m.name, "is cut off", func(w *world) { w.cutOff(i) })
	f.add(lostDataDirs, len(m.pods) > 0, m.name, "loses its data directory", func(w *world) {
		m := w.editMachine(i)
		for at := range m.pods {
			m.pods[at].hasFile = false
		}
	})
	f.add(lostLeaseDirs, len(m.held) > 0, m.name, "loses its lease directory", func(w *world) {
		m := w.editMachine(i)
		clear(m.held)
		m.forget()
		m.mustRebuild = true
	})
}

func (f *faults) ofNode(i int) {
	m := f.machines[i]
	node, hasNode := f.api.nodes[m.name]
	isCalm, isFirst := !m.isCutOff && !f.awaitsLists(), m.Machine == m.name && !f.isReplaced(i)
	deletionFences := f.ranges[rangeName].Object.Spec.FenceDeletedNodes || f.hasKarpenter
	// Where a deletion is a fence, an admin who deletes a running node's Node has made a mistake, which only that node's answer can mend.
	f.add(deletedNodes, hasNode && !f.awaitsLists() && (!deletionFences || !m.isCutOff), m.name, "has its Node deleted",
		func(w *world) { delete(w.editAPI().nodes, m.name) })
	f.add(namesakes, isCalm && isFirst, m.name, "is cut off and replaced", func(w *world) {
		w.cutOff(i)
		w.addMachine(newMachine(m.name, m.name+"twin"))
	})
	f.add(clones, isCalm && isFirst, m.name, "is cloned", func(w *world) {
		clone := newMachine(m.name, m.Machine)
		clone.Boot += "-clone"
		w.addMachine(clone)
	})
	f.add(renames, isCalm && isFirst, m.name, "is renamed", func(w *world) { w.rename(i) })
	f.add(drains, hasNode && !node.IsLeaving, m.name, "is cordoned", func(w *world) { node.IsLeaving = true; w.editAPI().nodes[m.name] = node })
	f.add(relabelling, hasNode, m.name, "is moved to the other zone", func(w *world) {
		moved := w.editMachine(i)
		moved.labels = map[string]string{"zone": map[string]string{"a": "b", "b": "a"}[m.labels["zone"]]}
		w.register(moved)
	})
	f.add(mistakenFences, !m.isCutOff, m.name, "is fenced by mistake", func(w *world) { w.markSilent(m); w.fence(m.boot()) })
	f.add(untrueFences, m.isCutOff, m.name, "is fenced while it runs", func(w *world) { w.fence(m.boot()) })
}

func (f *faults) ofMonitor(i int) {
	a := f.monitors[i]
	for _, l := range []lag{leasesLag, othersLag, leasesLag | othersLag} {
		f.add(staleMonitors, a.lag == 0, a.name, "stops seeing changes "+strconv.Itoa(int(l)), func(w *world) { w.editMonitor(i).lag = l })
	}
	f.add(crashes, true, a.name, "starts again", func(w *world) {
		w.monitors[i] = w.newMonitor(a.name, a.names)
		w.relist(i)
	})
	f.add(brokenWatches, true, a.name, "lists again", func(w *world) { w.relist(i) })
	for at, step := range a.plan() {
		f.add(lostReplies, f.isWithinBounds(a, step), a.name, "gets no reply to "+step.Subject(), func(w *world) { w.take(i, at, repliesAreLost) })
		grant, _ := step.(Grant)
		f.add(crashes, len(grant.Placeholders) > 0, a.name, "writes only the placeholder of "+step.Subject(), func(w *world) { w.take(i, at, onlyPoolsAreWritten) })
	}
}

func (w *world) addMachine(m *machine) {
	w.machines = append(w.machines, m)
	w.register(m)
}

func (w *world) rename(i int) {
	m := w.editMachine(i)
	delete(w.editAPI().nodes, m.name)
	m.name, m.earlierNames = m.name+"2", []string{m.name}
	m.forget()
	w.register(m)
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
	m.isOn, m.isCutOff, m.pods, m.held, m.warm, m.stale, m.mustRebuild = false, false, nil, map[v1alpha1.Key]nodeplan.Held{}, nil, nil, false
	w.markSilent(m)
}

func (w *world) fence(boot v1alpha1.Boot) {
	_, _ = apiServer{world: w}.CreateFence(context.Background(), v1alpha1.NewFence(boot, v1alpha1.ByAdmin))
}

func (w *world) isReplaced(i int) bool {
	return slices.ContainsFunc(w.machines[i+1:], func(m *machine) bool { return m.name == w.machines[i].name })
}

// canReachAll is what a restore assumes.
func (w *world) canReachAll() bool {
	return !slices.ContainsFunc(w.machines, func(m *machine) bool {
		return m.isOn && (m.isCutOff || !w.backup.nodes[m.name].IsReady || w.hasNamesake(m))
	})
}

func (w *world) hasNamesake(m *machine) bool {
	return slices.ContainsFunc(w.machines, func(other *machine) bool { return other != m && other.name == m.name && other.isOn })
}

// awaitsLists reports whether that assumption still binds: some address of a node has no lease.
func (w *world) awaitsLists() bool {
	return w.isRestored && slices.ContainsFunc(w.machines, func(m *machine) bool {
		return m.mustRebuild || slices.ContainsFunc(nodeplan.InKeyOrder(m.held), func(h nodeplan.Held) bool {
			l := w.api.leases[h.ObjectName()]
			return l == nil || !hasHolder(l, v1alpha1.Holder{Node: m.name, Request: h.Request})
		})
	})
}

func (w *world) restore() {
	w.api, w.backup, w.isRestored = w.backup.clone(), nil, true
	for i := range w.monitors {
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
		add(m.isOn && (m.stale != nil || !node.IsReady || node.Boot != m.Boot) && isCurrent, "is in touch again", func(w *world) {
			m := w.editMachine(i)
			m.stale, m.isCutOff = nil, false
			w.register(m)
		})
		add(!m.isOn && isCurrent, "boots", func(w *world) {
			m := w.editMachine(i)
			m.isOn, m.Boot, m.earlierNames = true, m.Boot+"+", nil
		})
		add(m.isOn && !isCurrent, "is found and powered off", func(w *world) { w.powerOff(i) })
		add(!m.isOn && hasNode && isCurrent && !node.IsOutOfService, "is tainted", func(w *world) {
			node.IsOutOfService, node.IsReady = true, false
			w.editAPI().nodes[m.name] = node
		})
		deletionFences := w.ranges[rangeName].Object.Spec.FenceDeletedNodes || w.hasKarpenter
		add(!m.isOn && hasNode && isCurrent && deletionFences, "has its Node deleted", func(w *world) { delete(w.editAPI().nodes, m.name) })
		add(!m.isOn && node.Runs(m.Boot), "is found to be silent", func(w *world) { w.markSilent(m) })
		for _, h := range w.unfencedHoldersOf(m) {
			// A pod that is adopted while its Node still names the earlier boot gets a lease with no machine, which no reboot ends.
			needsAdmin := !m.isOn || (h.Machine == "" && h.Boot != m.Boot)
			add(needsAdmin && !node.Runs(h.Boot), "is fenced", func(w *world) { w.fence(v1alpha1.BootOf(h)) })
		}
	}
	for i, a := range w.monitors {
		if a.lag != 0 {
			all = append(all, move{a.name, "sees changes again", func(w *world) {
				w.editMonitor(i).lag = 0
				w.catchUp(i)
			}})
		}
	}
	return all
}

// unfencedHoldersOf returns one for each boot of a machine that leases name.
func (w *world) unfencedHoldersOf(m *machine) (holders []v1alpha1.Holder) {
	var boots []v1alpha1.Boot
	for _, l := range byName(w.api.leases) {
		for _, h := range l.Holders() {
			boot := v1alpha1.BootOf(h)
			isItsOwn := strings.TrimRight(h.Boot, "+") == strings.TrimRight(m.Boot, "+")
			if isItsOwn && w.api.fences[v1alpha1.NewFence(boot, "").Name] == nil && !slices.Contains(boots, boot) {
				boots, holders = append(boots, boot), append(holders, h)
			}
		}
	}
	return holders
}
