package gc_test

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/store"
	. "github.com/ipamlocal/ipam-local/testbed"
)

func TestMain(m *testing.M) { Main(m.Run) }

const subnet = `"subnet":"10.0.0.0/24"`

// collectorAt returns a collector on the real kernel, whose clock stands at now and
// moves only when it sleeps. It calls meanwhile, if set, as it starts to sleep.
func collectorAt(t *testing.T, n Network, now store.Instant, meanwhile func()) *gc.Collector {
	t.Helper()
	clock := func() store.Instant { return now }
	s, err := store.Open(n.DataDir, store.Network(n.Name), clock)
	Must(t, err)
	return &gc.Collector{Targets: []gc.Target{{Store: s}}, Kernel: kernel.New(), Clock: clock, LockTimeout: time.Minute, Sleep: func(_ context.Context, d time.Duration) error {
		if meanwhile != nil {
			meanwhile()
		}
		now.Uptime, now.Wall = now.Uptime+d, now.Wall.Add(d)
		return nil
	}}
}

func outcomes(report *gc.Report) (text string) {
	for _, f := range report.Networks[0].Findings {
		text += fmt.Sprintf("%s %s/%s, ", f.Addr, f.Verdict, f.Action)
	}
	return text + fmt.Sprint(report.Err())
}

// ptp reserves before its link exists.
func TestAddInFlightSurvivesGraceZero(t *testing.T) {
	beforeTheADDs := store.SystemClock()() // so that they are always new, however slow this test is
	n, ns := NewNetwork(t, subnet), NewNetNS(t)
	n.Add(t, "in-flight", ns)
	n.Add(t, "failed", NewNetNS(t))
	c := collectorAt(t, n, beforeTheADDs, func() {
		ns.Plug("10.0.0.2")
		n.Add(t, "later", NewNetNS(t))
	})
	Equal(t, "outcomes", outcomes(c.Collect(t.Context())), "10.0.0.2 held/, 10.0.0.3 leaked/released, 10.0.0.4 young/, <nil>")
}

// host-local leaves no note of its DEL, so only time tells one from an admin's rm.
func TestHostLocalsDelInProgressIsNotUndone(t *testing.T) {
	beforeTheDEL := store.SystemClock()()
	n, ending, robbed := NewNetwork(t, subnet), NewNetNS(t), NewNetNS(t)
	ending.Plug(n.Add(t, "ending", ending))
	robbed.Plug(n.Add(t, "robbed", robbed))
	n.Using(HostLocal).Del(t, "ending")
	Must(t, os.Remove(n.Dir()+"/10.0.0.3"))
	Equal(t, "outcomes", outcomes(collectorAt(t, n, beforeTheDEL, ending.Destroy).Collect(t.Context())), "10.0.0.3 missing/restored, <nil>")
}

func TestClockSteppedForwardMakesNoFileOlderThanTheBoot(t *testing.T) {
	n := NewNetwork(t, subnet).Using(HostLocal)
	n.Add(t, "before", nil)
	n.Backdate(t)
	n.Add(t, "after", nil)
	stepped := store.SystemClock()()
	stepped.Wall = stepped.Wall.AddDate(1, 0, 0)
	Equal(t, "outcomes", outcomes(collectorAt(t, n, stepped, nil).Collect(t.Context())), "10.0.0.2 leaked/released, 10.0.0.3 unverified/, <nil>")
}

func TestZeroCollectorRefuses(t *testing.T) {
	var c gc.Collector
	for _, report := range []*gc.Report{c.Survey(t.Context()), c.Collect(t.Context()), c.Release(t.Context(), gc.Selection{Addrs: []netip.Addr{netip.IPv6Loopback()}})} {
		Contains(t, fmt.Sprint(report.Err()), "has no Kernel")
	}
}
