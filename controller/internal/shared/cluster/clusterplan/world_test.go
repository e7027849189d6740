package clusterplan

import (
	"cmp"
	"encoding/json"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/nodeplan"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// This file is the state of a model cluster. Its parts are shared between worlds, and are copied before a change.

const rangeName ident.RangeName = "r"

// Time stands still in the model. What would run out does so by a move.
var epoch = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

func networkOf(name ident.RangeName) lease.Network { return lease.Network{Range: name, Name: "net"} }

func namedRange(name ident.RangeName, spec string) *ranges.Range {
	object := new(v1alpha1.IPAMRange)
	object.Name, object.UID = string(name), types.UID(name)
	if err := json.Unmarshal([]byte(spec), &object.Spec); err != nil {
		panic(err)
	}
	r := ranges.Parse(object)
	if r.Err != nil {
		panic(r.Err)
	}
	return r
}

// etcd is what the API server has.
type etcd struct {
	leases   map[string]*v1alpha1.IPAMLease
	requests map[string]*v1alpha1.IPAMRequest
	sticky   map[string]*v1alpha1.IPAMStickyAddress
	fences   map[string]*v1alpha1.IPAMFence
	calls    map[string]*v1alpha1.IPAMRollCall
	nodes    map[string]foreign.NodeFacts
	// pods has the Pod objects that show addresses, or are a virtual machine's.
	pods map[string]*foreign.Pod
	pool *foreign.IPPool
	key  string
}

func newEtcd() *etcd {
	return &etcd{
		leases: map[string]*v1alpha1.IPAMLease{}, requests: map[string]*v1alpha1.IPAMRequest{}, sticky: map[string]*v1alpha1.IPAMStickyAddress{},
		fences: map[string]*v1alpha1.IPAMFence{}, calls: map[string]*v1alpha1.IPAMRollCall{}, nodes: map[string]foreign.NodeFacts{},
		pods: map[string]*foreign.Pod{},
	}
}

func (e *etcd) clone() *etcd {
	return &etcd{
		maps.Clone(e.leases), maps.Clone(e.requests), maps.Clone(e.sticky), maps.Clone(e.fences), maps.Clone(e.calls), maps.Clone(e.nodes),
		maps.Clone(e.pods), e.pool, "",
	}
}

// pod waits while it has no addresses.
type pod struct {
	name  nodeplan.WaiterID
	need  lease.Need
	addrs []netip.Addr
	// hasFile is false once the data directory is lost. No pod here has its address on an interface.
	hasFile bool
	// isForeign is whether it has its address from another IPAM, so that only its Pod shows it.
	isForeign bool
	// vmi is the run of a virtual machine that it is of.
	vmi types.UID
}

type machine struct {
	name string
	lease.Identity
	earlierNames   []string
	labels         map[string]string
	isOn, isCutOff bool
	pods           []pod
	held           map[v1alpha1.Key]nodeplan.Held
	warm           []v1alpha1.Key
	// mustRebuild is set from the loss of its lease directory until the leaser's next step.
	mustRebuild bool
	// The rest is in the leaser's memory. ids counts the requests that it has opened, and outlives it.
	open    []nodeplan.Open
	giveUps []nodeplan.Held
	wanted  *v1alpha1.RequestSpec
	ids     int
	// stale is what its watches show, if they lag.
	stale *etcd
	key   string
}

func newMachine(name, id string) *machine {
	return &machine{name: name, Identity: lease.Identity{Boot: id + "-boot", Machine: id}, isOn: true, held: map[v1alpha1.Key]nodeplan.Held{}}
}

func (m *machine) clone() *machine {
	c := *m
	c.pods, c.held, c.warm, c.key = slices.Clone(m.pods), maps.Clone(m.held), slices.Clone(m.warm), ""
	return &c
}

func (m *machine) boot() v1alpha1.Boot { return v1alpha1.Boot{Node: m.name, ID: m.Boot} }

// lag says which of a monitor's watches have stopped bringing news.
type lag uint8

const (
	leasesLag lag = 1 << iota
	othersLag
)

type monitor struct {
	*View
	name string
	lag  lag
	// names counts its roll calls, and outlives a restart.
	names int
	// steps are computed once for each view.
	steps   []Step
	planned bool
	key     string
}

// clone makes the indexes afresh. A new field of View must be copied here, and be in the monitor's text.
func (a *monitor) clone() *monitor {
	c := &monitor{name: a.name, lag: a.lag, names: a.names}
	v := NewView(c.newName)
	c.View = v
	v.ranges, v.whereabouts = a.ranges, a.whereabouts
	v.whereabouts.Pools, v.whereabouts.Networks = maps.Clone(a.whereabouts.Pools), maps.Clone(a.whereabouts.Networks)
	v.nodes, v.nodeAddresses = maps.Clone(a.nodes), maps.Clone(a.nodeAddresses)
	v.fences, v.deleted, v.echoes = maps.Clone(a.fences), maps.Clone(a.deleted), maps.Clone(a.echoes)
	v.roll, v.readings, v.vms = a.roll, a.readings, a.vms
	v.calls, v.ownCalls, v.late, v.doubts = maps.Clone(a.calls), maps.Clone(a.ownCalls), maps.Clone(a.late), maps.Clone(a.doubts)
	v.read, v.vouched, v.guests, v.ordinary = maps.Clone(a.read), maps.Clone(a.vouched), maps.Clone(a.guests), maps.Clone(a.ordinary)
	v.definitions, v.WantsLeaser = maps.Clone(a.definitions), a.WantsLeaser
	for _, d := range a.definitions {
		for _, hop := range d.NextHops {
			v.nextHops[hop] = append(v.nextHops[hop], d.Range)
		}
	}
	for _, l := range inOrder(a.leases, v1alpha1.Key.Compare) {
		v.setLease(l)
	}
	for _, s := range a.sticky {
		v.PutSticky(s)
	}
	for _, all := range inOrder(a.missing, v1alpha1.Key.Compare) {
		for _, m := range all {
			v.miss(m.IPAMLease)
			*v.missing[m.Key()][len(v.missing[m.Key()])-1] = *m
		}
	}
	for _, l := range inOrder(a.lists, compareBoots) {
		v.setList(new(*l))
	}
	for name, r := range a.requests {
		v.requests[name] = r
		for i := range r.Spec.Open {
			v.open[requestKey{name, r.Spec.Open[i].ID}] = &r.Spec.Open[i]
		}
	}
	return c
}

func (a *monitor) newName() string {
	a.names++
	return a.name + "-" + strconv.Itoa(a.names)
}

func compareBoots(a, b v1alpha1.Boot) int {
	return cmp.Or(cmp.Compare(a.Node, b.Node), cmp.Compare(a.ID, b.ID))
}

func inOrder[K comparable, V any](all map[K]V, compare func(K, K) int) []V {
	values := make([]V, 0, len(all))
	for _, key := range slices.SortedFunc(maps.Keys(all), compare) {
		values = append(values, all[key])
	}
	return values
}

func byName[V any](all map[string]V) []V { return inOrder(all, cmp.Compare[string]) }

type world struct {
	*scenario
	api, backup *etcd
	machines    []*machine
	monitors    []*monitor
	// ofWhereabouts are the addresses of its pods, and ofDevices those of things outside the cluster.
	ofWhereabouts, ofDevices []netip.Addr
	// made has how often each lease has been created, which gives it its UID.
	made map[string]int
	// vmi is the present run of the one virtual machine, and migration the name of its unfinished migration, or "".
	vmi       types.UID
	migration string
	// started and ended count pods, and faults all else that the scenario limits.
	started, ended, faults int
	isRestored             bool
}

func (w *world) clone() *world {
	c := *w
	c.machines, c.monitors = slices.Clone(w.machines), slices.Clone(w.monitors)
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

func (w *world) editMonitor(i int) *monitor {
	w.monitors[i] = w.monitors[i].clone()
	return w.monitors[i]
}

func (w *world) newUID(l *v1alpha1.IPAMLease) types.UID {
	name := string(l.Spec.Request) + "@" + l.Name
	w.made = maps.Clone(w.made)
	w.made[name]++
	return types.UID(name + "#" + strconv.Itoa(w.made[name]))
}
