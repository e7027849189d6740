package lending

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// This file is the state of a model cluster. Its parts are shared between worlds, and are copied before a change.

const rangeName ident.RangeName = "r"

var (
	epoch   = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	network = lease.Network{Range: rangeName, Name: "net"}
)

func rangeOf(spec string) *Range {
	object := &IPAMRange{Spec: json.RawMessage(spec)}
	object.Name = string(rangeName)
	r := NewRange(object)
	if r.Err != nil {
		panic(r.Err)
	}
	return r
}

// etcd is what the API server has.
type etcd struct {
	leases   map[string]*IPAMLease
	requests map[string]*IPAMRequest
	sticky   map[string]*IPAMStickyAddress
	nodes    map[string]NodeFacts
	pool     *Pool
	key      string
}

func (e *etcd) clone() *etcd {
	return &etcd{maps.Clone(e.leases), maps.Clone(e.requests), maps.Clone(e.sticky), maps.Clone(e.nodes), e.pool, ""}
}

// pod waits while it has no addresses.
type pod struct {
	name  WaiterID
	need  lease.Need
	addrs []netip.Addr
	// hasFile is false once the data directory is lost. No pod here has its address on an interface.
	hasFile bool
}

type machine struct {
	name string
	lease.Identity
	isOn, isCutOff bool
	pods           []pod
	held           map[Key]Holding
	warm           []Key
	// The rest is in the leaser's memory. ids counts the requests that it has opened, and outlives it.
	open    []Open
	giveUps []Holding
	wanted  *RequestSpec
	ids     int
	// stale is what its watches show, if they lag.
	stale *etcd
	key   string
}

func (m *machine) clone() *machine {
	c := *m
	c.pods, c.held, c.warm, c.key = slices.Clone(m.pods), maps.Clone(m.held), slices.Clone(m.warm), ""
	return &c
}

// lag says which of an allocator's watches have stopped bringing news.
type lag uint8

const (
	leasesLag lag = 1 << iota
	othersLag
)

type allocator struct {
	*View
	lag lag
	// steps are computed once for each view.
	steps   []Step
	planned bool
	key     string
}

func (a *allocator) clone() *allocator {
	v := NewView()
	v.Ranges, v.Requests, v.Nodes, v.Pools = a.Ranges, a.Requests, a.Nodes, a.Pools
	v.ListedAt, v.NodesAt = a.ListedAt, a.NodesAt
	for _, l := range a.leases {
		v.PutLease(l)
	}
	for _, s := range a.sticky {
		v.PutSticky(s)
	}
	for node, h := range a.heard {
		v.heard[node] = &hearing{h.boot, slices.Clone(h.claims), h.isCurrent, h.askedAt}
	}
	for key, claims := range a.claims {
		v.claims[key] = slices.Clone(claims)
	}
	return &allocator{View: v, lag: a.lag}
}

type world struct {
	*scenario
	api, backup *etcd
	machines    []*machine
	allocators  []*allocator
	// ofWhereabouts are the addresses of its pods.
	ofWhereabouts []netip.Addr
	// made has how often each lease has been created, which gives it its UID.
	made map[string]int
	// started and ended count pods, and faults all else that the scenario limits.
	started, ended, faults int
	isRestored             bool
}

func (w *world) clone() *world {
	c := *w
	c.machines, c.allocators = slices.Clone(w.machines), slices.Clone(w.allocators)
	return &c
}

func (w *world) editAPI() *etcd {
	w.api = w.api.clone()
	return w.api
}

func (w *world) editMachine(i int) *machine {
	w.machines[i] = w.machines[i].clone()
	return w.machines[i]
}

func (w *world) editAllocator(i int) *allocator {
	w.allocators[i] = w.allocators[i].clone()
	return w.allocators[i]
}

func (w *world) newUID(l *IPAMLease) types.UID {
	name := string(l.Spec.Request) + "@" + l.Name
	w.made = maps.Clone(w.made)
	w.made[name]++
	return types.UID(name + "#" + strconv.Itoa(w.made[name]))
}

// The rest gives each part a text that is the same only for parts that will behave the same.

func joinSorted[K comparable, V any](all map[K]V, text func(K, V) string) string {
	parts := make([]string, 0, len(all))
	for key, value := range all {
		parts = append(parts, text(key, value))
	}
	slices.Sort(parts)
	return "{" + strings.Join(parts, ",") + "}"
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

func leaseText(l *IPAMLease) string {
	return cmp.Or(string(l.UID), string(l.Spec.Request)+l.Name) + string(l.Spec.Follower) +
		flags(l.Spec.Fenced, l.isRecalled(), l.Status.Recall.EvenIfCooling)
}

func askText(a Ask) string {
	text := string(a.ID) + string(a.Follower) + flags(a.Spare)
	for _, addr := range a.Addresses {
		text += addr.String()
	}
	return text
}

func specText(spec RequestSpec) string {
	text := spec.Boot
	for _, a := range spec.Open {
		text += "?" + askText(a)
	}
	for _, r := range spec.Returns {
		text += "<" + string(r.UID)
	}
	for _, i := range spec.Idle {
		text += "=" + i.Addr.String() + string(i.State)
	}
	return text
}

func requestText(name string, r *IPAMRequest) string {
	text := name + specText(r.Spec)
	for _, a := range r.Status.Answers {
		text += "!" + string(a.ID) + string(a.Outcome)
	}
	return text
}

func nodeText(name string, n NodeFacts) string {
	return name + n.Boot + flags(n.IsReady, n.IsOutOfService)
}

func stickyText(s *IPAMStickyAddress) string {
	return s.Name + string(s.Spec.Follower) + flags(s.Spec.Until.IsZero())
}

func poolText(p *Pool) string {
	if p == nil {
		return ""
	}
	return joinSorted(p.Object.Spec.Allocations, func(offset string, a Allocation) string { return offset + a.Pod + a.IfName })
}

func (e *etcd) String() string {
	if e == nil {
		return ""
	}
	if e.key == "" {
		e.key = joinSorted(e.leases, func(_ string, l *IPAMLease) string { return leaseText(l) }) + joinSorted(e.requests, requestText) +
			joinSorted(e.sticky, func(_ string, s *IPAMStickyAddress) string { return stickyText(s) }) + joinSorted(e.nodes, nodeText) + poolText(e.pool)
	}
	return e.key
}

func (m *machine) String() string {
	if m.key != "" {
		return m.key
	}
	text := m.Boot + flags(m.isOn, m.isCutOff) + strconv.Itoa(m.ids)
	for _, p := range m.pods {
		text += " " + string(p.name) + flags(p.hasFile)
		for _, addr := range p.addrs {
			text += addr.String()
		}
	}
	text += joinSorted(m.held, func(key Key, h Holding) string {
		return key.Addr.String() + string(h.Request) + string(h.Waiter) + flags(h.Unconfirmed, h.WasUsed)
	})
	for _, key := range m.warm {
		text += "~" + key.Addr.String()
	}
	for _, o := range m.open {
		text += "?" + string(o.ID) + string(o.Waiter)
	}
	for _, h := range m.giveUps {
		text += "-" + h.Addr.String()
	}
	if m.wanted != nil {
		text += ">" + specText(*m.wanted)
	}
	m.key = text + m.stale.String()
	return m.key
}

func (a *allocator) String() string {
	if a.key != "" {
		return a.key
	}
	a.key = strconv.Itoa(int(a.lag)) + joinSorted(a.leases, func(_ Key, l *IPAMLease) string { return leaseText(l) }) +
		joinSorted(a.Requests, requestText) + joinSorted(a.Nodes, nodeText) +
		joinSorted(a.sticky, func(_ Key, s *IPAMStickyAddress) string { return stickyText(s) }) +
		joinSorted(a.Pools, func(_ string, p *Pool) string { return poolText(p) }) +
		joinSorted(a.heard, func(node string, h *hearing) string {
			return node + h.boot + flags(h.isCurrent, h.askedAt.Before(a.ListedAt))
		}) +
		joinSorted(a.claims, func(key Key, claims []*IPAMLease) (text string) {
			for _, claim := range claims {
				text += string(claim.Spec.Request)
			}
			return key.Addr.String() + text
		})
	return a.key
}

func (w *world) String() string {
	var text strings.Builder
	text.WriteString(w.api.String() + "\n" + w.backup.String())
	for _, m := range w.machines {
		text.WriteString("\n" + m.String())
	}
	for _, a := range w.allocators {
		text.WriteString("\n" + a.String())
	}
	fmt.Fprint(&text, "\n", w.ofWhereabouts, w.started, w.ended, w.faults, w.isRestored)
	return text.String()
}
