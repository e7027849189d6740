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

var (
	nodesNeverOverlap = test{controller, "TestNoOverlapAndNoLeak"}
	hostileModel      = test{plugin + "/internal/ipam", "TestModelWithAHostileKernel"}
	askedAgain        = test{collector, "TestTeardownAsksAgainJustBefore"}
)

var rules = []rule{
	{"lock", "store/lock.go", "l.wait(ctx, deadline); err", "error(nil); err", test{plugin, "TestWaitsWhileHostLocalHasTheLock"}},
	{"same-lock-file", "store/lock.go", "held.Ino != named.Ino", "false", test{"store", "TestLockFileReplacedDuringTheWait"}},
	{"lock-not-inherited", "store/lock.go", "unix.CloseOnExec(l.fd)", "", test{"store", "TestNoChildKeepsTheLock"}},
	{"reread", "store/holding.go", "!found || !current.Same(r) {", "!found {", test{collector, "TestMadeOrRemadeDuringARun"}},
	{"mtime-binding", "store/reservation.go", "slices.Contains(record.bindings, binding{r.Addr, r.mtime})", "slices.Contains(record.Addresses(), r.Addr)",
		test{plugin, "TestNothingIsReclaimedWithoutProof"}},
	{"index-check", "store/index.go", "!bytes.Equal(h[stateAt:countsAt], x.dirState())", "false", test{"store", "TestIndexNoticesAnotherWriter"}},
	{"index-checksum", "store/index.go", "digest(x.buckets[slot]) == x.sums[slot]", "true", test{"store", "TestIndexWithAStaleBucket"}},
	{"rollback", "store/store.go", "errors.Join(err, tx.rollBack())", "errors.Join(err)", test{"store", "TestPanicRollsBackAndUnlocks"}},
	{"ended-tx", "store/dir.go", "d.fd = -1 //", "//", test{"store", "TestTxIsUselessAfterItsUpdate"}},
	{"unreadable-file", "store/tx.go", "r.unreadable() && mayBeOwn", "false && mayBeOwn", test{plugin, "TestDelThatCannotOpenItsFileFails"}},
	{"stamps-kept", "store/coolingfile.go", "errors.Is(err, errNoStamps) && s.dir != nil", "err != nil", test{plugin, "TestPassingErrorKeepsTheStamps"}},
	{"sigpipe", plugin + "/main.go", "signal.Ignore(syscall.SIGPIPE)", "signal.Ignored(syscall.SIGPIPE)", test{plugin, "TestAddWhoseReaderHasGoneIsUndone"}},

	{"kernel-veto", "gc/survey.go", "heldIn: first(o.holders[r.Addr])", "heldIn: nil", test{collector, "TestWrongSocket"}},
	{"kernel-veto-in-add", "gc/survey.go", "heldIn: first(o.holders[r.Addr])", "heldIn: nil", test{plugin, "TestNothingIsReclaimedWithoutProof"}},
	{"own-netns", "gc/verdict.go", "e.netns.presence == Alive && !e.netns.emptyShell()", "false", test{plugin, "TestKernelsOwnIDOfALiveSandbox"}},
	{"running-container", "gc/verdict.go", "e.sandbox != nil && e.sandbox.Running", "false", test{collector, "TestWhatTheRuntimeProtects"}},
	{"placeholder", "gc/verdict.go", "e.olderThanBoot && !e.placeholder()", "e.olderThanBoot", test{plugin, "TestFilesWithNoRecordAreReclaimedOnlyOnProof"}},
	{"runtime-failure", "gc/observations.go", "o.runtimeErr = err", "", test{collector, "TestNothingIsFreedWithoutTheRuntime"}},
	{"incomplete-scan", "gc/observations.go", "if err != nil {\n\t\to.lookErr", "if false {\n\t\to.lookErr", test{plugin, "TestIncompleteScanReclaimsNothing"}},
	{"boot-stamp", "gc/observations.go", "return o.view.BootStamp", "return implied", test{"gc", "TestClockSteppedForwardMakesNoFileOlderThanTheBoot"}},
	{"right-place", "gc/survey.go", "o.placeErr != nil && !provedHere", "false && !provedHere", test{collector, "TestAbsenceCountsOnlyFromTheRightPlace"}},
	{"right-place-model", "gc/survey.go", "o.placeErr != nil && !provedHere", "false && !provedHere", hostileModel},
	{"deep-enough", "gc/survey.go", "!o.askForDepth(e.depthToFree())", "false", test{plugin, "TestNothingIsReclaimedWithoutProof"}},
	{"any-cache-entry", "gc/survey.go", "cached.presence == Alive || !e.recorded", "false", test{plugin, "TestFilesWithNoRecordAreReclaimedOnlyOnProof"}},
	{"call-in-flight", "gc/settle.go", "if wait <= 0 {", "if true {", test{"gc", "TestAddInFlightSurvivesGraceZero"}},
	{"netns-id", "gc/kernel/identity.go", "int32(id), true", "int32(id), false", test{plugin, "TestMacvlanThatOnlyASocketKeeps"}},
	{"netns-id-in-storm", "gc/kernel/identity.go", "int32(id), true", "int32(id), false", test{plugin, "TestKillStorm"}},
	{"id-of-same-host", "gc/netns.go", "was.HasNSID && sameHost", "was.HasNSID", test{plugin, "TestIDsOfAnotherNetNSProveNothing"}},
	{"host-link", "gc/netns.go", "l.Index == was.HostLink", "false", test{plugin, "TestKernelsOwnIDOfALiveSandbox"}},
	{"dummy-netns", "gc/netns.go", "case was.Inode == 0 && !was.HasNSID:", "case false:", test{plugin, "TestDummyNetNSIsNeverDead"}},
	{"runtimes-mounts", "gc/kernel/locate.go", "!missing && (", "false && (", test{plugin, "TestMountsThatNoProcessShows"}},
	{"adopt-one-sandbox", "gc/collect.go", "fromRuntime(f.Owner.ID) && files == 1", "true", test{collector, "TestAdoptionLetsADeathBeProvedLater"}},
	{"stale-claim", "gc/claims.go", "(own.found == ns || (own.found == nil && own.presence == Unknown && listedLive))", "true", test{collector, "TestStaleClaimTakesNothing"}},
	{"del-not-undone", "gc/collect.go", "f.fromRecord && !tx.HasRecord(f.Owner)", "false", test{collector, "TestDelInProgressIsNotUndone"}},
	{"orphan-has-no-process", "gc/orphan.go", "o.askForDepth(Tasks) && f.ownNetNS.PID == 0", "o.askForDepth(Tasks)", test{collector, "TestTeardownOrphans"}},
	{"all-attachments-due", "gc/teardown.go", "c.allDue(orphans[id])", "true", test{collector, "TestEveryAttachmentMustBeDue"}},
	{"reread-before-teardown", "gc/teardown.go", "is.Same(was.Reservation) && ", "", askedAgain},
	{"ask-before-teardown", "gc/teardown.go", " && how.stillWanted(fresh, is.Finding)", "", askedAgain},

	{"cooldown", plugin + "/internal/ipam/choose.go", "through := c.cooling.Through(addr)", "through := (netip.Addr{})", test{plugin, "TestFreedAddressCools"}},
	{"outside-change", plugin + "/internal/ipam/request.go", "tx.OutsideChange() != 0", "false", test{plugin, "TestAddRestoresWhatWasRemoved"}},
	{"occupied", plugin + "/internal/ipam/choose.go", "return c.occupied[addr], nil", "return false, nil", hostileModel},
	{"requested-in-use", plugin + "/internal/ipam/choose.go", "c.occupied[addr] && !c.mayShare(addr)", "false", test{plugin, "TestRequestedAddressThatIsInUseWithNoFile"}},
	{"bridges-own-address", "internal/netconf/gateway.go", "slices.ContainsFunc(sets, isUsable)", "slices.ContainsFunc(sets[:0], isUsable)", test{plugin, "TestNoPodGetsTheBridgesOwnAddress"}},
	{"same-bridge", plugin + "/internal/ipam/choose.go", "return o.SameBridge", "return false", test{plugin, "TestRenamedNetwork"}},
	{"rename-rolled-back", plugin + "/internal/ipam/request.go", " || tx.AnotherServed(q.wire())", "", test{plugin, "TestRenameThatIsRolledBack"}},
	{"routed-wire", plugin + "/internal/ipam/choose.go", "o.Routed &&", "false &&", test{plugin, "TestRenamedNetwork"}},
	{"hidden-address", "gc/plugin.go", "(netns.presence == Alive && !netns.emptyShell())", "false", test{plugin, "TestLostFileOfASandboxThatHidesItsAddress"}},
	{"walk-still-due", plugin + "/internal/ipam/heal.go", " || !q.store.StartedAfter(store.Restoring, -1)", "", test{plugin, "TestWalkThatFailedIsMadeAgain"}},
	{"only-denials-end-it", plugin + "/internal/ipam/heal.go", "return errors.Is(err, fs.ErrPermission)", "return errors.Is(err, fs.ErrPermission) || true", test{plugin, "TestWalkThatFailedIsMadeAgain"}},
	{"other-boot-id", "gc/netns.go", "was.Cookie == 0 || isProcessPath(was.Path) ||", "true ||", test{"gc/cmd/ipam-gc", "TestAnotherBootIDIsNoProofAgainstALiveNetNS"}},
	{"unproven-container", "gc/survey.go", "case o.mayBeElsewhere &&", "case false &&", test{"gc/cmd/ipam-gc", "TestContainerThatShowsNoSignOfBeingTheNode"}},
	{"same-segment", plugin + "/internal/ipam/heal.go", "theirs.Segment == q.conf.Segment", "false", test{plugin, "TestRenamedNetwork"}},

	{"fence", controller + "/run.go", "a.term.Inherited()", "false", nodesNeverOverlap},
	{"lease", controller + "/allocator.go", "!a.term.Current()", "false", nodesNeverOverlap},
	{"deposed-leader", "controller/internal/lease/lease.go", "l.renewed.Swap(nil) != nil", "l.renewed.Swap(nil) != nil && false", nodesNeverOverlap},
	{"deleted-lease", "controller/internal/lease/lease.go", "start.Sub(*rivalSeen) < Duration", "false", test{"controller/internal/lease", "TestDeletedLeaseMakesNoSecondLeader"}},
	{"patch-in-doubt", controller + "/allocator.go", "a.hold(node.Name, holding{node.UID, cidrs, node.ResourceVersion})", "a.ledger.Release(owner)", nodesNeverOverlap},
	{"live-read", controller + "/allocator.go", "a.cluster.Live(ctx, name)", "a.cluster.Cached(ctx, name)", nodesNeverOverlap},
}
