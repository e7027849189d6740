//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// bare has two nodes whose sandboxes have their addresses on no interface, as with DPDK, and no Pod objects.
type bare struct {
	*light
	a, b *host
}

func TestLeaser(t *testing.T) {
	current := &stepT{t, t}
	b := &bare{light: newLight(current, chosenRelease())}
	b.a, b.b = b.addHost("n1"), b.addHost("n2")
	current.runSteps([]step{
		{"bad input", b.badInput},
		{"both halves or none", b.halves},
		{"requested addresses", b.requests},
		{"the cooldown", b.cooldown},
		{"a lost DEL", b.lostDEL},
		{"lost directories", b.lostDirectories},
		{"a pod with the range on a link of its own", b.selfMade},
		{"widen, shrink and delete", b.resize},
		{"outages", b.outages},
	})
}

// call returns the addresses, or the error. The network has its range's name.
func (h *host) call(verb Verb, network, pod, args string) string {
	out, _ := h.try(fmt.Sprintf(`[ -e /run/netns/%[3]s ] || ip netns add %[3]s
		CNI_COMMAND=%[1]s CNI_CONTAINERID=%[4]s CNI_IFNAME=net1 CNI_NETNS=/run/netns/%[3]s CNI_PATH=/ CNI_ARGS='%[5]s' \
		/opt/cni/bin/ipam-local <<<'{"cniVersion":"1.0.0","name":%[2]q,"ipam":{"type":"ipam-local","sharedRange":%[2]q}}'`, verb, network, pod, ID(pod), PodArgs(pod)+args))
	if reply, _ := ParseReply([]byte(out), nil); reply.Addrs != "" {
		return reply.Addrs
	}
	return strings.Join(strings.Fields(out), " ")
}

func (h *host) add(network, pod string) string { return h.call(Add, network, pod, "") }

func (h *host) del(network, pod string) {
	h.t.Helper()
	Equal(h.t, "the DEL of "+pod, h.call(Del, network, pod, ""), "")
}

// awaitAdd tries again as kubelet would, until the answer has the text.
func (h *host) awaitAdd(network, pod, want string) {
	h.t.Helper()
	eventually(h.t, "the ADD of "+pod, func() error {
		if got := h.add(network, pod); !strings.Contains(got, want) {
			return fmt.Errorf("got %s, want %s", got, want)
		}
		return nil
	})
}

func (b *bare) badInput() {
	b.a.awaitAdd("absent", "p", `"code": 7, "msg": "there is no IPAMRange named \"absent\""`)
	for spec, want := range map[string]string{
		``: "spec.ranges: Required", `"ranges":[[{"subnet":"10.1.0.1/24"}]]`: "spec.ranges[0][0].subnet", `"ranges":[{"subnet":"10.1.0.0/24"}]`: "spec.ranges[0]",
		first(1, 1) + `,"cooldown":"soon"`: "spec.cooldown", first(1, 1) + `,"stiky":"1h"`: "spec.stiky", first(1, 1) + `,"exclude":["a host"]`: "spec.exclude[0]",
		`"ranges":[[{"subnet":"10.1.0.0/24","rangeStart":"10.1.0"}]]`: "rangeStart", `"ranges":[[{"subnet":"10.1.0.0/24","gateway":"no"}]]`: "gateway",
	} {
		Contains(b.t, b.sh(applyRange("bad", spec)+" 2>&1 || true"), want)
	}
	Contains(b.t, b.sh(applyRange("a.b", first(1, 1))+" 2>&1 || true"), "metadata.name")
	b.makeRange("bad", `"ranges":[[{"subnet":"10.1.0.0/24","rangeStart":"10.2.0.1"}]]`)
	b.awaitRow("bad", ".*false +the IPAMRange bad is invalid.*spec.ranges.0..0..rangeStart")
	Contains(b.t, b.a.add("bad", "p"), `"code": 7`, "is invalid")

	b.makeRange("bad", `"ranges":[[{"subnet":"fd00::/48"}]]`)
	b.makeRange("twin", `"ranges":[[{"subnet":"fd00::/64"}]]`)
	b.awaitRow("bad", "1208925819614629174706174 .*true +it overlaps the IPAMRange twin in fd00::2-")
	b.a.awaitAdd("bad", "p", "fd00::2")
}

// halves has one IPv4 address too few for all, and one IPv6 address to spare.
func (b *bare) halves() {
	b.makeRange("dual", `"ranges":[[{"subnet":"10.2.0.0/24","rangeEnd":"10.2.0.10"}],[{"subnet":"fd02::/64","rangeEnd":"fd02::b"}]]`)
	var (
		all     sync.WaitGroup
		answers = make([]string, 10)
	)
	for i := range answers {
		all.Go(func() { answers[i] = []*host{b.a, b.b}[i%2].add("dual", fmt.Sprint("d", i)) })
	}
	all.Wait()
	text := strings.Join(answers, "\n")
	Equal(b.t, "pods with both, and pods that are refused, in\n"+text, fmt.Sprint(strings.Count(text, " fd02::"), strings.Count(text, "9 used")), "9 1")
	b.awaitRow("dual", "9 +9 +0 +0 +0 ")
	b.await("test $(kubectl get ipamleases --field-selector spec.range=dual -o name | wc -l) = 18")
}

func (b *bare) requests() {
	b.makeRange("asked", first(20, 3)+`,"requestOnly":["10.3.0.200"]`)
	Equal(b.t, "in turn", b.a.add("asked", "r1"), "10.3.0.1")
	b.awaitRow("asked", "20 +1 +2 ")
	Equal(b.t, "another node's spare", b.b.call(Add, "asked", "r2", ";IP=10.3.0.2"), "10.3.0.2")
	Contains(b.t, b.b.call(Add, "asked", "r3", ";IP=10.3.0.1"), "requested IP address 10.3.0.1 is in use on node n1")
	Equal(b.t, "on request only", b.a.call(Add, "asked", "r4", ";IP=10.3.0.200"), "10.3.0.200")
	Contains(b.t, b.b.call(Add, "asked", "r5", ";IP=10.3.0.200"), "is in use on node n1")
	b.a.del("asked", "r4")
	b.await("kubectl get ipamlease asked.10.3.0.200 | grep Cooling")
	Equal(b.t, "a cooling one, on request", b.b.call(Add, "asked", "r5", ";IP=10.3.0.200"), "10.3.0.200")

	b.sh("kubectl cordon n1 n2")
	b.awaitRow("asked", "20 +2 +0 ")
	b.sh("kubectl uncordon n1 n2")
	b.awaitRow("asked", "20 +2 +4 ")
}

func (b *bare) cooldown() {
	b.makeRange("cool", first(1, 4)+`,"cooldown":"10s"`)
	Equal(b.t, "the first", b.a.add("cool", "c1"), "10.4.0.1")
	start := time.Now()
	b.a.del("cool", "c1")
	b.b.awaitAdd("cool", "c2", `"code": 11, "msg": "failed to allocate for range 0: no IP addresses available in shared range cool"`)
	b.b.awaitAdd("cool", "c2", "10.4.0.1")
	Equal(b.t, "it has cooled", time.Since(start) >= 10*time.Second, true)
}

func (b *bare) lostDEL() {
	b.makeRange("lost", first(1, 5)+`,"cooldown":0`)
	Equal(b.t, "the first", b.a.add("lost", "l1"), "10.5.0.1")
	b.a.sh("ip netns del l1")
	b.a.awaitAdd("lost", "l2", "10.5.0.1")
	b.a.sh("ip netns del l2")
	Contains(b.t, b.b.add("lost", "l3"), "1 used")
	b.a.await("ipam-gc --no-runtime --grace 0s --range lost | grep released")
	b.b.awaitAdd("lost", "l3", "10.5.0.1")
	Contains(b.t, b.b.sh("ipam-gc release --no-runtime --force 10.5.0.1 2>&1"), "frees an address for the whole cluster")
	b.a.awaitAdd("lost", "l4", "10.5.0.1")
}

func (b *bare) lostDirectories() {
	b.makeRange("kept", first(1, 6)+`,"cooldown":0`)
	Equal(b.t, "the first", b.a.add("kept", "k1"), "10.6.0.1")
	staysTaken := func() {
		b.t.Helper()
		time.Sleep(time.Second)
		Contains(b.t, b.a.add("kept", "k2")+b.b.add("kept", "k2"), `1 used, 0 cooling; to see who holds them, run: kubectl ipam list --range kept" }{ "code": 999`)
	}
	b.a.kill(b.a.leaser)
	b.a.sh("rm -r /var/lib/cni/networks; mkdir /var/lib/cni/networks")
	b.a.startLeaser()
	staysTaken()
	Contains(b.t, b.a.sh("ipam-gc list --no-runtime 10.6.0.1"), "default/k1")

	b.a.sh("rm -r /run/ipam-local")
	b.a.restartAfterLosingRun()
	staysTaken()
	b.a.del("kept", "k1")
	b.b.awaitAdd("kept", "k2", "10.6.0.1")
}

func (b *bare) selfMade() {
	b.makeRange("vpn", first(40, 7)+`,"cooldown":0`)
	b.a.add("vpn", "v")
	b.a.sh("ip -n v link add own type veth; for i in {1..40}; do echo addr add 10.7.0.$i/32 dev own; done | ip -n v -batch -")
	for range 20 {
		Contains(b.t, b.a.add("vpn", "short"), "10.7.0.")
		b.a.del("vpn", "short")
	}
	if leases := b.sh("kubectl get ipamleases --field-selector spec.range=vpn --no-headers"); strings.Count(leases, "vpn.") >= 15 {
		b.t.Fatal("want fewer than 15 leases on the pod's node, got:\n", leases)
	}
}

func (b *bare) resize() {
	b.makeRange("size", first(1, 8)+`,"cooldown":0`)
	Equal(b.t, "the first", b.a.add("size", "s1"), "10.8.0.1")
	b.makeRange("size", first(2, 8)+`,"cooldown":0`)
	Equal(b.t, "from the wider range", b.b.add("size", "s2"), "10.8.0.2")
	b.makeRange("size", first(1, 8)+`,"cooldown":0`)
	b.awaitRow("size", "1 +1 +0 +0 +0 +0 +0 +true +0 +1 +0")
	b.makeRange("size", first(2, 8)+`,"cooldown":0`)
	Contains(b.t, b.a.add("size", "s3"), "2 used")

	b.sh("kubectl delete ipamrange size --wait=false")
	b.a.awaitAdd("size", "s3", "is being deleted")
	b.awaitRow("size", "2 +2 .*false")
	Equal(b.t, "CHECK", b.a.call(Check, "size", "s1", ""), "")
	b.a.del("size", "s1")
	b.b.del("size", "s2")
	b.awaitNone("kubectl get ipamranges", "size")
}

// outages takes 20 s for each ADD that gets no answer, so some run side by side.
func (b *bare) outages() {
	b.makeRange("spare", first(99, 9))
	b.makeRange("db", first(9, 10)+`,"sticky":"1h"`)
	b.a.add("spare", "o1")
	b.b.add("spare", "o2")
	followed := b.a.add("db", "db-0")
	b.awaitRow("spare", "99 +2 +4 ")
	useSpares := func(h *host, names ...string) {
		for _, name := range names {
			Contains(b.t, h.add("spare", name), "10.9.0.")
		}
	}

	b.kill(b.monitor)
	b.b.kill(b.b.leaser)
	useSpares(b.b, "o3", "o4")
	var noLeaser string
	var waiting sync.WaitGroup
	waiting.Go(func() { noLeaser = b.b.add("spare", "o5") })
	Contains(b.t, b.a.call(Add, "spare", "o6", ";IP=10.9.0.99"), `"code": 11`, "ipam-monitor did not answer")
	waiting.Wait()
	Contains(b.t, noLeaser, `"code": 11`, "ipam-leaser did not answer")
	b.b.del("spare", "o3")

	b.kill("$(cat $NODE/kube/kube-apiserver.pid)")
	b.a.del("db", "db-0")
	Equal(b.t, "a restart on the same node", b.a.add("db", "db-0"), followed)
	useSpares(b.a, "o7", "o8")
	Contains(b.t, b.a.add("spare", "o9"), `"code": 11`, "the API server did not answer")
}
