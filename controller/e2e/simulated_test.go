//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/leaser"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/nodeplan"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/probe"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// simulated is a node that has the real leaser's loop and watches, and its disk and its pods in memory. It knows one range set.
type simulated struct {
	name    string
	network lease.Network
	changed chan struct{}

	mu      sync.Mutex
	held    map[v1alpha1.Key]nodeplan.Held
	inUse   map[v1alpha1.Key]bool
	waiters map[nodeplan.WaiterID]chan lease.Answer
	started int
	spares  int
}

func (n *simulated) identity() lease.Identity { return lease.Identity{Boot: "boot-of-" + n.name} }

func (n *simulated) change(do func()) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	do()
	select {
	case n.changed <- struct{}{}:
	default:
	}
	return nil
}

func (n *simulated) Changed() <-chan struct{} { return n.changed }

func (n *simulated) Observe(_ context.Context, node *nodeplan.Node) (leaser.Observed, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	node.Identity, node.Held, node.Spares = n.identity(), maps.Clone(n.held), map[lease.Network]int{n.network: n.spares}
	node.Traces, node.Waiters = map[v1alpha1.Key]nodeplan.Trace{}, map[nodeplan.WaiterID]lease.Need{}
	for _, key := range slices.AppendSeq(slices.Collect(maps.Keys(n.held)), maps.Keys(node.Leases)) {
		node.Traces[key] = map[bool]nodeplan.Trace{true: nodeplan.Present, false: nodeplan.Absent}[n.inUse[key]]
	}
	for w := range n.waiters {
		node.Waiters[w] = lease.Need{Network: n.network}
	}
	return leaser.Observed{}, nil
}

func (n *simulated) Take(_ context.Context, t nodeplan.Taking) error {
	return n.change(func() { n.held[t.Lease.Key()] = t.Held() })
}

func (n *simulated) Confirm(_ context.Context, h nodeplan.Held, _ probe.Answer) error {
	return n.change(func() {
		h = n.held[h.Key]
		h.Standing = nodeplan.Usable
		n.held[h.Key] = h
	})
}

func (n *simulated) Drop(_ context.Context, h nodeplan.Held) error {
	return n.change(func() { delete(n.held, h.Key) })
}

func (n *simulated) GiveUp(_ context.Context, all []nodeplan.Held) (gaveUp bool, _ error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, h := range all {
		if !n.inUse[h.Key] {
			delete(n.held, h.Key)
			gaveUp = true
		}
	}
	return gaveUp, nil
}

func (n *simulated) Reply(w nodeplan.WaiterID, answer lease.Answer) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if answers := n.waiters[w]; answers != nil && answer.Outcome != lease.Waiting && len(answers) == 0 {
		answers <- answer
	}
}

// Nothing but the leaser reads a simulated node's disk, and it has no link.

func (*simulated) Show(map[ident.RangeName]*leaser.ShownRange) error       { return nil }
func (*simulated) Mark(context.Context, nodeplan.Held, probe.Answer) error { return nil }
func (*simulated) SetTrouble(string)                                       {}
func (*simulated) Ask(context.Context, probe.Question) probe.Answer        { return probe.Answer{} }

// startPod tries again after a refusal, as kubelet does, until it has an address or ctx ends.
func (n *simulated) startPod(ctx context.Context) (got v1alpha1.Key) {
	for w := nodeplan.WaiterID(""); ctx.Err() == nil; {
		answers := make(chan lease.Answer, 1)
		_ = n.change(func() {
			delete(n.waiters, w)
			for key, h := range n.held {
				if !n.inUse[key] && h.Standing == nodeplan.Usable && n.waiters[h.Waiter] == nil {
					h.WasUsed, got = true, key
					n.held[key], n.inUse[key], n.spares = h, true, nodeplan.SparesFor(n.started, true)
					return
				}
			}
			n.started++
			w = nodeplan.WaiterID(fmt.Sprintf("%08d", n.started))
			n.waiters[w] = answers
		})
		if got.Addr().IsValid() {
			break
		}
		select {
		case answer := <-answers:
			if answer.Outcome != lease.Granted {
				time.Sleep(time.Second)
			}
		case <-ctx.Done():
		}
	}
	return got
}

// simulate starts nodes that each have so many pods already, on the addresses from first on.
func (s *sharing) simulate(count, pods int, name ident.RangeName, first string) []*simulated {
	var (
		nodes   []*simulated
		creates errgroup.Group
	)
	creates.SetLimit(16)
	addr, ctx := netip.MustParseAddr(first), s.b.Context()
	for i := range count {
		n := &simulated{
			name: fmt.Sprint("n", i), network: lease.Network{Range: name, Name: "storage", DataDir: ident.DefaultDataDir}, changed: make(chan struct{}, 1),
			held: map[v1alpha1.Key]nodeplan.Held{}, inUse: map[v1alpha1.Key]bool{}, waiters: map[nodeplan.WaiterID]chan lease.Answer{},
		}
		nodes = append(nodes, n)
		var leases []*v1alpha1.IPAMLease
		for range pods {
			id := lease.RequestID(fmt.Sprintf("%026x", addr.As4()))
			key := v1alpha1.KeyOf(name, addr)
			holder := v1alpha1.Holder{Node: n.name, Identity: n.identity(), Network: n.network.Name, DataDir: n.network.DataDir, Request: id}
			pod := lease.Pod{Namespace: "default", Name: fmt.Sprintf("web-5d8f7c9b6d-%x", addr.As4())}
			l := v1alpha1.NewLease(v1alpha1.LeaseSpec{Key: key, Holder: holder}, v1alpha1.LeaseStatus{State: v1alpha1.Used, UsedBy: pod.FullName()})
			n.held[key] = nodeplan.Held{Key: key, Network: n.network, Request: id, Standing: nodeplan.Usable, Pod: pod, WasUsed: true}
			n.inUse[key] = true
			leases, addr = append(leases, l), addr.Next()
		}
		creates.Go(func() error {
			for _, l := range leases {
				if _, err := s.api.Leases.Create(ctx, l); err != nil {
					return err
				}
			}
			return s.addAgent(ctx, i, s.agents.port)
		})
	}
	must(s.b, creates.Wait())
	var running sync.WaitGroup
	s.b.Cleanup(running.Wait)
	for _, n := range nodes {
		running.Go(func() { _ = leaser.New(n.name, s.api, n, n).Run(ctx) })
		time.Sleep(time.Duration(count*pods) * time.Microsecond) // each lists the leases as it starts
	}
	s.await("true", func() string {
		requests, err := s.api.Requests.List(ctx)
		return fmt.Sprint(len(requests) >= count, len(requests), err)
	})
	return nodes
}

type runningPod struct {
	node *simulated
	key  v1alpha1.Key
}

// startPods starts one on each of the nodes, and sends each once it runs.
func startPods(ctx context.Context, nodes []*simulated) <-chan runningPod {
	running := make(chan runningPod, len(nodes))
	for _, n := range nodes {
		go func() { running <- runningPod{n, n.startPod(ctx)} }()
	}
	return running
}

// receive waits for so many pods, no two of which may have one address.
func (s *sharing) receive(running <-chan runningPod, count int) (all []runningPod) {
	seen := map[v1alpha1.Key]bool{}
	for len(all) < count {
		select {
		case p := <-running:
			if all = append(all, p); seen[p.key] {
				s.b.Fatal(p.key.Addr(), " is on two pods")
			}
			seen[p.key] = true
		case <-time.After(time.Minute):
			s.b.Fatalf("missed: %d of %d pods that fit are served, with %+v", len(all), count, s.status("tight"))
		}
	}
	return all
}

func BenchmarkSharedExactFit(b *testing.B) {
	s := newSharing(b)
	s.makeRange("tight", `"ranges":[[{"subnet":"10.1.0.0/16","rangeEnd":"10.1.3.232","gateway":"none"}]],"cooldown":0`)
	nodes := s.simulate(100, 0, "tight", "10.1.0.1")
	s.startMonitor()
	// The first pods bring every node spares, and then the rest all come to ten of the nodes.
	first := s.receive(startPods(b.Context(), nodes), 100)
	s.awaitStatus("tight", func(r v1alpha1.RangeStatus) bool { return r.Spare >= 200 })
	start, rest := time.Now(), make(chan runningPod, 1000)
	for _, p := range first {
		rest <- p
	}
	go func() {
		for p := range startPods(b.Context(), slices.Repeat(nodes[:10], 90)) {
			rest <- p
		}
	}()
	s.receive(rest, 1000)
	b.ReportMetric(time.Since(start).Seconds(), "s-for-900-more")
	b.ReportMetric(0, "ns/op")
}

// BenchmarkSharedTinyRange has 100 pods on as many nodes take turns on 29 addresses. Each wave must use them all.
func BenchmarkSharedTinyRange(b *testing.B) {
	s := newSharing(b)
	s.makeRange("tight", `"ranges":[[{"subnet":"10.1.0.0/27"}]],"cooldown":0`)
	nodes := s.simulate(100, 0, "tight", "10.1.0.1")
	s.startMonitor()
	s.awaitStatus("tight", func(r v1alpha1.RangeStatus) bool { return r.Ready })
	running, slowest := startPods(b.Context(), nodes), time.Duration(0)
	for left := len(nodes); left > 0; left -= 29 {
		start := time.Now()
		wave := s.receive(running, min(left, 29))
		slowest = max(slowest, time.Since(start))
		for _, p := range wave {
			_ = p.node.change(func() { delete(p.node.inUse, p.key) })
		}
	}
	b.ReportMetric(slowest.Seconds(), "s-for-the-slowest-wave")
	b.ReportMetric(0, "ns/op")
}

// watchLeases returns the share of a core that the monitor takes while nothing happens.
func watchLeases(b *testing.B, count int) float64 {
	const podsOnEach, period = 50, 20 * time.Second
	s := newSharing(b)
	s.makeRange("large", `"ranges":[[{"subnet":"10.0.0.0/12"}]]`)
	s.simulate(count, podsOnEach, "large", "10.8.0.0")
	monitor, own := s.startMonitor(), s.newHost("real")
	s.awaitStatus("large", func(r v1alpha1.RangeStatus) bool { return r.Used == count*podsOnEach })
	own.adding(podsOnEach, "large")()
	// The spares shrink a minute after the last pod has started.
	time.Sleep(70 * time.Second)
	s.awaitStatus("large", func(r v1alpha1.RangeStatus) bool { return r.Used == (count+1)*podsOnEach })
	writes := func() float64 { return s.writes("ipamleases") + s.writes("ipamrequests") + s.writes("ipamranges") }
	before, cpu := writes(), monitor.cpuSeconds(b)
	time.Sleep(period)
	share, idleWrites := (monitor.cpuSeconds(b)-cpu)/period.Seconds(), writes()-before
	monitorPeak, leaserPeak := monitor.peakMiB(b), own.leaser.peakMiB(b)
	for unit, value := range map[string]float64{"cores": share, "idle-writes": idleWrites, "monitor-MiB": monitorPeak, "leaser-MiB": leaserPeak, "ns/op": 0} {
		b.ReportMetric(value, unit)
	}
	if idleWrites > 0 || monitorPeak >= 300 || leaserPeak >= 40 {
		b.Errorf("missed: %v writes, %.0f MiB and %.0f MiB; the targets are none, 300 MiB and 40 MiB", idleWrites, monitorPeak, leaserPeak)
	}
	return share
}

func BenchmarkSharedFleet(b *testing.B) {
	var few, many float64
	b.Run("5000", func(b *testing.B) { few = watchLeases(b, 100) })
	b.Run("50000", func(b *testing.B) { many = watchLeases(b, 1000) })
	if few > 0 && many > 15*few {
		b.Errorf("missed: ten times the leases take %.1f times the CPU", many/few)
	}
}
