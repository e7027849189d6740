//go:build e2e

package e2e

import (
	"slices"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// The last release makes the objects and the leases' files, and this one must open them all.
func TestUpgradeOfSharedRanges(t *testing.T) {
	l := newLight(t, lastRelease())
	a, b := l.addHost("n1"), l.addHost("n2")
	l.makeRange("kept", first(7, 1)+`,"sticky":"1h","cooldown":0`)
	web := workload{network: "kept"}
	running := slices.Concat(a.runMany(2, web), b.runMany(1, web))
	db := a.run(workload{name: "db-0", network: "kept"})
	end(db)
	l.awaitIn(ours+"ipamstickyaddresses", "db-0")

	l.install(thisRelease())
	l.restartMonitor()
	b.restartPod(thisRelease())
	a.runMany(1, web) // its leaser is still the old one
	b.runMany(1, web)
	a.restartPod(thisRelease())
	Equal(t, "the sticky address", b.run(workload{name: "db-0", network: "kept"}).addrs, db.addrs)
	b.runMany(1, web)
	a.refuses(workload{name: "late", network: "kept"}, "7 used")

	end(running[0])
	Equal(t, "an address that the last release gave", b.run(workload{name: "late", network: "kept"}).addrs, running[0].addrs)
	l.awaitRow("kept", "7 +7 +0 +0 +0 +0 +0 +true")
}
