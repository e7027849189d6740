package lending

import (
	"fmt"
	"hash/maphash"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// scenario bounds a model. Within the bounds, every order of moves is tried.
type scenario struct {
	r       *Range
	nodes   []string
	leaders int
	// pods start in this order. mayEnd is how many of them may end.
	pods   []wish
	mayEnd int
	spares int
	// Up to mostFaults happen, of these kinds.
	kinds      fault
	mostFaults int
	// isSavedFirst has a restore go back to the start, and to no later moment.
	isSavedFirst bool
	// mostRequests ends the histories in which a node asks again and again. A leaser stops when it has opened that many.
	mostRequests int
}

// wish is a pod. on is its node, or "whereabouts".
type wish struct {
	on, address string
	follower    ident.Follower
}

func (w wish) need() lease.Need {
	need := lease.Need{Network: network, Follower: w.follower}
	if w.address != "" {
		need.Addresses = []netip.Addr{netip.MustParseAddr(w.address)}
	}
	return need
}

func (s *scenario) ranges() map[ident.RangeName]*Range {
	return map[ident.RangeName]*Range{rangeName: s.r}
}

func (s *scenario) start() *world {
	w := &world{scenario: s, made: map[string]int{}, api: &etcd{
		leases: map[string]*IPAMLease{}, requests: map[string]*IPAMRequest{}, sticky: map[string]*IPAMStickyAddress{}, nodes: map[string]NodeFacts{},
	}}
	for i, name := range s.nodes {
		w.machines = append(w.machines, newMachine(name, name))
		w.register(w.machines[i])
		w.think(i, 0)
		w.publish(i)
	}
	if s.isSavedFirst {
		w.backup = w.api
	}
	for i := range s.leaders {
		w.allocators = append(w.allocators, w.newAllocator())
		w.catchUp(i)
		for _, name := range s.nodes {
			w.poll(i, name)
		}
	}
	return w
}

func (w *world) inUse() []netip.Addr {
	addrs := slices.Clone(w.ofWhereabouts)
	for _, m := range w.machines {
		for _, p := range m.pods {
			addrs = append(addrs, p.addrs...)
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
	inUse, running := w.inUse(), map[ident.Follower]bool{}
	isFull := slices.ContainsFunc(w.r.Sets, func(set iprange.Set) bool {
		return float64(len(slices.DeleteFunc(slices.Clone(inUse), func(a netip.Addr) bool { return !set.Usable(a) }))) >= set.Capacity()
	})
	for _, m := range w.machines {
		for _, p := range m.pods {
			running[p.need.Follower] = running[p.need.Follower] || (p.addrs != nil && p.need.Follower != "")
		}
	}
	for _, m := range w.machines {
		for _, p := range m.pods {
			isTaken := slices.ContainsFunc(p.need.Addresses, func(a netip.Addr) bool { return slices.Contains(inUse, a) })
			if p.addrs == nil && !isFull && !isTaken && !running[p.need.Follower] {
				return string(p.name) + " on " + m.name
			}
		}
	}
	return ""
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
		done := map[string]bool{}
		for isNew := true; isNew; {
			moves := w.moves()
			at := slices.IndexFunc(moves, func(m move) bool { return !done[m.actor+m.what] })
			if isNew = at >= 0; isNew {
				done[moves[at].actor+moves[at].what] = true
				w = w.after(moves[at])
			}
			if err := w.checkSafe(); err != nil {
				return w, err
			}
		}
	}
	return w, fmt.Errorf("the faults have stopped, and %s is never served:\n%s", w.whoWaitsInVain(), w)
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
	seed := maphash.MakeSeed()
	seen, views := map[uint64]bool{}, map[string]*allocator{}
	visited, mostRunning := 0, 0
	for queue := []visit{{s.start(), nil}}; len(queue) > 0; queue = queue[1:] {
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
			for i, a := range next.allocators { // so each view is planned for only once
				if known := views[a.String()]; known != nil {
					next.allocators[i] = known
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

func specOf(addresses int, more ...string) *Range {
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
		r: specOf(1, noCooldown), nodes: []string{"a", "b"}, leaders: 1, pods: []wish{{on: "a"}, {on: "b"}},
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

// The node asks again for an address that it has returned, and the allocator sees only the return.
func TestModelWithAReturnThatIsSeenLate(t *testing.T) {
	t.Parallel()
	s := small(staleAllocators, 1)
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
	s := small(reboots|staleAllocators, 1)
	s.r = specOf(1, noCooldown, `,"fenceDeletedNodes":true`)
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

// An allocator that starts after the restore has never seen the leases that were lost.
func TestModelWithARestoreAndACrash(t *testing.T) {
	t.Parallel()
	s := small(restores|crashes, 2)
	s.isSavedFirst = true
	explore(t, s)
}

func TestModelWithTwoHalves(t *testing.T) {
	t.Parallel()
	s := small(crashes|staleViews, 1)
	s.r = specOf(1, oneIPv6, noCooldown)
	explore(t, s)
}

func TestModelWithSpares(t *testing.T) {
	t.Parallel()
	s := small(0, 0)
	s.r, s.spares, s.mostRequests = specOf(4, noCooldown), 1, 3
	s.pods = []wish{{on: "a"}, {on: "b", address: "10.0.0.2"}}
	explore(t, s)
}

func TestModelWithAFollowedPod(t *testing.T) {
	t.Parallel()
	s := small(partitions, 1)
	s.r, s.mayEnd = specOf(2, sticky, noCooldown), 1
	s.pods = []wish{{on: "a", follower: "default/db-0/net1"}, {on: "b", follower: "default/db-0/net1"}}
	explore(t, s)
}

func TestModelWithRequests(t *testing.T) {
	t.Parallel()
	s := small(staleViews, 1)
	s.r, s.mayEnd = specOf(2), 1
	s.pods = []wish{{on: "a", address: "10.0.0.2"}, {on: "b", address: "10.0.0.2"}}
	explore(t, s)
}

func TestModelBesideWhereabouts(t *testing.T) {
	t.Parallel()
	s := small(staleViews|lostReplies|crashes, 1)
	s.r, s.mayEnd = specOf(1, noCooldown, withWhereabouts), 1
	s.pods = []wish{{on: "a"}, {on: "whereabouts"}, {on: "b"}}
	explore(t, s)
}

// large has everything at once, but for two losses of one fact.
func large(rng *rand.Rand) scenario {
	s := scenario{
		nodes: []string{"a", "b", "c", "d", "e"}, leaders: 2, mayEnd: 20, spares: rng.IntN(3), mostFaults: 25, mostRequests: 1 << 30,
		kinds: staleViews | lostReplies | crashes | reboots | partitions | deletedNodes | namesakes | lostDataDirs | restores,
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
		s.kinds = s.kinds&^(restores|lostDataDirs) | lostLeaseDirs
	}
	s.r = specOf(8, keys...)
	for range 30 {
		w := wish{on: hosts[rng.IntN(len(hosts))]}
		if kind := rng.IntN(5); kind == 0 {
			w.address = fmt.Sprint("10.0.0.", 1+rng.IntN(8))
		} else if kind == 1 {
			w.follower = ident.Follower(fmt.Sprintf("default/db-%d/net1", rng.IntN(3)))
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
			// Most of what could happen is a fault or an end, and would use those up at once.
			calm := *w.scenario
			if rng.IntN(20) > 0 {
				calm.mostFaults, calm.mayEnd = 0, 0
			}
			w.scenario = &calm
			all := w.moves()
			m := all[rng.IntN(len(all))]
			w, past = w.after(m), &history{past, m.actor + " " + m.what}
			w.scenario = &s
			if err := w.checkSafe(); err != nil {
				t.Fatal("seed ", seed, ": ", err, "\nafter:", past)
			}
		}
		w, err := w.settle()
		if err != nil {
			t.Fatal("seed ", seed, ": ", err)
		}
		served += len(w.inUse())
	}
	if served < 4*40*soak() {
		t.Fatal("the runs ended with only ", served, " addresses in use")
	}
}
