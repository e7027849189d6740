package clusterplan

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/cluster/pools"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/nodeplan"
)

// This file gives each part of a world a text that is the same only for parts that will behave the same.

func joinSorted[K comparable, V any](all map[K]V, text func(K, V) string) string {
	parts := make([]string, 0, len(all))
	for key, value := range all {
		parts = append(parts, text(key, value))
	}
	slices.Sort(parts)
	return "{" + strings.Join(parts, ",") + "}"
}

func valuesText[K comparable, V any](all map[K]V, text func(V) string) string {
	return joinSorted(all, func(_ K, value V) string { return text(value) })
}

func flags(all ...bool) string {
	text := make([]byte, len(all))
	for i, isSet := range all {
		text[i] = '0'
		if isSet {
			text[i] = '1'
		}
	}
	return string(text)
}

// leaseText is also a lease's resourceVersion. Two versions that say the same then count as one, which only lets more writes through.
func leaseText(l *v1alpha1.IPAMLease) string {
	text := l.Name + string(l.UID) + l.Spec.Owner.String() + string(l.Spec.VMI) + flags(l.IsRecalled(), l.Status.Recall.EvenIfCooling, l.Spec.EchoUntil.IsZero())
	for _, h := range l.Holders() {
		text += "/" + h.Node + string(h.Request) + string(h.NodeUID)
	}
	for _, pod := range l.Spec.Adopted {
		text += "+" + pod.Name
	}
	return text
}

func specText(spec *v1alpha1.RequestSpec) string {
	text := spec.Boot + strings.Join(spec.RollCalls, "")
	for _, a := range spec.Open {
		text += "?" + string(a.ID) + a.For.Name + flags(a.Spare)
	}
	for _, r := range spec.Returns {
		text += "<" + string(r.UID) + string(r.Request) + flags(r.CooledAt.IsZero(), r.WasUsed)
	}
	for _, network := range spec.Networks {
		for _, l := range network.Leases {
			text += "=" + l.Address.String() + string(l.Request) + string(l.State) + l.Pod.Name + flags(l.Unconfirmed)
		}
	}
	return text
}

func requestText(r *v1alpha1.IPAMRequest) string {
	text := r.Name + specText(&r.Spec)
	for _, a := range r.Status.Answers {
		text += "!" + string(a.ID) + string(a.Outcome)
	}
	return text
}

func nodeText(name string, n foreign.NodeFacts) string {
	return name + string(n.UID) + n.Boot + n.Labels["zone"] + flags(n.IsReady, n.IsOutOfService, n.IsLeaving)
}

func stickyText(s *v1alpha1.IPAMStickyAddress) string {
	return s.Name + s.Spec.Owner.String() + flags(s.Spec.Until.IsZero())
}

func fenceText(f *v1alpha1.IPAMFence) string   { return f.Spec.Node + f.Spec.ID }
func callText(c *v1alpha1.IPAMRollCall) string { return c.Name + c.Spec.Node }
func podText(p *foreign.Pod) string {
	return string(p.UID) + p.Annotations[foreign.NetworkStatusAnnotation]
}

func poolText(p *foreign.IPPool) string {
	if p == nil {
		return ""
	}
	return joinSorted(p.Spec.Allocations, func(offset string, a foreign.Allocation) string { return offset + a.Pod + a.ID })
}

func (e *etcd) String() string {
	if e == nil {
		return ""
	}
	if e.key == "" {
		e.key = valuesText(e.leases, leaseText) + valuesText(e.requests, requestText) + valuesText(e.sticky, stickyText) + valuesText(e.fences, fenceText) +
			valuesText(e.calls, callText) + joinSorted(e.nodes, nodeText) + valuesText(e.pods, podText) + poolText(e.pool)
	}
	return e.key
}

func (m *machine) String() string {
	if m.key != "" {
		return m.key
	}
	text := m.name + m.Boot + m.labels["zone"] + flags(m.isOn, m.isCutOff, m.mustRebuild) + strconv.Itoa(m.ids)
	for _, p := range m.pods {
		text += " " + string(p.name) + flags(p.hasFile, p.isForeign)
		for _, addr := range p.addrs {
			text += addr.String()
		}
	}
	text += valuesText(m.held, func(h nodeplan.Held) string {
		return h.ObjectName() + string(h.Request) + string(h.Waiter) + strconv.Itoa(int(h.Readiness)) + h.Pod.Name
	})
	for _, key := range m.warm {
		text += "~" + key.Address.String()
	}
	for _, o := range m.open {
		text += "?" + string(o.ID) + string(o.Waiter)
	}
	for _, h := range m.giveUps {
		text += "-" + h.Address.String()
	}
	if m.wanted != nil {
		text += ">" + specText(m.wanted)
	}
	m.key = text + m.stale.String()
	return m.key
}

func (a *monitor) String() string {
	if a.key != "" {
		return a.key
	}
	a.key = a.name + strconv.Itoa(a.names) + strconv.Itoa(int(a.lag)) + a.everyone.name +
		flags(a.awaitsNodes, a.wantsCall, a.hasRival, a.hasReadPods, a.everyone.at.Equal(epoch)) + strconv.Itoa(len(a.vouched)) +
		valuesText(a.leases, leaseText) + valuesText(a.requests, requestText) + joinSorted(a.nodes, nodeText) + valuesText(a.sticky, stickyText) +
		valuesText(a.fences, fenceText) + valuesText(a.calls, callText) +
		valuesText(a.whereabouts.Pools, func(p *pools.Pool) string { return poolText(p.Object) }) +
		valuesText(a.lists, func(l *list) string {
			if r := a.requests[l.boot.Node]; r != nil && &r.Spec == l.spec {
				return string(l.nodeUID)
			}
			return l.boot.Node + specText(l.spec) + string(l.nodeUID)
		}) +
		joinSorted(a.doubts, func(boot v1alpha1.Boot, d doubt) string { return boot.ID + d.name + flags(d.isOverdue) }) +
		valuesText(a.missing, func(all []*missingLease) (text string) {
			for _, m := range all {
				text += leaseText(m.IPAMLease) + flags(m.isChecked, m.afterCall == a.callCount)
			}
			return text
		}) +
		joinSorted(a.guests, func(key requestKey, g guest) string { return string(key.id) + string(g.vmi) + flags(g.isTarget) }) +
		strconv.Itoa(len(a.ordinary)) + strconv.Itoa(len(a.echoes))
	return a.key
}

func (w *world) String() string {
	var text strings.Builder
	text.WriteString(w.api.String() + "\n" + w.backup.String())
	for _, m := range w.machines {
		text.WriteString("\n" + m.String())
	}
	for _, a := range w.monitors {
		text.WriteString("\n" + a.String())
	}
	fmt.Fprint(&text, "\n", w.ofWhereabouts, w.ofDevices, w.vmi, w.migration, w.started, w.ended, w.faults, w.isRestored)
	return text.String()
}
