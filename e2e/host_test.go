//go:build e2e

package e2e

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// host is a node of the light cluster: a machine with its own boot ID and disk, and the real agent and leaser.
type host struct {
	*machine
	l                     *light
	name, address, bootID string
	release               release
	leaser, agent         string
}

// addHost starts a new machine, and registers it. metadata is more of its Node's, as JSON.
func (l *light) addHost(name string, metadata ...string) *host {
	l.t.Helper()
	h := l.newHost(name)
	h.register(metadata...)
	h.startLeaser()
	l.awaitIn(ours+"ipamrequests/"+name, h.bootID)
	return h
}

// newHost starts one that has an agent, and no Node or leaser yet.
func (l *light) newHost(name string) *host {
	l.machines++
	h := &host{machine: newMachine(l.t), l: l, name: name, address: fmt.Sprint("10.77.0.", 10+l.machines), release: l.release}
	h.sh("tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id")
	l.hosts[name] = h
	h.wire()
	return h
}

// wire follows each boot.
func (h *host) wire() {
	h.bootID = h.sh("cat /proc/sys/kernel/random/boot_id")
	h.l.connect(h.machine, h.address)
	for name, into := range h.l.switches {
		plug(h.machine, name, into)
	}
	h.sh(`mkdir -p /opt/cni/bin /var/lib/cni/networks /run/netns; cp "$TESTBED_ROOT"/.tools/test/{macvlan,bridge} /opt/cni/bin/
		ip link set eth1 up; ip link set eth2 up`)
	h.startAgent()
}

func (h *host) startAgent() {
	h.sh("cp --remove-destination " + h.release.node + "/ipam-{local,gc} /usr/local/bin/; cp --remove-destination /usr/local/bin/ipam-local /opt/cni/bin/")
	h.agent = h.daemon("agent", "env IPAM_GC_NODE="+h.name+" ipam-gc agent --mode collect --shared-ranges --no-runtime")
	h.await("grep " + h.bootID + " /run/ipam-local/identity")
}

func (h *host) startLeaser() {
	h.write(h.dir+"/kubeconfig", h.l.kubeconfig("ipam-leaser", h.name))
	h.leaser = h.daemon("leaser", h.release.cluster+"/ipam-leaser --in-container --node "+h.name)
}

// restartAfterLosingRun is what kubelet does when the leaser has ended for that.
func (h *host) restartAfterLosingRun() {
	h.await("! test -e /proc/" + h.leaser + "/ns/net")
	h.stop(h.agent)
	h.startAgent()
	h.startLeaser()
}

// restartPod replaces the agent and the leaser, as a rollout does.
func (h *host) restartPod(r release) {
	h.stop(h.leaser)
	h.stop(h.agent)
	h.release = r
	h.startAgent()
	h.startLeaser()
}

// register does what kubelet does at its start. It leaves a Node that exists, and the agent's Pod then gets this machine's address.
func (h *host) register(metadata ...string) {
	h.t.Helper()
	l := h.l
	_, _ = l.request("POST", "/api/v1/nodes", `{"metadata":{"name":"`+h.name+`","labels":{"kubernetes.io/os":"linux"}}}`)
	l.must("PATCH", "/api/v1/nodes/"+h.name, `{"metadata":{`+strings.Join(metadata, ",")+`}}`)
	h.report("True")
	const agents = "/api/v1/namespaces/kube-system/pods"
	_, _ = l.request("POST", agents, `{"metadata":{"name":"agent-`+h.name+`","labels":{"app.kubernetes.io/name":"ipam-agent"}},"spec":{"nodeName":"`+h.name+`",
		"containers":[{"name":"agent","image":"a","ports":[{"name":"metrics","containerPort":10382}]}]}}`)
	l.must("PATCH", agents+"/agent-"+h.name+"/status",
		`{"status":{"phase":"Running","podIP":"`+h.address+`","podIPs":[{"ip":"`+h.address+`"}],"conditions":[{"type":"Ready","status":"True"}]}}`)
}

// report sets the Node's condition Ready, as kubelet or the node controller would.
func (h *host) report(ready string) {
	h.t.Helper()
	h.l.must("PATCH", "/api/v1/nodes/"+h.name+"/status", fmt.Sprintf(`{"status":{"conditions":[{"type":"Ready","status":%q}],
		"nodeInfo":{"bootID":%q},"addresses":[{"type":"InternalIP","address":%q}]}}`, ready, h.bootID, h.address))
}

func (h *host) patchNode(patch string) {
	h.t.Helper()
	h.l.must("PATCH", "/api/v1/nodes/"+h.name, patch)
}

func (h *host) deleteNode() { h.t.Helper(); h.l.must("DELETE", "/api/v1/nodes/"+h.name, "") }

// cutOff takes the machine from the control plane. Its pods stay on their links.
func (h *host) cutOff() {
	h.sh("ip link set uplink down")
	h.report("Unknown")
}

func (h *host) reconnect() {
	h.sh("ip link set uplink up; ip route replace " + clusterIP + " dev uplink")
	h.register()
}

// powerOff ends its pods with no DEL. Their Pod objects stay.
func (h *host) powerOff() {
	h.halt()
	h.l.mu.Lock()
	for place, w := range h.l.holders {
		if w.host == h {
			delete(h.l.holders, place)
		}
	}
	h.l.mu.Unlock()
	_, _ = h.l.request("PATCH", "/api/v1/nodes/"+h.name+"/status", `{"status":{"conditions":[{"type":"Ready","status":"Unknown"}]}}`) // it may have no Node
}

func (h *host) powerOn() {
	h.boot()
	h.wire()
	h.register()
	h.startLeaser()
}

// workload is a pod with one interface on a shared range. All but name and network may be left out.
type workload struct {
	name, namespace string
	// network is the name of both the CNI network and its range, unless sharedRange is set.
	network, sharedRange string
	// link is eth1 by default. main has the config's keys for another main plugin than macvlan, and top and ipam have more keys.
	link, main, top, ipam string
	args, ifName          string
	// isHidden leaves it with no Pod object. metadata is more of that's.
	isHidden bool
	metadata string
	// guest names the virtual machine's run, if the pod is one's. Two such pods may have one address.
	guest string

	host         *host
	uid, sandbox string
	// addrs are those that the ADD has given, with a space between. answer is all that it has printed.
	addrs, answer string
}

func (w *workload) path() string { return "/api/v1/namespaces/" + w.namespace + "/pods/" + w.name }

func (w *workload) config() string {
	main := cmp.Or(w.main, `"type":"macvlan","master":"`+w.link+`"`)
	return fmt.Sprintf(`{"cniVersion":"1.0.0","name":%q,%s,%s"ipam":{"type":"ipam-local",%s"sharedRange":%q}}`,
		w.network, main, w.top, w.ipam, cmp.Or(w.sharedRange, w.network))
}

func (w *workload) cni(verb Verb) string {
	var config struct{ Type string }
	_ = json.Unmarshal([]byte(w.config()), &config) // the plugin says so if it is not JSON
	script := fmt.Sprintf(`CNI_COMMAND=%s CNI_CONTAINERID=%s CNI_IFNAME=%s CNI_NETNS=/run/netns/%s CNI_PATH=/opt/cni/bin \
		CNI_ARGS='IgnoreUnknown=1;K8S_POD_NAMESPACE=%s;K8S_POD_NAME=%s;K8S_POD_UID=%s%s' /opt/cni/bin/%s <<<'%s'`,
		verb, ID(w.sandbox), w.ifName, w.sandbox, w.namespace, w.name, w.uid, w.args, config.Type, w.config())
	if verb == Add {
		script = "ip netns add " + w.sandbox + "; " + script
	} else {
		script += "; ip netns del " + w.sandbox
	}
	out, _ := w.host.try(script) // the plugin's error is in what it prints
	return out
}

// attempt makes the Pod and one sandbox. If the ADD fails, addrs is empty and the sandbox has gone again. It may be called from any goroutine.
func (h *host) attempt(w workload) *workload {
	w.host, w.namespace, w.link, w.ifName = h, cmp.Or(w.namespace, "default"), cmp.Or(w.link, "eth1"), cmp.Or(w.ifName, "net1")
	if !w.isHidden && w.uid == "" {
		_, _ = h.l.request("DELETE", w.path()+"?gracePeriodSeconds=0", "") // its controller has ended an earlier pod of this name
		created, _ := h.l.request("POST", strings.TrimSuffix(w.path(), "/"+w.name),
			`{"metadata":{`+w.metadata+`"name":"`+w.name+`"},"spec":{"nodeName":"`+h.name+`","containers":[{"name":"a","image":"a"}]}}`)
		w.uid = uidIn(created)
	}
	w.sandbox = strings.ToLower(rand.Text()[:10])
	w.answer = w.cni(Add)
	reply, _ := ParseReply([]byte(w.answer), nil)
	if w.addrs = reply.Addrs; w.addrs == "" {
		w.answer = strings.Join(strings.Fields(w.answer), " ")
		w.cni(Del)
		return &w
	}
	h.l.hold(&w)
	if !w.isHidden {
		h.l.annotate(&w)
	}
	return &w
}

// annotate writes what Multus would.
func (l *light) annotate(w *workload) {
	ips, _ := json.Marshal(strings.Fields(w.addrs))
	status := fmt.Sprintf(`[{"name":"%s/%s","interface":%q,"ips":%s}]`, w.namespace, w.network, w.ifName, ips)
	_, _ = l.request("PATCH", w.path(), fmt.Sprintf(`{"metadata":{"annotations":{"k8s.v1.cni.cncf.io/network-status":%q}}}`, status)) // the API server may be down
}

// hold notes a pod's addresses, and any that another pod has on that link.
func (l *light) hold(w *workload) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for addr := range strings.FieldsSeq(w.addrs) {
		place := placeOnLink{w.link, addr}
		if other := l.holders[place]; other != nil && (w.guest == "" || other.guest != w.guest) {
			l.twice = append(l.twice, fmt.Sprintf("%s is on %s and on %s, in %s", addr, other.name, w.name, l.t.Name()))
			l.t.Error(l.twice[len(l.twice)-1])
		}
		l.holders[place] = w
	}
}

// run tries again as kubelet would, until the pod has its addresses.
func (h *host) run(w workload) *workload {
	h.t.Helper()
	started := &w
	eventually(h.t, "the pod "+w.name, func() error {
		if started = h.attempt(*started); started.addrs == "" {
			time.Sleep(500 * time.Millisecond)
			return errors.New(started.answer)
		}
		return nil
	})
	return started
}

// refuses tries until the ADD's error has all the texts, and fails if the pod gets an address.
func (h *host) refuses(w workload, texts ...string) {
	h.t.Helper()
	eventually(h.t, "the refusal of "+w.name, func() error {
		got := h.attempt(w)
		Equal(h.t, "the addresses of "+w.name, got.addrs, "")
		if at := slices.IndexFunc(texts, func(text string) bool { return !strings.Contains(got.answer, text) }); at >= 0 {
			time.Sleep(500 * time.Millisecond)
			return fmt.Errorf("got %s, want %q in it", got.answer, texts[at])
		}
		return nil
	})
}

// runMany starts pods whose names are of the kind that Kubernetes generates.
func (h *host) runMany(count int, w workload) (all []*workload) {
	h.t.Helper()
	for range count {
		w.name = generatedName()
		all = append(all, h.run(w))
	}
	return all
}

// churn starts and ends pods on each of the nodes, until stop is called. A pod that gets no address is no failure.
func churn(t testing.TB, nodes []*host, like workload) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	for _, h := range nodes {
		running.Go(func() {
			for pod := like; ctx.Err() == nil; time.Sleep(500 * time.Millisecond) {
				pod.name = generatedName()
				started := h.attempt(pod)
				time.Sleep(500 * time.Millisecond)
				end(started)
			}
		})
	}
	return func() { cancel(); running.Wait() }
}

func generatedName() string {
	const letters = "bcdfghjklmnpqrstvwxz"
	name := []byte(rand.Text()[:5])
	for i, c := range name {
		name[i] = letters[int(c)%len(letters)]
	}
	return "web-" + strings.ToLower(rand.Text()[:5]) + "-" + string(name)
}

// endSandbox leaves the Pod, and its annotation.
func (w *workload) endSandbox() {
	l := w.host.l
	l.mu.Lock()
	maps.DeleteFunc(l.holders, func(_ placeOnLink, holder *workload) bool { return holder == w })
	l.mu.Unlock()
	w.cni(Del)
}

func (w *workload) deletePod() {
	_, _ = w.host.l.request("DELETE", w.path()+"?gracePeriodSeconds=0", "") // it may have none
}

func end(all ...*workload) {
	for _, w := range all {
		w.endSandbox()
		w.deletePod()
	}
}

// addressesOf sorts them as text.
func addressesOf(all []*workload) string {
	var addrs []string
	for _, w := range all {
		addrs = append(addrs, w.addrs)
	}
	slices.Sort(addrs)
	return strings.Join(addrs, " ")
}
