//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// storageRange has 13 addresses.
const storageRange = `{"apiVersion":"ipam-local.dev/v1alpha1","kind":"IPAMRange","metadata":{"name":"storage"},` +
	`"spec":{"ranges":[[{"subnet":"192.168.50.0/24","rangeStart":"192.168.50.100","rangeEnd":"192.168.50.112"}]]}}`

// sharing is three nodes whose pods have a second interface, on the link that joins the nodes. The monitor stays on n1.
type sharing struct {
	*cluster
	watcher   *watcher
	stopChurn func()
}

func TestSharedRanges(t *testing.T) {
	current := &stepT{t, t}
	s := &sharing{cluster: newCluster(current)}
	current.runSteps([]step{
		{"install", s.install},
		{"13 pods", s.fill},
		{"what an admin sees", s.look},
		{"one node's token", s.misuseToken},
		{"turning them off is refused", s.turnOff},
		{"churn", s.startChurn},
		{"the leader sleeps", s.stopLeader},
		{"a node reboots", s.rebootNode},
		{"a node is cut off, deleted and fenced", s.fenceNode},
		{"etcd is restored", s.restoreEtcd},
		{"a StatefulSet moves", s.followPod},
		{"from whereabouts and back", s.adopt},
		{"uninstall", s.uninstall},
	})
}

func (s *sharing) upgrade(flags string) (string, error) {
	return s.tryHelm(`upgrade ipam "$TESTBED_ROOT"/deploy/chart --reuse-values ` + flags)
}

func (s *sharing) install() {
	tag := s.sh(`make -s -C "$TESTBED_ROOT" MAKEFLAGS= image-tag`)
	for i, name := range []string{"n1", "n2", "n3"} {
		s.addNodeForSharing(name, fmt.Sprintf("10.88.%d.0/24", i+1), tag).write(secondFile, secondNetwork)
	}
	s.helm(`install ipam "$TESTBED_ROOT"/deploy/chart --set mode=collect,sharedRanges.enabled=true,agent.interval=5s --set-json 'monitor.nodeSelector={"kubernetes.io/hostname":"n1"}'`)
	Contains(s.t, s.sh("kubectl ipam wait --timeout 4m"), "3 in collect")
	s.sh("kubectl apply -f - <<<'" + storageRange + "'")
	s.changeRange(`{"cooldown":"2s"}`)
	s.awaitRange("13 +0 +0 +0 +13 +0 +0 +true")
	s.watcher = s.watch("192.168.50.0/24")
}

func (s *sharing) changeRange(spec string) {
	s.sh(`kubectl patch ipamrange storage --type merge -p '{"spec":` + spec + `}'`)
}

// awaitRange takes a pattern for the columns CAPACITY, USED, SPARE, COOLING, FREE, STRANDED, WHEREABOUTS, READY and MESSAGE.
func (c *cluster) awaitRange(pattern string) {
	c.t.Helper()
	c.await("kubectl get ipamranges | tee /dev/stderr | grep -E '^storage +" + pattern + "'")
}

// secondAddress waits until the pod runs.
func (s *sharing) secondAddress(pod string) string {
	s.t.Helper()
	return s.await("kubectl exec " + pod + " -- busybox ip -4 -o addr show eth1 | grep -oP 'inet \\K[0-9.]+'")
}

func (s *sharing) leasesOf(node string) string {
	return s.sh("kubectl get ipamleases --field-selector spec.node=" + node + " -o jsonpath='{.items[*].metadata.uid}'")
}

func (s *sharing) fill() {
	// The first pods of n2 and n3 bring them spares, which n1's pods need in the end.
	nodes := append([]string{"n2", "n2", "n3"}, strings.Fields(strings.Repeat("n1 ", 10))...)
	addrs := map[string]string{}
	for i, node := range nodes {
		if s.createPod(fmt.Sprint("p", i), node); i == 2 {
			s.awaitRange("13 +3 +[1-9]")
		}
	}
	for i := range nodes {
		addrs[fmt.Sprint("p", i)] = s.secondAddress(fmt.Sprint("p", i))
	}
	s.awaitRange("13 +13 +0 +0 +0 ")
	for _, pair := range [][2]string{{"p0", "p2"}, {"p2", "p12"}, {"p12", "p0"}} {
		s.await("kubectl exec " + pair[0] + " -- busybox ping -c1 -W2 " + addrs[pair[1]])
	}
	s.createPod("late", "n3")
	s.await("kubectl describe pod late | grep 'no IP addresses available in shared range storage.*13 used'")
	Contains(s.t, s.sh("kubectl ipam check || true"), "the IPAMRange storage is full", "[range-full]")
	s.sh("kubectl delete pod p12")
	Equal(s.t, "the address that n1 has freed, on n3", s.secondAddress("late"), addrs["p12"])
	Contains(s.t, s.sh("kubectl ipam history --range storage "+addrs["p12"]), "\nn1  ", "default/p12", "\nn3  ", "default/late")
	s.watcher.check(s.t, 13)
}

func (s *sharing) look() {
	s.sh("kubectl delete pod p{3..11}")
	s.awaitRange("13 +4 +[1-9] +0 ")
	for _, command := range []string{"get ipamranges", "get ipamleases", "ipam status", "ipam list --range storage"} {
		s.t.Log("kubectl " + command + "\n" + s.sh("kubectl "+command))
	}
	s.sh(`kubectl get ipamleases | grep -E '^storage.192.168.50.1[0-9]+ +192.168.50.1[0-9]+ +storage +n3 +Used'`)
	list := s.sh("kubectl ipam list --range storage")
	Contains(s.t, list, "default/late", "Spare")
	Equal(s.t, list+" has the pod network", strings.Contains(list, "podnet"), false)
	s.await("kubectl ipam check --strict | grep '3 of 3 nodes are in order'")

	s.addViewer()
	s.await(`KUBECONFIG=$NODE/viewer kubectl ipam status | grep -E '^n3 +storage +shared +2 '`)
	status := s.asViewer("kubectl ipam status")
	Equal(s.t, status, regexp.MustCompile(`\nstorage +13 +4 `).MatchString(status) && !strings.Contains(status, "overlap"), true)
	Contains(s.t, s.asViewer("kubectl get ipamleases"), "Used")
	s.followAlerts(true, "storage")
	s.queryPrometheus(true, "sum(ipam_monitor_range_overlap + ipam_monitor_pod_address_pressure) == 0")
}

func (s *sharing) misuseToken() {
	const agentOfN2 = "$(kubectl -n kube-system get pod -l app.kubernetes.io/name=ipam-agent --field-selector spec.nodeName=n2 -o jsonpath='{.items[0].metadata.name}')"
	s.sh(`cp $KUBECONFIG $NODE/n2; kubectl --kubeconfig $NODE/n2 config set-credentials e2e \
		--token $(kubectl -n kube-system create token ipam-leaser --bound-object-kind Pod --bound-object-name ` + agentOfN2 + `)`)
	name := "storage." + s.secondAddress("late")
	const asN2, denied = " | KUBECONFIG=$NODE/n2 kubectl ", "may write only the IPAMRequest of the node"
	request := func(node, spec string) string {
		return `kubectl patch ipamrequest ` + node + ` --dry-run=client -o json --type merge -p '{"spec":` + spec + `}'` + asN2 + "replace -f -"
	}
	uid := s.sh("kubectl get ipamlease " + name + " -o jsonpath='{.metadata.uid}'")
	returning := `{"returns":[{"range":"storage","address":"` + strings.TrimPrefix(name, "storage.") + `","uid":"` + uid + `"}]}`
	for command, want := range map[string]string{
		request("n3", returning): denied,
		request("n3", `{"open":[{"id":"a","range":"storage","network":"storage","since":"2030-01-01T00:00:00Z"}]}`):            denied,
		`echo '{"apiVersion":"ipam-local.dev/v1alpha1","kind":"IPAMRequest","metadata":{"name":"n9"}}'` + asN2 + "create -f -": denied,
		"kubectl get ipamlease " + name + " -o json | sed s/n3/n2/" + asN2 + "replace -f -":                                    "cannot update",
		"kubectl get ipamlease " + name + " -o json" + asN2 + "delete -f -":                                                    "cannot delete",
		"kubectl get ipamlease " + name + " -o json" + asN2 + "create -f -":                                                    "cannot create",
		"kubectl get ipamlease " + name + " -o json | sed s/n3/n2/ | kubectl replace -f -":                                     "never reassigned",
	} {
		Contains(s.t, s.sh("("+command+") 2>&1 || true"), want)
	}
	// It may write that in its own object, where it has no effect.
	s.await(request("n2", returning))
	time.Sleep(time.Second)
	Contains(s.t, s.leasesOf("n3"), uid)
	mounts := s.sh("kubectl -n kube-system get pod " + agentOfN2 + ` -o jsonpath='{.spec.containers[?(@.name=="agent")].volumeMounts}'`)
	Equal(s.t, "what the privileged container mounts", mounts, "")
}

func (s *sharing) turnOff() {
	out, err := s.upgrade("--set sharedRanges.enabled=false")
	Contains(s.t, fmt.Sprint(err != nil, out), "true", "nobody to serve the IPAMRange storage")
}

func deployment(name string, replicas int) string {
	return fmt.Sprintf(`{"apiVersion":"apps/v1","kind":"Deployment","metadata":{"name":%[1]q},"spec":{"replicas":%[2]d,"selector":{"matchLabels":{"app":%[1]q}},
		"template":{"metadata":{"labels":{"app":%[1]q}},"spec":%[3]s}}}`, name, replicas, podSpec)
}

const podSpec = `{"terminationGracePeriodSeconds":0,"automountServiceAccountToken":false,"containers":[{"name":"a","image":"` + image + `","imagePullPolicy":"Never"}]}`

// startChurn replaces a pod every few seconds until stopChurn is called.
func (s *sharing) startChurn() {
	s.sh("kubectl apply -f - <<<'" + deployment("churn", 5) + "'")
	ctx, cancel := context.WithCancel(s.t.Context())
	var running sync.WaitGroup
	running.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(3 * time.Second) {
			// It fails while the API server is away.
			_, _ = s.try("kubectl get pods -l app=churn --field-selector status.phase=Running -o name | shuf -n1 | xargs -r kubectl delete --wait=false")
		}
	})
	s.stopChurn = func() { cancel(); running.Wait() }
	s.t.Cleanup(s.stopChurn)
	s.awaitPods(5)
}

// awaitPods returns once the watcher has seen so many more.
func (s *sharing) awaitPods(count int) {
	s.t.Helper()
	before := s.watcher.check(s.t, 0)
	eventually(s.t, "more pods", func() error {
		if more := s.watcher.check(s.t, 0) - before; more < count {
			return fmt.Errorf("%d of %d", more, count)
		}
		return nil
	})
}

// stopLeader runs a second monitor from the admin's machine, which takes over while the first sleeps.
func (s *sharing) stopLeader() {
	const holder = "kubectl -n kube-system get lease ipam-monitor -o jsonpath='{.spec.holderIdentity}'"
	first := s.sh(holder)
	second := s.daemon("monitor", "ipam-monitor --shared-ranges")
	n1 := s.nodes["n1"]
	sleeper := n1.sh("pidof ipam-monitor")
	n1.sh("kill -STOP " + sleeper)
	s.await(`test "$(` + holder + `)" != ` + first)
	s.awaitPods(2)
	n1.sh("kill -CONT " + sleeper + " || true") // kubelet may have ended it
	s.awaitPods(2)
	s.sh("kill " + second)
	s.await("kubectl -n kube-system get deployment ipam-monitor | grep 1/1")
}

func (s *sharing) boot(name string) {
	n := s.nodes[name]
	n.reboot()
	s.join(name, n)
	s.watcher.follow(name, n)
}

func (s *sharing) rebootNode() {
	before := strings.Fields(s.leasesOf("n2"))
	Equal(s.t, "n2 has leases", len(before) >= 2, true)
	s.boot("n2")
	s.awaitNone("kubectl get ipamleases -o jsonpath='{.items[*].metadata.uid}'", before...)
	s.secondAddress("p0")
	s.watcher.check(s.t, 20)
}

func (s *sharing) cutOff(name string) { s.nodes[name].sh("ip link set uplink down") }

func (s *sharing) fenceNode() {
	Contains(s.t, Run(s.t, s.command("kubectl", "ipam", "fence", "n3", "--yes")).String(), "exit 1", "has answered")
	s.cutOff("n3")
	s.sh("kubectl delete node n3")
	held := s.leasesOf("n3")
	s.awaitRange("13 +[0-9]+ +[0-9]+ +[0-9]+ +[0-9]+ +[2-9] .*stranded on n3")
	s.awaitPods(4)
	Equal(s.t, "the leases of a node whose pods still run", s.leasesOf("n3"), held)

	s.nodes["n3"].halt()
	Contains(s.t, s.await("kubectl ipam fence n3 --dry-run"), "Stranded", "would free")
	Contains(s.t, s.sh("echo no | kubectl ipam fence n3 2>&1 || true"), "Is n3 powered off?", "nothing was changed")
	Equal(s.t, "the leases before the fence", s.leasesOf("n3"), held)
	Contains(s.t, s.sh("echo yes | kubectl ipam fence n3"), "fenced")
	s.awaitNone("kubectl get ipamleases", "n3")
	s.boot("n3")
	s.sh("kubectl delete pod p2 late --ignore-not-found --wait=false")
	s.await("kubectl ipam wait | grep '3 in collect'")
}

// restoreEtcd goes back to before the lease of a sandbox that kubelet does not know, and so does not end.
func (s *sharing) restoreEtcd() {
	const pids = "$(cat $NODE/kube/{etcd,kube-apiserver,kube-scheduler,kube-controller-manager}.pid)"
	n2 := s.nodes["n2"]
	macvlan := func(verb string) string {
		return n2.sh(`CNI_COMMAND=` + verb + ` CNI_CONTAINERID=vm CNI_IFNAME=eth1 CNI_NETNS=/run/netns/vm CNI_PATH=/opt/cni/bin CNI_ARGS='IgnoreUnknown=1;IP=192.168.50.113' \
			/opt/cni/bin/macvlan <<<'{"cniVersion":"1.0.0","name":"storage","type":"macvlan","master":"uplink","ipam":{"type":"ipam-local","sharedRange":"storage"}}'`)
	}
	s.changeRange(`{"requestOnly":["192.168.50.113"]}`)
	s.sh("cd $NODE/kube; kill -STOP $(cat etcd.pid); cp -a etcd saved; kill -CONT $(cat etcd.pid)")
	s.awaitPods(3)
	n2.sh("ip netns add vm")
	Contains(s.t, macvlan("ADD"), "192.168.50.113/24")
	const uid = "kubectl get ipamlease storage.192.168.50.113 -o jsonpath='{.metadata.uid} {.spec.node}'"
	lost := s.sh(uid)

	s.kill(pids)
	s.sh(`cd $NODE/kube; rm -r etcd; mv saved etcd; "$TESTBED_ROOT"/e2e/kube.sh api-server ` + apiAddress + `; "$TESTBED_ROOT"/e2e/kube.sh managers`)
	// The revision has gone back, so kubelet's watches would show nothing for a long while.
	for name, n := range s.nodes {
		n.kill("$(cat $NODE/kube/kubelet.pid)")
		n.sh(`"$TESTBED_ROOT"/e2e/kube.sh kubelet ` + name + " 10.77.0.1" + name[1:])
	}
	again := s.await(uid)
	Equal(s.t, "the lease "+lost+" has been made again as "+again, again != lost && strings.HasSuffix(again, " n2"), true)
	s.sh("kubectl scale deployment churn --replicas 11")
	s.awaitPods(8)
	s.stopChurn()
	s.awaitRange("13 +13 +0 +0 +0 +0 +0 +true *$")
	macvlan("DEL")
	n2.sh("ip netns del vm")
	s.sh("kubectl delete deployment churn; kubectl delete pods --all")
	s.awaitRange("13 +0 ")
	s.t.Log("the watcher has seen ", s.watcher.check(s.t, 40), " pods")
}

func (s *sharing) uninstall() {
	_, err := s.tryHelm("uninstall ipam")
	Equal(s.t, "the uninstall has refused", err != nil, true)
	Contains(s.t, s.sh("kubectl get events -n default --field-selector reason=IPAMLocalNotRemoved"), "nothing was removed", "13 of storage")
	Contains(s.t, s.sh("kubectl ipam wait"), "3 in collect")
	s.helm("rollback ipam 1")
	_, err = s.upgrade("")
	Must(s.t, err)

	s.sh("kubectl delete deployments,statefulsets,pods --all")
	s.awaitNone("kubectl get ipamleases", "Used", "Stranded")
	for _, n := range s.nodes {
		n.sh("rm " + secondFile)
	}
	s.helm("uninstall ipam")
	s.awaitNone("kubectl get crds", "ipam-local.dev")
	for _, n := range s.nodes {
		n.lacks("ls -A /opt/cni/bin", "ipam-local")
	}
	s.lacks("kubectl get ippools -A -o jsonpath='{.items[*].spec}'", "ipam-local")
	s.watcher.check(s.t, 40)
}
