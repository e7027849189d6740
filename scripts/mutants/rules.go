package main

// rule is a safety rule: the code that keeps it, what would stand there without it,
// and the test that must tell the two apart.
type rule struct {
	name, file    string
	with, without string
	test          test
}

type test struct{ pkg, name string }

const (
	plugin     = "plugins/ipam-local"
	collector  = "gc/cmd/ipam-gc"
	controller = "controller/internal/allocator"
)

var nodesNeverOverlap = test{controller, "TestNoOverlapAndNoLeak"}

var rules = []rule{
	{"lock", "store/lock.go", "unix.LOCK_EX", "unix.LOCK_UN", test{plugin, "TestSharesTheLockWithHostLocal"}},
	{"same-lock-file", "store/lock.go", "held.Ino != named.Ino", "false", test{"store", "TestLockFileReplacedDuringTheWait"}},
	{"reread", "store/tx.go", "!current.Same(r)", "current.Junk != nil", test{collector, "TestMadeOrRemadeDuringARun"}},
	{"mtime-binding", "store/reservation.go", "slices.Contains(record.bindings, binding{r.Addr, r.mtime})", "slices.Contains(record.Addresses(), r.Addr)",
		test{plugin, "TestNothingIsReclaimedWithoutProof"}},
	{"index-check", "store/index.go", "!bytes.Equal(h[stateAt:countsAt], x.dirState())", "false", test{"store", "TestIndexNoticesAnotherWriter"}},
	{"index-checksum", "store/index.go", "digest(x.buckets[slot]) == x.sums[slot]", "true", test{"store", "TestIndexWithAStaleBucket"}},
	{"rollback", "store/store.go", "errors.Join(err, tx.rollBack())", "err", test{plugin, "TestFaultAtEachStep"}},

	{"kernel-veto", "gc/evidence.go", "heldIn: first(t.holders[r.Addr])", "heldIn: nil", test{collector, "TestWrongSocket"}},
	{"kernel-veto-in-add", "gc/evidence.go", "heldIn: first(t.holders[r.Addr])", "heldIn: nil", test{plugin, "TestNothingIsReclaimedWithoutProof"}},
	{"own-netns", "gc/verdict.go", "e.netns.presence == Alive && !e.netns.emptyShell()", "false", test{plugin, "TestGC"}},
	{"running-container", "gc/verdict.go", "e.sandbox != nil && e.sandbox.Running", "false", test{collector, "TestWhatTheRuntimeProtects"}},
	{"runtime-failure", "gc/evidence.go", "t.doubt = errors.Join(t.doubt, err)", "", test{collector, "TestNothingIsFreedWithoutTheRuntime"}},
	{"incomplete-scan", "gc/evidence.go", `errors.Join(t.doubt, fmt.Errorf("the namespace scan is incomplete: %w", err))`, "nil",
		test{plugin, "TestIncompleteScanReclaimsNothing"}},
	{"sight", "gc/survey.go", "t.checkSight(records)", "", test{collector, "TestNothingIsFreedWithoutTheRuntime"}},
	{"add-in-flight", "gc/survey.go", "settleTime = 3 * time.Second", "settleTime = 0", test{collector, "TestAddInFlightSurvivesGraceZero"}},
	{"dummy-netns", "gc/evidence.go", "case was.Inode == 0:", "case false:", test{plugin, "TestDummyNetNSIsNeverDead"}},
	{"runtimes-mounts", "gc/kernel/locate.go", "!missing && (", "false && (", test{plugin, "TestMountsThatNoProcessShows"}},
	{"orphan-has-no-process", "gc/orphan.go", "home.PID != 0", "false", test{collector, "TestTeardownOrphans"}},
	{"cooldown", plugin + "/internal/ipam/choose.go", "c.cooling.Through(a)", "(netip.Addr{})", test{plugin, "TestFreedAddressCools"}},

	{"fence", controller + "/run.go", "a.term.Inherited()", "false", nodesNeverOverlap},
	{"lease", controller + "/allocator.go", "!a.term.Current()", "false", nodesNeverOverlap},
	{"deleted-lease", "controller/internal/lease/lease.go", "start.Sub(*rivalSeen) < Duration", "false", test{"controller/internal/lease", "TestDeletedLeaseMakesNoSecondLeader"}},
	{"patch-in-doubt", controller + "/allocator.go", "a.hold(node.Name, holding{node.UID, cidrs, node.ResourceVersion})", "a.ledger.Release(owner)", nodesNeverOverlap},
	{"live-read", controller + "/allocator.go", "a.cluster.Live(ctx, name)", "a.cluster.Cached(ctx, name)", nodesNeverOverlap},
}
