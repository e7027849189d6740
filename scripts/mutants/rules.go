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
	selfMade            = test{plugin, "TestWhatAPodMakesForItselfProvesNothing"}
	twoNodes            = test{collector, "TestTwoNodesShareADataDirectory"}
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

	{"the-files", add + "/standing.go", "(taken && !slices.ContainsFunc(own, file.Same))",
		"(taken && false && file.Same(file))",
		test{plugin, "TestSameAsHostLocal"}},
	{"the-kernel", add + "/standing.go", "holders := p.holders[addr]", "holders := p.holders[netip.Addr{}]",
		test{plugin, "TestNetNSThatOutlivesItsDEL"}},
	{"proof-of-use", add + "/standing.go", `case p.healed.InUse[addr] != "":`, "case false:", hostileModel},
	{"the-records", add + "/standing.go", "return !r.NetNS.Identified() ||", "return true ||",
		test{plugin, "TestBackupOverTheFileOfASandboxThatHidesItsAddress"}},
	{"fresh-answer", add + "/try.go", "got.lockedAt-before.until <= longestWait", "true",
		test{plugin, "TestAnswerThatGrewOldIsNotTrusted"}},
	{"add-in-flight", verdict, "n.state == netnsEmpty && n.age < longestADD", "false", test{engine, "TestVerdictTable"}},
	{"ids-for-stock-pods", add + "/try.go", "!isWalked && walked == nil", "!isWalked && false",
		test{plugin, "TestMacvlanPodThatStockStartsBetweenTwoADDs"}},
	{"failed-walk-again", add + "/try.go", " && !walked.tryLater", "", test{plugin, "TestWalkThatFailedIsMadeAgain"}},
	{"hosts-addresses", kernel + "/holders.go", "answer.Holders.note(noNSID, found)", "_ = found",
		test{plugin, "TestHostsOwnAddress"}},
	{"hosts-long-list", add + "/try.go", "return before.HostCutShort &&", "return false &&",
		test{plugin, "TestHostsAddressAtTheEndOfALongList"}},
	{"list-cut-short", kernel + "/holders.go", "if !whole {", "if !whole && false {",
		test{kernel, "TestEveryHolderIsFoundAmongMany"}},
	{"same-link", engine + "/links.go", "if h.relation != link.Apart {", "if false {",
		test{plugin, "TestRequestedAddressThatIsInUseWithNoFile"}},
	{"cooldown", add + "/pick.go", "through := p.cooling.Through(addr)", "through := (netip.Addr{})",
		test{plugin, "TestFreedAddressCools"}},
	{"bridges-own-address", "internal/netconf/gateway.go", "slices.ContainsFunc(sets, isUsable)",
		"slices.ContainsFunc(sets[:0], isUsable)",
		test{plugin, "TestNoPodGetsTheBridgesOwnAddress"}},

	{"doubt-stops-no-pod", add + "/standing.go", "return isDoubtful, nil", "return isInUse, nil", selfMade},
	{"clear-goes-first", add + "/standing.go", "len(holders)+len(records) == 0", "len(records) == 0", selfMade},
	{"self-made", kernel + "/sandbox.go", "	}\n	return selfMade", "	}\n	return origin{}", selfMade},
	{"bridged-inward", kernel + "/sandbox.go", "case bridged != selfMade:", "case false:",
		test{plugin, "TestSandboxThatBridgesItsInterfaceInward"}},
	{"joined-bridges", engine + "/links.go", "o.view.Joins)", "nil)", test{plugin, "TestBridgesThatAVethJoinsAreOneLink"}},
	{"asked-again", kernel + "/errors.go", "err == nil || isLasting(err)", "true || isLasting(err)",
		test{plugin, "TestQuestionThatFailsIsAskedAgain"}},
	{"failed-look-counted", add + "/add.go", "if a.lookErr != nil {", "if false {", test{plugin, "TestLookThatFails"}},
	{"large-message", kernel + "/netlink.go", "c.readSize() >= largestMessage", "true",
		test{plugin, "TestLinkWithAHugeMessage"}},
	{"trouble-stays-local", kernel + "/look.go", "if isLasting(err) {", "if true {",
		test{plugin, "TestTroubleInOneNetNSKeepsNoOtherLeak"}},
	{"alive-after-failed-look", engine + "/netns.go", "case !otherwise.isUnknown():", "case true:",
		test{plugin, "TestLiveRecordWhileOneSourceAlwaysFails"}},
	{"neighbours-files", add + "/standing.go", "range p.tx.NeighboursWith(addr) {", "range p.tx.NeighboursWith(addr)[:0] {",
		test{plugin, "TestLeakOfANeighbourStopsNoPod"}},
	{"neighbours-lock", store + "/neighbours.go", "tx.neighbours.release, _ = dataDir.lock(", "_, _ = (&dir{fd: -1}).lock(",
		test{plugin, "TestNeighbourWaitsWhileAnADDChooses"}},
	{"only-kubernetes-retries", add + "/add.go", `a.pod.Namespace == ""`, `a.pod.Namespace == "" && a.pod.Name != ""`,
		test{plugin, "TestCallerWithNoArgumentsWaits"}},
	{"wait-ends-in-a-grant", add + "/wait.go", "return now >= w.limit", "return now >= w.limit+time.Second",
		test{add, "TestWaitEndsByTakingTheOldestAddress"}},

	{"another-machine", engine + "/sharing.go", "return made.Known() &&", "return false &&", twoNodes},
	{"shared-directory", engine + "/sharing.go", "if n.Sharing.Shared() {", "if false {", twoNodes},
	{"machine-by-name-only", engine + "/release.go", "if f.maker == anotherMachine {", "if false {", twoNodes},
	{"network-filesystem", store + "/machine.go", "if onNetworkFS {", "if false {", test{store, "TestWhichMachinesAreOne"}},
	{"container-with-no-network", engine + "/place.go", " || o.view.OnlyLoopback", "",
		test{collector, "TestContainerWithTheNodesFilesAndNoNetwork"}},
	{"rule-before-address", engine + "/collect.go", "isLeaked(f) && !f.mapped", "isLeaked(f)",
		test{collector, "TestRuleGoesBeforeTheAddress"}},
	{"no-del-for-a-live-id", engine + "/mappings.go", "case mayRun:", "case mayRun && false:",
		test{collector, "TestNoDELForAnIDThatRunsAgain"}},
	{"add-waits-for-replay", add + "/try.go", "if tx.IsReplaying(a.owner.ID) {", "if false {",
		test{collector, "TestRestartDuringTheReplayKeepsItsAddress"}},
	{"reread-before-replay", engine + "/mappings.go", "return checkUnchanged(tx, n, owner.id)", "return nil",
		test{collector, "TestRestartJustBeforeTheReplayStopsIt"}},
	{"history-keeps-its-size", "internal/netconf/settings.go", "t.Origins[historyAt] != BuiltIn", "true",
		test{plugin, "TestHistoryShrinksOnlyToASizeThatIsSet"}},
	{"removing-must-help", store + "/room.go", "if freedNoBlock ||", "if freedNoBlock && false ||",
		test{plugin, "TestFullDiskOnWhichRemovingFreesNothing"}},

	{"kernel-veto", verdict, "case len(f.holders) > 0:", "case false:", test{collector, "TestWrongSocket"}},
	{"kernel-veto-in-add", verdict, "case len(f.holders) > 0:", "case false:", nothingWithoutProof},
	{"deep-enough", verdict, "max(depthForAbsence(f, by, r),",
		"max(min(kernel.HostLinks, depthForAbsence(f, by, r)),",
		nothingWithoutProof},
	{"processes-read-first", verdict, "return kernel.Tasks // a macvlan", "return kernel.Pins // a macvlan",
		test{plugin, "TestMacvlanWithAProcessAndNoPin"}},
	{"own-netns", verdict, "case f.netns.mayHaveAPod():", "case false:", test{engine, "TestVerdictTable"}},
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
	{"any-cache-entry", engine + "/netns.go", "if netns.exists() {", "if false {",
		test{plugin, "TestFilesWithNoRecordAreReclaimedOnlyOnProof"}},
	{"call-in-flight", engine + "/settle.go", "if s.waited <= 0 {", "if true {",
		test{"gc", "TestAddInFlightSurvivesGraceZero"}},
	{"netns-id", kernel + "/identity.go", "int32(id), true", "int32(id), false",
		test{plugin, "TestReclaimNeedsNoViewOfMountsOrProcesses"}},
	{"id-of-same-host", engine + "/netns.go", "was.HasNSID && o.wasMadeHere(record)", "was.HasNSID",
		test{plugin, "TestIDsOfAnotherNetNSProveNothing"}},
	{"host-link", engine + "/netns.go", "l.Index == index", "false",
		test{plugin, "TestKernelsOwnIDOfALiveSandbox"}},
	{"dummy-netns", engine + "/netns.go", "netnsFacts{state: netnsDummy,", "netnsFacts{state: netnsGoneByID,",
		test{plugin, "TestDummyNetNSIsNeverDead"}},
	{"other-boot-id", engine + "/netns.go", "if o.isPinnedStill(record) {", "if false {",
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
