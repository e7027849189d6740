package clusterplan

import (
	"testing"

	"github.com/ipamlocal/ipam-local/internal/ident"
)

// These scenarios have what admins and operators do on purpose, and what else may have an address.

// begun is [small] once a's pod has the one address.
func begun(kinds fault, mostFaults int) scenario {
	s := small(kinds, mostFaults)
	s.isBegun = true
	return s
}

func TestModelWithLeavingNodes(t *testing.T) {
	t.Parallel()
	s := begun(drains|stops|reboots, 2)
	s.ranges, s.mayEnd = specOf(1), 1
	s.isVast = true
	explore(t, s)
}

func TestModelWithAClone(t *testing.T) {
	t.Parallel()
	explore(t, begun(clones, 1))
}

func TestModelWithARenamedNode(t *testing.T) {
	t.Parallel()
	s := begun(renames, 1)
	s.mayEnd = 1
	explore(t, s)
}

func TestModelWithAMistakenFence(t *testing.T) {
	t.Parallel()
	explore(t, begun(mistakenFences|staleMonitors|brokenWatches, 2))
}

func TestModelWithKarpenter(t *testing.T) {
	t.Parallel()
	s := begun(reboots|deletedNodes, 1)
	s.hasKarpenter = true
	explore(t, s)
}

func TestModelWithARunningNodesNodeDeleted(t *testing.T) {
	t.Parallel()
	s := begun(deletedNodes|crashes, 2)
	s.ranges = specOf(1, noCooldown, `,"fenceDeletedNodes":true`)
	explore(t, s)
}

func TestModelWithALostLeaseDirectoryAndARestore(t *testing.T) {
	t.Parallel()
	s := begun(lostLeaseDirs|restores|crashes, 3)
	s.isSavedFirst = true
	explore(t, s)
}

func TestModelWithLeasesDeletedByHand(t *testing.T) {
	t.Parallel()
	explore(t, small(deletedLeases, 1))
}

// One monitor has missed the other's lease, which a restore then wipes out.
func TestModelWithTwoLeadersAndARestore(t *testing.T) {
	t.Parallel()
	s := small(staleMonitors|restores, 2)
	s.leaders, s.isSavedFirst, s.mostRequests = 2, true, 2
	s.pods = []wish{{on: "a"}, {on: "b"}}
	s.isVast = true
	explore(t, s)
}

func TestModelWithOverlappingRanges(t *testing.T) {
	t.Parallel()
	const renamed ident.RangeName = "r2"
	s := small(staleMonitors, 1)
	s.ranges[renamed] = namedRange(renamed, `{"ranges":[[{"subnet":"10.0.0.0/24","rangeEnd":"10.0.0.1","gateway":"none"}]],"cooldown":0}`)
	s.leaders, s.pods = 2, []wish{{on: "a"}, {on: "b", in: renamed}}
	explore(t, s)
}

// The pod's annotation outlives its sandbox, and its address is on no interface.
func TestModelWithAnAdoptedPod(t *testing.T) {
	t.Parallel()
	s := small(crashes|deletedLeases|reboots, 2)
	s.foreign, s.hasMultus = &wish{on: "a", address: "10.0.0.1"}, true
	s.pods, s.mayEnd = []wish{{on: "b"}}, 1
	s.isVast = true
	explore(t, s)
}

func TestModelWithAnAdoptedPodOnAReplacedMachine(t *testing.T) {
	t.Parallel()
	s := small(namesakes, 1)
	s.foreign, s.hasMultus = &wish{on: "a", address: "10.0.0.1"}, true
	s.pods = []wish{{on: "b"}}
	explore(t, s)
}

func TestModelWithAnUntrueFenceAndTheLink(t *testing.T) {
	t.Parallel()
	s := begun(partitions|untrueFences, 2)
	s.probes = true
	explore(t, s)
}

func TestModelWithADevice(t *testing.T) {
	t.Parallel()
	s := small(crashes, 1)
	s.ranges, s.device, s.probes, s.mostRequests = specOf(2, noCooldown), "10.0.0.1", true, 3
	s.pods = []wish{{on: "a"}}
	explore(t, s)
}

const twoZones = `{"ranges":[[{"subnet":"10.0.1.0/24","rangeEnd":"10.0.1.2","nodeSelector":{"zone":"a"}},` +
	`{"subnet":"10.0.2.0/24","rangeEnd":"10.0.2.2","nodeSelector":{"zone":"b"}}]],"cooldown":0`

func TestModelWithZonesAndRelabelling(t *testing.T) {
	t.Parallel()
	s := small(relabelling|staleMonitors, 2)
	s.ranges, s.mayEnd = rangeOf(twoZones+"}"), 1
	explore(t, s)
}

// migrating has a virtual machine that runs on a, with the one address.
func migrating(kinds fault, mostFaults int, then ...wish) scenario {
	s := begun(kinds, mostFaults)
	s.pods = append([]wish{{on: "a", vm: vmStarts}}, then...)
	return s
}

// The source's return may be seen late, when its node holds the address again.
func TestModelWithAVMThatGoesThereAndBack(t *testing.T) {
	t.Parallel()
	s := migrating(staleMonitors, 1, wish{on: "b", vm: vmMigrates}, wish{on: "a", vm: vmMigrates})
	s.mayEnd, s.mostRequests = 1, 3
	explore(t, s)
}

func TestModelWithAThirdADDBeforeTheFirstDEL(t *testing.T) {
	t.Parallel()
	s := migrating(0, 0, wish{on: "b", vm: vmMigrates}, wish{on: "c", vm: vmMigrates})
	s.nodes, s.mayEnd = []string{"a", "b", "c"}, 1
	explore(t, s)
}

func TestModelWithAVMThatRestartsDuringAMigration(t *testing.T) {
	t.Parallel()
	s := migrating(failedMigrations, 1, wish{on: "b", vm: vmMigrates}, wish{on: "c", vm: vmStarts})
	s.nodes, s.mayEnd = []string{"a", "b", "c"}, 1
	explore(t, s)
}

func TestModelWithAFenceOfEitherSide(t *testing.T) {
	t.Parallel()
	s := migrating(reboots, 1, wish{on: "b", vm: vmMigrates}, wish{on: "c", vm: vmStarts})
	s.nodes = []string{"a", "b", "c"}
	explore(t, s)
}

// One monitor deletes the lease that the source has returned, while the other adds the target.
func TestModelWithAMigrationAndTwoLeaders(t *testing.T) {
	t.Parallel()
	s := migrating(staleMonitors, 1, wish{on: "b", vm: vmMigrates}, wish{on: "a", vm: vmStarts})
	s.leaders, s.mayEnd, s.mostRequests = 2, 1, 3
	s.isVast = true
	explore(t, s)
}

func TestModelWithAMigrationAndARestore(t *testing.T) {
	t.Parallel()
	s := migrating(restores, 1, wish{on: "b", vm: vmMigrates}, wish{on: "a"})
	s.mayEnd, s.mostRequests = 1, 3
	s.isVast = true
	explore(t, s)
}
