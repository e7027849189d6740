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
	add        = plugin + "/internal/ipam"
	store      = "store"
	kernel     = "gc/kernel"
	engine     = "gc"
	verdict    = engine + "/verdict.go"
	collector  = "gc/cmd/ipam-gc"
	monitor    = "controller/internal/monitor"
	controller = "controller/internal/allocator"
)

var (
	nodesNeverOverlap   = test{controller, "TestNoOverlapAndNoLeak"}
	monitorModel        = test{monitor, "TestTaintDoesNotFlapAndNoStartedPodIsEvicted"}
	hostileModel        = test{add, "TestModelWithAHostileKernel"}
	nothingWithoutProof = test{plugin, "TestNothingIsReclaimedWithoutProof"}
	askedAgain          = test{collector, "TestTeardownAsksAgainJustBefore"}
)

var rules = []rule{
	{"lock", store + "/lock.go", "l.wait(ctx, deadline); err", "error(nil); err",
		test{plugin, "TestWaitsWhileHostLocalHasTheLock"}},
	{"same-lock-file", store + "/lock.go", "held.Ino != named.Ino", "false",
		test{store, "TestLockFileReplacedDuringTheWait"}},
	{"lock-not-inherited", store + "/lock.go", "unix.CloseOnExec(l.fd)", "", test{store, "TestNoChildKeepsTheLock"}},
	{"reread", store + "/attachment.go", "!found || !current.Same(r) {", "!found {",
		test{collector, "TestMadeOrRemadeDuringARun"}},
	{"mtime-binding", store + "/reservation.go", "slices.Contains(record.bindings, binding{r.Addr, r.mtime})",
		"slices.Contains(record.Addresses(), r.Addr)",
		test{plugin, "TestNothingIsReclaimedWithoutProof"}},
	{"index-check", store + "/index.go", "!bytes.Equal(h[stateAt:countsAt], x.dirState())", "false",
		test{store, "TestIndexNoticesAnotherWriter"}},
	{"index-checksum", store + "/index.go", "digest(x.buckets[slot]) == x.sums[slot]", "true",
		test{store, "TestIndexWithAStaleBucket"}},
	{"rollback", store + "/store.go", "errors.Join(err, tx.rollBack())", "errors.Join(err)",
		test{store, "TestPanicRollsBackAndUnlocks"}},
	{"ended-tx", store + "/dir.go", "d.fd = -1 //", "//", test{store, "TestTxIsUselessAfterItsUpdate"}},
	{"unreadable-file", store + "/tx.go", "r.unreadable() && mayBeOwn", "false && mayBeOwn",
		test{plugin, "TestDelThatCannotOpenItsFileFails"}},
	{"stamps-kept", store + "/coolingfile.go", "errors.Is(err, errNoStamps) && s.dir != nil", "err != nil",
		test{plugin, "TestPassingErrorKeepsTheStamps"}},
	{"sigpipe", plugin + "/main.go", "signal.Ignore(syscall.SIGPIPE)", "signal.Ignored(syscall.SIGPIPE)",
		test{plugin, "TestAddWhoseReaderHasGoneIsUndone"}},

	{"the-files", add + "/pick.go", "(taken && !slices.ContainsFunc(own, file.Same))",
		"(taken && false && file.Same(file))",
		test{plugin, "TestSameAsHostLocal"}},
	{"the-kernel", add + "/look.go", "answer{holders,",
		"answer{kernel.Holders{{}: holders[a.conf.Sets[0].Ranges[0].Gateway]},",
		test{plugin, "TestNetNSThatOutlivesItsDEL"}},
	{"the-kernel-in-model", add + "/pick.go", "p.holders[addr], p.recordsNaming",
		"p.holders[netip.Addr{}], p.recordsNaming",
		hostileModel},
	{"the-records", add + "/pick.go", "return !r.NetNS.Identified() ||", "return true ||",
		test{plugin, "TestBackupOverTheFileOfASandboxThatHidesItsAddress"}},
	{"fresh-answer", add + "/look.go", "chosen.at-before.until <= longestWait", "true",
		test{plugin, "TestAnswerThatGrewOldIsNotTrusted"}},
	{"failed-question", add + "/look.go", "err == nil || errors.Is", "true || errors.Is",
		test{plugin, "TestLookThatFails"}},
	{"add-in-flight", verdict, "netnsEmpty && f.named.age >= longestADD", "netnsEmpty",
		test{engine, "TestVerdictTable"}},
	{"ids-for-stock-pods", add + "/look.go", "if a.saved != nil {", "if true {",
		test{plugin, "TestWalkThatFailedIsMadeAgain"}},
	{"hosts-addresses", kernel + "/holders.go", "ids = append(ids, noNSID)", "", test{plugin, "TestHostsOwnAddress"}},
	{"list-cut-short", kernel + "/holders.go", "if !whole {", "if !whole && false {",
		test{kernel, "TestEveryHolderIsFoundAmongMany"}},
	{"same-link", engine + "/links.go", "if h.relation != link.Apart {", "if false {",
		test{plugin, "TestRequestedAddressThatIsInUseWithNoFile"}},
	{"cooldown", add + "/pick.go", "through := p.cooling.Through(addr)", "through := (netip.Addr{})",
		test{plugin, "TestFreedAddressCools"}},
	{"bridges-own-address", "internal/netconf/gateway.go", "slices.ContainsFunc(sets, isUsable)",
		"slices.ContainsFunc(sets[:0], isUsable)",
		test{plugin, "TestNoPodGetsTheBridgesOwnAddress"}},

	{"kernel-veto", verdict, "case len(f.holders) > 0:", "case false:", test{collector, "TestWrongSocket"}},
	{"kernel-veto-in-add", verdict, "case len(f.holders) > 0:", "case false:", nothingWithoutProof},
	{"deep-enough", verdict, "r.needs = depthForAbsence(f, by, r)",
		"r.needs = min(kernel.HostLinks, depthForAbsence(f, by, r))",
		nothingWithoutProof},
	{"processes-read-first", verdict, "return kernel.Tasks // a macvlan", "return kernel.Pins // a macvlan",
		test{plugin, "TestMacvlanWithAProcessAndNoPin"}},
	{"own-netns", verdict, "case f.netns.state >= netnsUnopened:", "case false:", test{engine, "TestVerdictTable"}},
	{"ending-veth", engine + "/netns.go", "range o.ending {", "range o.ending[:0] {",
		test{engine, "TestNetNSIsNotGoneWhileItsVethIsOnTheHost"}},
	{"running-container", verdict, "case f.listing == runsAContainer:", "case false:",
		test{collector, "TestWhatTheRuntimeProtects"}},
	{"placeholder", engine + "/facts.go", " && f.ownerKind != placeholder && ", " && ",
		test{plugin, "TestFilesWithNoRecordAreReclaimedOnlyOnProof"}},
	{"runtime-failure", engine + "/observations.go", "o.runtimeErr = err", "",
		test{collector, "TestNothingIsFreedWithoutTheRuntime"}},
	{"incomplete-scan", verdict, "case f.depth < r.needs:", "case false:",
		test{plugin, "TestIncompleteScanReclaimsNothing"}},
	{"boot-stamp", engine + "/observations.go", "return o.view.BootStamp", "return implied",
		test{"gc", "TestClockSteppedForwardMakesNoFileOlderThanTheBoot"}},
	{"right-place", verdict, "return f.place == wrongPlace &&", "return false &&",
		test{collector, "TestAbsenceCountsOnlyFromTheRightPlace"}},
	{"unproven-container", verdict, "case f.place == inSomeContainer &&", "case false &&",
		test{collector, "TestContainerThatShowsNoSignOfBeingTheNode"}},
	{"any-cache-entry", engine + "/netns.go", "if followed++; netns.exists() {", "if followed++; false {",
		test{plugin, "TestFilesWithNoRecordAreReclaimedOnlyOnProof"}},
	{"call-in-flight", engine + "/settle.go", "if s.waited <= 0 {", "if true {",
		test{"gc", "TestAddInFlightSurvivesGraceZero"}},
	{"netns-id", kernel + "/identity.go", "int32(id), true", "int32(id), false",
		test{plugin, "TestReclaimNeedsNoViewOfMountsOrProcesses"}},
	{"id-of-same-host", engine + "/netns.go", "was.HasNSID && madeHere", "was.HasNSID",
		test{plugin, "TestIDsOfAnotherNetNSProveNothing"}},
	{"host-link", engine + "/netns.go", "l.Index == was.HostLink", "false",
		test{plugin, "TestKernelsOwnIDOfALiveSandbox"}},
	{"dummy-netns", engine + "/netns.go", "netnsFacts{state: netnsDummy,", "netnsFacts{state: netnsGoneByID,",
		test{plugin, "TestDummyNetNSIsNeverDead"}},
	{"other-boot-id", engine + "/netns.go", "if was.Cookie != 0 && !isProcessPath", "if false && !isProcessPath",
		test{collector, "TestAnotherBootIDIsNoProofAgainstALiveNetNS"}},
	{"runtimes-mounts", kernel + "/locate.go", "!missing && (", "false && (",
		test{plugin, "TestMountsThatNoProcessShows"}},
	{"adopt-one-sandbox", engine + "/adopt.go", "ident.FromRuntime(f.Owner.ID) && isOnlyFile",
		"(ident.FromRuntime(f.Owner.ID) || isOnlyFile || true)",
		test{collector, "TestAdoptionLetsADeathBeProvedLater"}},
	{"stale-claim", verdict, "(h.ns == f.netns.found || (f.netns.isUnknown() && listedLive))", "true",
		test{collector, "TestStaleClaimTakesNothing"}},
	{"del-not-undone", engine + "/collect.go", "tx.RecordOf(f.Owner) == nil", "false",
		test{collector, "TestDelInProgressIsNotUndone"}},
	{"orphan-has-no-process", verdict, " own.PID != 0,", "", test{collector, "TestTeardownOrphans"}},
	{"all-attachments-due", engine + "/teardown.go", "!slices.ContainsFunc(attachments, notDue)",
		"!slices.ContainsFunc(attachments[:0], notDue)",
		test{collector, "TestEveryAttachmentMustBeDue"}},
	{"reread-before-teardown", engine + "/teardown.go", "is.Same(was.Reservation) && ", "", askedAgain},
	{"ask-before-teardown", engine + "/teardown.go", " && how.stillWanted(is.Finding)", "", askedAgain},

	{"fence", controller + "/run.go", "a.term.Inherited()", "false", nodesNeverOverlap},
	{"lease", controller + "/allocator.go", "!a.term.Current()", "false", nodesNeverOverlap},
	{"deposed-leader", "controller/internal/lease/lease.go", "l.renewed.Swap(nil) != nil",
		"l.renewed.Swap(nil) != nil && false",
		nodesNeverOverlap},
	{"deleted-lease", "controller/internal/lease/lease.go", "start.Sub(*rivalSeen) < Duration", "false",
		test{"controller/internal/lease", "TestDeletedLeaseMakesNoSecondLeader"}},
	{"patch-in-doubt", controller + "/allocator.go",
		"a.hold(node.Name, holding{uid: node.UID, cidrs: cidrs, inDoubtAt: node.ResourceVersion})",
		"a.ledger.Release(owner)",
		nodesNeverOverlap},
	{"live-read", controller + "/allocator.go", "a.cluster.Live(ctx, name)", "a.cluster.Cached(ctx, name)",
		nodesNeverOverlap},
	{"wait-for-labels", controller + "/choose.go", "!selected && node.AwaitsLabels", "false",
		test{controller, "TestNodeWaitsForWhatCouldChangeItsPool"}},

	{"refused-since-last-grant", monitor + "/pressure.go", "refused.After(state.LastGrant.Add(time.Second))",
		"!refused.IsZero()",
		monitorModel},
	{"room-must-last", monitor + "/pressure.go", " && lasted >= roomCounts", "", monitorModel},
	{"side-state-gives-way", store + "/room.go", "os.Remove(path) != nil",
		`path != ""`, test{plugin, "TestNeverWorseThanHostLocal"}},
}
