package clusterplan

import (
	"cmp"
	"fmt"
	"hash/maphash"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/ranges"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// scenario bounds a model. Within the bounds, every order of moves is tried, the shortest first.
type scenario struct {
	ranges  map[ident.RangeName]*ranges.Range
	nodes   []string
	leaders int
	// pods start in this order. mayEnd is how many of them may end.
	pods   []wish
	mayEnd int
	spares int
	// foreign is a pod that runs from the start, with its address from another IPAM. device has an address from the start too.
	foreign *wish
	device  string
	// hasMultus has each pod's addresses written to its Pod. probes has the leasers ask the link.
	hasMultus, probes, hasKarpenter bool
	// Up to mostFaults happen, of these kinds.
	kinds      fault
	mostFaults int
	// isSavedFirst has a restore go back to the start, and to no later moment.
	isSavedFirst bool
	// isBegun has the first pod running before anything else happens.
	isBegun bool
	// mostRequests ends the histories in which a node asks again and again. A leaser stops when it has opened that many.
	mostRequests int
	// isVast is set if there are more worlds than fit in memory. Only the nearest are then visited.
	isVast bool
}

// wish is a pod. on is its node, or "whereabouts". name is set for one whose address follows it.
type wish struct {
	on, address, name string
	in                ident.RangeName
	vm                vmEvent
}

// vmEvent is why the virtual machine gets a new pod.
type vmEvent uint8

const (
	notAVM vmEvent = iota
	vmStarts
	vmMigrates
)

func (w wish) need(podName string) lease.Need {
	need := lease.Need{Network: networkOf(cmp.Or(w.in, rangeName))}
	need.For = lease.Pod{Namespace: "default", Name: cmp.Or(w.name, podName), UID: ident.PodUID(podName), Interface: "net1"}
	if w.vm != notAVM {
		need.For.Name = "virt-launcher-" + podName
	}
	if w.name != "" {
		need.Owner = lease.OwnerOf(need.For)
	}
	if w.address != "" {
		need.Addresses = []netip.Addr{netip.MustParseAddr(w.address)}
	}
	return need
}

// start returns a world in which the monitors have called the roll, and every node has answered.
func (s *scenario) start() *world {
	quiet := *s
	quiet.pods, quiet.mayEnd, quiet.mostFaults, quiet.kinds = nil, 0, 0, 0
	w := &world{scenario: &quiet, made: map[string]int{}, api: newEtcd()}
	for _, name := range s.nodes {
		m := newMachine(name, name)
		m.labels = map[string]string{"zone": name}
		w.addMachine(m)
	}
	if s.device != "" {
		w.ofDevices = []netip.Addr{netip.MustParseAddr(s.device)}
	}
	if s.foreign != nil {
		need, m := s.foreign.need("theirs"), w.machines[slices.Index(s.nodes, s.foreign.on)]
		m.pods = []pod{{name: "theirs", need: need, addrs: need.Addresses, isForeign: true}}
		m.pods[0].need.Addresses = nil
		w.writePod(m, m.pods[0])
	}
	for i := range s.leaders {
		w.monitors = append(w.monitors, w.newMonitor("monitor"+strconv.Itoa(i), 0))
		w.relist(i)
	}
	w = w.rest(nil)
	for i := range w.monitors {
		w.editMonitor(i).hasRival = s.leaders > 1
	}
	if s.isSavedFirst {
		w.backup = w.api
	}
	if s.isBegun {
		quiet.pods = s.pods[:1]
		w = w.rest(nil)
	}
	w.scenario = s
	return w
}

// round lets each move that is possible happen once, but for those that are left out.
func (w *world) round(leftOut []string, check func(*world) error) (*world, error) {
	done := map[string]bool{}
	isNext := func(m move) bool { return !done[m.actor+m.what] && !slices.Contains(leftOut, m.what) }
	for moves := w.moves(); slices.ContainsFunc(moves, isNext); moves = w.moves() {
		m := moves[slices.IndexFunc(moves, isNext)]
		done[m.actor+m.what], w = true, w.after(m)
		if err := check(w); err != nil {
			return w, err
		}
	}
	return w, nil
}

// rest lets everyone take turns for a good while.
func (w *world) rest(leftOut []string) *world {
	for range 14 {
		w, _ = w.round(leftOut, func(*world) error { return nil })
	}
	return w
}

func (w *world) inUse() []netip.Addr {
	addrs := slices.Concat(w.ofWhereabouts, w.ofDevices)
	ofVMs := map[string]bool{}
	for _, m := range w.machines {
		for _, p := range m.pods {
			for _, addr := range p.addrs {
				// The pods of one run of a virtual machine count as one.
				if key := string(p.vmi) + addr.String(); p.vmi == "" || !ofVMs[key] {
					addrs, ofVMs[key] = append(addrs, addr), true
				}
			}
		}
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return addrs
}

func (w *world) checkSafe() error {
	if addrs := w.inUse(); len(slices.Compact(slices.Clone(addrs))) < len(addrs) {
		return fmt.Errorf("an address is on two pods: %s", addrs)
	}
	return nil
}

// whoWaitsInVain names a pod that waits though what it needs is on no pod, or returns "".
func (w *world) whoWaitsInVain() string {
	inUse, running := w.inUse(), map[lease.Owner]bool{}
	var vmRuns []types.UID
	for _, m := range w.machines {
		for _, p := range m.pods {
			running[p.need.Owner] = running[p.need.Owner] || (p.addrs != nil && p.need.Owner.Kind != lease.Nobody)
			if p.vmi != "" && p.addrs != nil {
				vmRuns = append(vmRuns, p.vmi)
			}
		}
	}
	for _, m := range w.machines {
		for _, p := range m.pods {
			isTaken := slices.ContainsFunc(p.need.Addresses, func(a netip.Addr) bool { return slices.Contains(inUse, a) })
			mustWait := w.isFullFor(m, p, inUse) || isTaken || running[p.need.Owner]
			if p.vmi != "" && len(vmRuns) > 0 {
				hasItsAddress := func(other pod) bool { return other.vmi != "" && other.addrs != nil }
				mustWait = w.migration != "to-"+string(p.need.For.UID) || vmRuns[0] != p.vmi || slices.ContainsFunc(m.pods, hasItsAddress)
			}
			// A restore may have wiped its Pod out. kubelet then ends it.
			isDisowned := p.vmi != "" && w.api.pods[p.need.For.Name] == nil
			if p.addrs == nil && !mustWait && !isDisowned {
				return string(p.name) + " on " + m.name
			}
		}
	}
	return ""
}

// isFullFor reports whether some range set has no address that a pod could get. A stopped virtual machine keeps its own.
func (w *world) isFullFor(m *machine, p pod, inUse []netip.Addr) bool {
	taken := slices.Clone(inUse)
	for _, s := range w.api.sticky {
		if s.Spec.Owner.Kind == lease.VM && p.vmi != w.vmi && !slices.Contains(taken, s.Spec.Addr()) {
			taken = append(taken, s.Spec.Addr())
		}
	}
	share, _ := w.ranges[p.need.Range].ShareOf(m.name, foreign.NodeFacts{UID: "any", Labels: m.labels})
	return share == nil || slices.ContainsFunc(share, func(z ranges.Zone) bool {
		return float64(len(slices.DeleteFunc(slices.Clone(taken), func(a netip.Addr) bool { return !z.Usable(a) }))) >= z.Capacity()
	})
}

// settle stops the faults, and lets everyone take turns. No pod starts or ends meanwhile.
func (w *world) settle() (*world, error) {
	const rounds = 60
	calm := *w.scenario
	calm.pods, calm.mayEnd, calm.mostFaults, calm.mostRequests = nil, 0, 0, 1<<30
	w = w.clone()
	w.scenario = &calm
	for range rounds {
		if w.whoWaitsInVain() == "" {
			return w, nil
		}
		var err error
		if w, err = w.round(nil, (*world).checkSafe); err != nil {
			return w, err
		}
		w.passTime()
		w.deleteLostPods()
	}
	return w, fmt.Errorf("the faults have stopped, and %s is never served:\n%s", w.whoWaitsInVain(), w)
}

// deleteLostPods does what kubelet would in the end, for a Pod whose sandbox has gone with an earlier boot of its node.
func (w *world) deleteLostPods() {
	for _, object := range byName(w.api.pods) {
		hasIt := func(m *machine) bool {
			return slices.ContainsFunc(m.pods, func(p pod) bool { return p.need.For.Name == object.Name })
		}
		if w.api.nodes[object.Spec.NodeName].IsReady && !slices.ContainsFunc(w.machines, hasIt) {
			delete(w.editAPI().pods, object.Name)
		}
	}
}

// passTime ends the cooldowns that the cluster keeps, and lets each monitor call the roll again.
func (w *world) passTime() {
	for name, old := range w.editAPI().requests {
		request := old.DeepCopy()
		cool(&request.Spec)
		w.api.requests[name] = request
	}
	for i := range w.monitors {
		w.catchUp(i)
		a := w.monitors[i]
		for _, l := range inOrder(a.lists, compareBoots) {
			if !a.isCurrent(l.boot) {
				a.setList(&list{l.boot, cool(l.spec.DeepCopy()), l.nodeUID, l.goesWithNode})
			}
		}
		if a.wantsCall {
			a.everyone = call{}
		}
	}
}

func cool(spec *v1alpha1.RequestSpec) *v1alpha1.RequestSpec {
	for i := range spec.Returns {
		spec.Returns[i].CooledAt = v1alpha1.Instant{}
	}
	return spec
}

// history is how a world came about.
type history struct {
	before *history
	last   string
}

func (h *history) String() string {
	if h == nil {
		return ""
	}
	return h.before.String() + "\n  " + h.last
}

// soak is how much further `make soak` goes.
func soak() int {
	factor, _ := strconv.Atoi(os.Getenv("SOAK"))
	return max(factor, 1)
}

// explore visits every world once, the nearest first. Settling one costs as much as visiting a hundred, so it settles a sample.
func explore(t *testing.T, s scenario) {
	type visit struct {
		*world
		*history
	}
	const settleEvery = 400
	mostWorlds := 80_000 * min(soak(), 6)
	seed := maphash.MakeSeed()
	seen, views := map[uint64]bool{}, map[string]*monitor{}
	visited, mostRunning := 0, 0
	for queue := []visit{{s.start(), nil}}; len(queue) > 0; queue = queue[1:] {
		if s.isVast && visited == mostWorlds {
			t.Log("left out", len(queue), "worlds, and all that follow from them")
			break
		}
		here := queue[0]
		queue[0] = visit{}
		err := here.checkSafe()
		if visited++; err == nil && visited%max(settleEvery/soak(), 1) == 0 {
			_, err = here.settle()
		}
		if err != nil {
			t.Fatal(err, "\nafter:", here.history)
		}
		mostRunning = max(mostRunning, len(here.inUse()))
		for _, m := range here.moves() {
			next := here.after(m)
			sum := maphash.String(seed, next.String())
			if seen[sum] {
				continue
			}
			seen[sum] = true
			for i, a := range next.monitors { // so each view is planned for only once
				if known := views[a.String()]; known != nil {
					next.monitors[i] = known
				} else {
					views[a.String()] = a
				}
			}
			queue = append(queue, visit{next, &history{here.history, m.actor + " " + m.what}})
		}
	}
	t.Log(visited, "worlds")
	if mostRunning == 0 {
		t.Fatal("no pod ever had an address")
	}
}

func only(r *ranges.Range) map[ident.RangeName]*ranges.Range {
	return map[ident.RangeName]*ranges.Range{r.Name(): r}
}

func rangeOf(spec string) map[ident.RangeName]*ranges.Range { return only(namedRange(rangeName, spec)) }

func specOf(addresses int, more ...string) map[ident.RangeName]*ranges.Range {
	return rangeOf(fmt.Sprintf(`{"ranges":[[{"subnet":"10.0.0.0/24","rangeEnd":"10.0.0.%d","gateway":"none"}]%s]%s}`,
		addresses, strings.Join(slices.DeleteFunc(slices.Clone(more), isKey), ""), strings.Join(slices.DeleteFunc(more, isRange), "")))
}

func isRange(text string) bool { return strings.HasPrefix(text, ",[") }
func isKey(text string) bool   { return !isRange(text) }

const (
	noCooldown      = `,"cooldown":0`
	oneIPv6         = `,[{"subnet":"fd00::/64","rangeEnd":"fd00::1","gateway":"none"}]`
	sticky          = `,"sticky":"1h"`
	withWhereabouts = `,"whereabouts":{"namespace":"kube-system"}`
)

// small has two nodes, with a pod on each that wants the one address.
func small(kinds fault, mostFaults int) scenario {
	return scenario{
		ranges: specOf(1, noCooldown), nodes: []string{"a", "b"}, leaders: 1, pods: []wish{{on: "a"}, {on: "b"}},
		kinds: kinds, mostFaults: mostFaults, mostRequests: 2,
	}
}

func TestModelWithTwoLeaders(t *testing.T) {
	t.Parallel()
	s := small(staleViews, 1)
	s.leaders = 2
	explore(t, s)
}

func TestModelWithAPodThatComesBack(t *testing.T) {
	t.Parallel()
	s := small(staleViews|lostReplies|crashes, 1)
	s.pods, s.mayEnd = []wish{{on: "a"}, {on: "a"}, {on: "b"}}, 1
	explore(t, s)
}

// The node asks again for an address that it has returned, and the monitor sees only the return.
func TestModelWithAReturnThatIsSeenLate(t *testing.T) {
	t.Parallel()
	s := small(staleMonitors, 1)
	s.pods, s.mayEnd, s.mostRequests = []wish{{on: "b"}, {on: "a"}, {on: "a"}}, 1, 3
	explore(t, s)
}

func TestModelWithNodesThatFail(t *testing.T) {
	t.Parallel()
	explore(t, small(reboots|partitions|deletedNodes|namesakes|lostDataDirs, 1))
}

func TestModelWithALostLeaseDirectory(t *testing.T) {
	t.Parallel()
	s := small(lostLeaseDirs, 1)
	s.mayEnd = 1
	explore(t, s)
}

func TestModelWithDeletedNodesAsFences(t *testing.T) {
	t.Parallel()
	s := small(reboots|staleMonitors, 1)
	s.ranges = specOf(1, noCooldown, `,"fenceDeletedNodes":true`)
	explore(t, s)
}

func TestModelWithARestore(t *testing.T) {
	t.Parallel()
	s := small(restores, 1)
	s.mayEnd = 1
	explore(t, s)
}

// The leaser may see a lease that the restore has wiped out.
func TestModelWithARestoreAndAStaleLeaser(t *testing.T) {
	t.Parallel()
	s := small(restores|staleLeasers, 2)
	s.isSavedFirst = true
	explore(t, s)
}

// A monitor that starts after the restore has never seen the leases that were lost.
func TestModelWithARestoreAndACrash(t *testing.T) {
	t.Parallel()
	s := small(restores|crashes, 2)
	s.isSavedFirst = true
	explore(t, s)
}

func TestModelWithTwoHalves(t *testing.T) {
	t.Parallel()
	s := small(crashes|staleViews, 1)
	s.ranges = specOf(1, oneIPv6, noCooldown)
	explore(t, s)
}

func TestModelWithSpares(t *testing.T) {
	t.Parallel()
	s := small(0, 0)
	s.ranges, s.spares, s.mostRequests = specOf(4, noCooldown), 1, 3
	s.pods = []wish{{on: "a"}, {on: "b", address: "10.0.0.2"}}
	explore(t, s)
}

func TestModelWithAFollowedPod(t *testing.T) {
	t.Parallel()
	s := small(partitions, 1)
	s.ranges, s.mayEnd = specOf(2, sticky, noCooldown), 1
	s.pods = []wish{{on: "a", name: "db-0"}, {on: "b", name: "db-0"}}
	explore(t, s)
}

func TestModelWithRequests(t *testing.T) {
	t.Parallel()
	s := small(staleViews, 1)
	s.ranges, s.mayEnd = specOf(2), 1
	s.pods = []wish{{on: "a", address: "10.0.0.2"}, {on: "b", address: "10.0.0.2"}}
	explore(t, s)
}

func TestModelBesideWhereabouts(t *testing.T) {
	t.Parallel()
	s := small(staleViews|lostReplies|crashes, 1)
	s.ranges, s.mayEnd = specOf(1, noCooldown, withWhereabouts), 1
	s.pods = []wish{{on: "a"}, {on: "whereabouts"}, {on: "b"}}
	explore(t, s)
}

// large has everything at once, but for two losses of one fact.
func large(rng *rand.Rand) scenario {
	s := scenario{
		nodes: []string{"a", "b", "c", "d", "e"}, leaders: 2, mayEnd: 20, spares: rng.IntN(3), mostFaults: 25, mostRequests: 1 << 30,
		kinds: staleViews | lostReplies | crashes | reboots | partitions | deletedNodes | namesakes | lostDataDirs | restores |
			brokenWatches | stops | drains | deletedLeases,
	}
	keys := []string{[]string{"", noCooldown}[rng.IntN(2)], sticky}
	hosts := s.nodes
	switch rng.IntN(4) {
	case 0: // a restore makes whereabouts forget its own pods
		keys, hosts = append(keys, withWhereabouts), append(slices.Clone(hosts), "whereabouts")
		s.kinds &^= restores
	case 1:
		keys = append(keys, `,[{"subnet":"fd00::/64","rangeEnd":"fd00::7","gateway":"none"}]`)
	case 2:
		s.kinds = s.kinds&^lostDataDirs | lostLeaseDirs
	}
	s.ranges = specOf(8, keys...)
	for range 30 {
		w := wish{on: hosts[rng.IntN(len(hosts))]}
		if kind := rng.IntN(5); kind == 0 {
			w.address = fmt.Sprint("10.0.0.", 1+rng.IntN(8))
		} else if kind == 1 {
			w.name = fmt.Sprint("db-", rng.IntN(3))
		}
		s.pods = append(s.pods, w)
	}
	return s
}

func TestModelAtRandom(t *testing.T) {
	t.Parallel()
	const moves = 1500
	served := 0
	for seed := range uint64(40 * soak()) {
		rng := rand.New(rand.NewPCG(seed, 27))
		s := large(rng)
		w := s.start()
		var past *history
		for range moves {
			// Most of what could happen is a fault, a start or an end, and would use those up at once.
			calm := *w.scenario
			if rng.IntN(20) > 0 {
				calm.mostFaults, calm.mayEnd = 0, 0
			}
			if rng.IntN(4) > 0 {
				calm.pods = nil
			}
			w.scenario = &calm
			all := w.moves()
			m := all[rng.IntN(len(all))]
			if m.what == "gives a pod its addresses" {
				served++
			}
			w, past = w.after(m), &history{past, m.actor + " " + m.what}
			w.scenario = &s
			if err := w.checkSafe(); err != nil {
				t.Fatal("seed ", seed, ": ", err, "\nafter:", past)
			}
		}
		if _, err := w.settle(); err != nil {
			t.Fatal("seed ", seed, ": ", err)
		}
	}
	if served < 4*40*soak() {
		t.Fatal("the runs have served only ", served, " pods")
	}
}
