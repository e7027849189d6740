//go:build e2e

package e2e

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

const (
	thisChart = `"$TESTBED_ROOT"/deploy/chart`
	lastChart = `"$TESTBED_ROOT"/.tools/last-release/deploy/chart`
	// The first two revisions have no shared ranges, and the next two have.
	lastWithout, thisWithout, lastWith, thisWith = "1", "2", "3", "4"
)

// TestChartWithSharedRanges takes a network that has running pods through all that Helm can do, and then divides it into racks.
func TestChartWithSharedRanges(t *testing.T) {
	current := &stepT{t, t}
	s := &sharing{cluster: newCluster(current)}
	current.runSteps([]step{
		{"the last release", s.installLast},
		{"an upgrade", s.upgradeFromLast},
		{"a rollback that is refused", s.rollBackInVain},
		{"a rollback that cannot be refused", s.rollBackAndForward},
		{"racks", s.racks},
		{"off and on", s.offAndOn},
		{"without Helm", s.leave},
	})
}

func (s *sharing) installLast() {
	tag := s.sh(`make -s -C "$TESTBED_ROOT" MAKEFLAGS= image-tag`)
	for i, name := range []string{"n1", "n2", "n3"} {
		n := s.addNodeForSharing(name, fmt.Sprintf("10.88.%d.0/24", i+1), tag)
		n.load(`"$TESTBED_ROOT"/.tools/last-release/dist/*.oci.tar`)
		n.write(secondFile, secondNetwork)
	}
	const values = ` --set mode=replace,agent.interval=5s,agent.maxUnavailable=1 --set-json 'monitor.nodeSelector={"kubernetes.io/hostname":"n1"}'`
	s.helm("install ipam " + lastChart + values)
	s.helm("upgrade ipam " + thisChart + values)
	s.helm("upgrade ipam " + lastChart + values + " --set sharedRanges.enabled=true")
	s.await("kubectl -n kube-system rollout status daemonset ipam-agent --timeout 100s")
	s.await(lastRelease().cluster + "/kubectl-ipam wait | grep '3 in replace'")
	s.sh("kubectl apply -f - <<<'" + storageRange + "'")
	s.changeRange(`{"cooldown":"1s","sticky":"1h"}`)
	s.watcher = s.watch("192.168.50.0/24")
	for name := range s.nodes {
		s.createPod("old-"+name, name)
	}
	n1 := s.nodes["n1"]
	n1.keepPinging(n1.netnsWith(s.secondAddress("old-n1")), s.secondAddress("old-n2"))
	s.secondAddress("old-n3")
	s.sh("kubectl apply -f - <<<'" + statefulSet + "'")
	s.await("kubectl get ipamstickyaddresses | grep " + s.secondAddress("db-0"))
}

// startOnEachNode ends the pods again once they have run.
func (s *sharing) startOnEachNode() {
	pods := map[string]string{}
	for node := range s.nodes {
		pods[node] = generatedName()
		s.createPod(pods[node], node)
	}
	for _, name := range pods {
		s.secondAddress(name)
	}
	s.sh("kubectl delete pod --wait=false " + strings.Join(slices.Collect(maps.Values(pods)), " "))
}

// oldLeases names those of the pods that run throughout.
func (s *sharing) oldLeases() (uids string) {
	for _, pod := range []string{"old-n1", "old-n2", "old-n3"} {
		uids += s.sh("kubectl get ipamlease storage."+s.secondAddress(pod)+" -o jsonpath='{.metadata.uid}'") + " "
	}
	return uids
}

func (s *sharing) upgradeFromLast() {
	leases, db := s.oldLeases(), s.secondAddress("db-0")
	_, err := s.upgrade("")
	Must(s.t, err)
	rounds := 0
	eventually(s.t, "the upgrade", func() error {
		s.startOnEachNode()
		rounds++
		_, err := s.try("kubectl ipam wait --timeout 1s")
		return err
	})
	s.t.Log("pods have started on every node ", rounds, " times during the upgrade")
	Equal(s.t, "the running pods' leases", s.oldLeases(), leases)
	Equal(s.t, "the sticky address after the drain of "+s.drainDB(), s.secondAddress("db-0"), db)
	s.await("kubectl get ipamleases | grep default/old-n2")
	s.await("kubectl ipam check | grep '3 of 3 nodes are in order'")
}

func (s *sharing) rollBackInVain() {
	out, err := s.tryHelm("rollback ipam " + thisWithout)
	Contains(s.t, fmt.Sprint(err != nil, out), "true", "ipam-refuses-while-pods-use-a-shared-range")
	s.startOnEachNode()
}

func (s *sharing) rollBackAndForward() {
	leases := s.oldLeases()
	s.helm("rollback ipam " + lastWithout)
	s.await("(kubectl ipam check || true) | grep range-not-served")
	s.await("kubectl -n kube-system rollout status daemonset ipam-agent --timeout 100s")
	for _, revision := range []string{lastWith, thisWith} {
		s.helm("rollback ipam " + revision)
		s.await("kubectl -n kube-system rollout status daemonset ipam-agent --timeout 100s")
		s.startOnEachNode()
	}
	Contains(s.t, s.sh("kubectl ipam wait"), "3 in replace")
	Equal(s.t, "the running pods' leases", s.oldLeases(), leases)
	s.nodes["n1"].lostNoPing(100)
	s.watcher.check(s.t, 16)
}

// racks has the API server's machine as the router. n3 is in rack b, and the others in a.
func (s *sharing) racks() {
	s.sh("kubectl delete statefulset db; kubectl delete pods --all; kubectl delete ipamrange storage --timeout 2m")
	for rack, nodes := range map[string][]string{"a": {"n1", "n2"}, "b": {"n3"}} {
		link := newSwitch(s.t, "rack-"+rack)
		plug(s.machine, "to-"+rack, link)
		for _, name := range nodes {
			n := s.nodes[name]
			plug(n.machine, "rack", link)
			n.sh("ip link set rack up")
			n.write(secondFile, `{"cniVersion":"1.0.0","name":"routed","plugins":[{"type":"macvlan","master":"rack",
				"ipam":{"type":"ipam-local","sharedRange":"routed","routes":[{"dst":"10.5.0.0/16"}]}}]}`)
			s.sh("kubectl label node " + name + " rack=" + rack)
		}
	}
	s.sh(`ip addr add 10.5.1.1/24 dev to-a; ip addr add 10.5.2.1/24 dev to-b; ip link set to-a up; ip link set to-b up
		echo 1 >/proc/sys/net/ipv4/ip_forward`)
	s.sh(applyRange("routed", `"sticky":"1h","cooldown":"1s","ranges":[[{"subnet":"10.5.1.0/24","nodeSelector":{"rack":"a"}},
		{"subnet":"10.5.2.0/24","nodeSelector":{"rack":"b"}}]]`))
	s.createPod("in-a", "n1")
	s.createPod("in-b", "n3")
	s.sh("kubectl apply -f - <<<'" + statefulSet + "'")
	isReached := func() string {
		addr := s.secondAddress("db-0")
		s.await("kubectl exec in-a -- busybox ping -c1 -W2 " + addr + "; kubectl exec in-b -- busybox ping -c1 -W2 " + addr)
		return addr
	}
	home := isReached()
	s.drainDB()
	Equal(s.t, "its subnet in the other rack is that of "+home, isReached()[:len("10.5.1.")] == home[:len("10.5.1.")], false)
	s.drainDB()
	Equal(s.t, "its address back in its first rack", isReached(), home)
	s.t.Log(s.sh("kubectl ipam status"))
}

func (s *sharing) offAndOn() {
	s.sh("kubectl delete statefulset db; kubectl delete pods --all; kubectl delete ipamranges --all --timeout 2m")
	for _, n := range s.nodes {
		n.sh("rm " + secondFile)
	}
	_, err := s.upgrade("--set sharedRanges.enabled=false,agent.maxUnavailable=3")
	Must(s.t, err)
	Contains(s.t, s.sh("kubectl ipam wait"), "3 in replace")
	s.lacks("kubectl -n kube-system get daemonset ipam-agent -o wide", "leaser")

	turnOn := CodeBlocks(s.t, "docs/shared-ranges.md", "bash")[0]
	Contains(s.t, s.sh("export HELM_CACHE_HOME=$NODE/helm HELM_CONFIG_HOME=$NODE/helm; CHART="+thisChart+"; "+turnOn), "3 in replace")
}

// leave runs the commands of the docs, with shared ranges on.
func (s *sharing) leave() {
	s.helm("uninstall ipam")
	s.awaitNone("kubectl get crds; kubectl -n kube-system get pods", "ipam-local.dev", "ipam-agent", "ipam-monitor")
	for _, block := range CodeBlocks(s.t, "docs/kubernetes.md", "sh")[:2] {
		s.sh(`CHART="$TESTBED_ROOT/deploy/chart --set sharedRanges.enabled=true"; ` + block)
	}
	s.awaitNone("kubectl get crds,clusterroles,validatingadmissionpolicies; kubectl -n kube-system get pods,serviceaccounts",
		"ipam-local.dev", "ipam-leaser", "ipam-agent", "ipam-monitor")
}
