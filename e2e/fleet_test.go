//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	. "github.com/ipamlocal/ipam-local/testbed"
)

func readFile(t testing.TB, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	Must(t, err)
	return string(data)
}

// helm runs a command on the release.
func (c *cluster) helm(command string) string {
	c.t.Helper()
	out, err := c.tryHelm(command)
	Must(c.t, err)
	return out
}

// E2E_HELM names another helm, such as one of version 3.
func (c *cluster) tryHelm(command string) (string, error) {
	return c.try("export HELM_CACHE_HOME=$NODE/helm HELM_CONFIG_HOME=$NODE/helm; ${E2E_HELM:-helm} -n kube-system " + command + " 2>&1")
}

// awaitMetrics reads them through the API server, as an admin with only kubectl would.
func (c *cluster) awaitMetrics(node, pattern string) string {
	c.t.Helper()
	return c.await(`pod=$(kubectl -n kube-system get pod -l app.kubernetes.io/name=ipam-agent --field-selector spec.nodeName=` + node + ` -o jsonpath='{.items[0].metadata.name}')
		kubectl get --raw /api/v1/namespaces/kube-system/pods/$pod:10382/proxy/metrics >$NODE/metrics; grep -q '` + pattern + `' $NODE/metrics; cat $NODE/metrics`)
}

const registry = "127.0.0.1:5000/ipam"

// fleet is the cluster that the steps of TestFleet share. Once it is set up, the admin has only helm and kubectl.
type fleet struct {
	*cluster
	version, stock string
	// dist has the release, and others the digests of two more agents.
	dist   string
	others map[string]string
	// old has the address of a pod on each node that is older than the chart, and is pinged throughout.
	old map[string]string
}

// upgrade returns what kubectl ipam wait prints.
func (f *fleet) upgrade(flags string) string {
	f.t.Helper()
	f.startUpgrade(flags)
	return f.sh("kubectl ipam wait --timeout 5m")
}

func (f *fleet) startUpgrade(flags string) {
	f.t.Helper()
	f.helm("upgrade ipam oci://" + registry + "/ipam-local --plain-http --version " + f.version + " --reuse-values " + flags)
}

func (f *fleet) revision() string {
	return regexp.MustCompile(`REVISION: (\d+)`).FindStringSubmatch(f.helm("status ipam"))[1]
}

func (f *fleet) hasStock(node string) bool {
	return readFile(f.t, f.nodes[node].path("/opt/cni/bin/host-local")) == f.stock
}

func (f *fleet) awaitRow(node, pattern string) {
	f.t.Helper()
	f.await("kubectl get ipamnodes -o wide | tee /dev/stderr | grep -E '^" + node + " +" + pattern + "'")
}

// Each step goes on from where the one before it has left the cluster. n1 has five addresses.
func TestFleet(t *testing.T) {
	current := &stepT{t, t}
	f := &fleet{cluster: newCluster(current), stock: readFile(t, HostLocal.Path()), old: map[string]string{}}
	f.version = strings.TrimSpace(readFile(t, Root()+"/VERSION"))
	current.runSteps([]step{
		{"a release", f.release},
		{"the nodes", f.startNodes},
		{"the earlier chart", f.installEarlier},
		{"observe", f.observe},
		{"a viewer", f.view},
		{"collect", f.collect},
		{"a full node", f.overfill},
		{"a stopped monitor", f.stopMonitor},
		{"room again", f.drain},
		{"a broken release", f.breakRelease},
		{"a canary", f.canary},
		{"replace", f.replace},
		{"one range on two nodes", f.shareRange},
		{"the dashboard", f.dashboard},
		{"the monitor's node is not ready", f.moveMonitor},
		{"pools", f.pools},
		{"a dead node", f.loseNode},
		{"uninstall", f.uninstall},
		{"without Helm", f.withoutHelm},
	})
}

func (f *fleet) startNodes() {
	for name, subnet := range map[string]string{"n1": "10.88.1.0/29", "n2": "10.88.2.0/27", "n3": "10.88.3.0/27"} {
		f.addNode(name, subnet, f.archives())
		f.createPod("old-"+name, name)
	}
	for name, n := range f.nodes {
		f.old[name] = f.addressOf("old-" + name)
		n.sh("busybox ping -c1 -W5 " + f.old[name])
		n.keepPinging(hostNetns, f.old[name])
	}
	for i := 3; i <= 6; i++ {
		f.nodes["n1"].files().Write(f.t, fmt.Sprint("10.88.1.", i), Owned(fmt.Sprint("lost", i)))
	}
	f.createPod("stuck", "n1")
	f.await("kubectl describe pod stuck | grep 'no IP addresses available'")
}

func (f *fleet) archives() string {
	return f.dist + "/*.oci.tar " + f.dir + `/agent-*/*.oci.tar "$TESTBED_ROOT"/.tools/last-release/dist/*.oci.tar`
}

func (f *fleet) disks() (all string) {
	for _, name := range []string{"n1", "n2", "n3"} {
		// host-local's own failed ADDs go on meanwhile, and change only times.
		all += f.nodes[name].sh("find /var/lib/cni/networks /opt/cni /etc/cni -type f | sort | xargs stat -c '%n %i %s'")
	}
	return all
}

func (f *fleet) installEarlier() {
	before := f.disks()
	f.helm(`install ipam "$TESTBED_ROOT"/.tools/last-release/deploy/chart --set agent.interval=5s`)
	Contains(f.t, f.sh("kubectl ipam wait"), "3 of 3 live nodes", "3 in observe")
	Contains(f.t, f.sh("kubectl ipam list old-n2"), "n2", f.old["n2"], "live")
	f.upgrade("--set image.repository=" + registry)
	f.helm("rollback ipam 1")
	f.sh("kubectl ipam wait")
	Contains(f.t, f.sh("kubectl -n kube-system get daemonset -o wide"), "localhost/ipam-agent:1.1.0")
	f.upgrade("--set image.repository=" + registry)
	Equal(f.t, "the nodes in observe", f.disks(), before)
}

func (f *fleet) observe() {
	status := f.sh("kubectl ipam status")
	Equal(f.t, status, regexp.MustCompile(`\nn1 +podnet +100% +5 +0 +5 +4 +0 +host-local.*\nn2 +podnet +3% `).MatchString(status), true)
	Contains(f.t, f.sh("kubectl ipam collect --dry-run"), "3 of 3 nodes answered; would release 4")
	f.awaitRow("n1", "100% +5 +0 +4 +1 +observe +host-local +Answering")
	f.awaitRow("n3", "3%")
	f.t.Log("\n" + f.sh("kubectl get ipamnodes"))
	Contains(f.t, f.sh("kubectl ipam release 10.88.1.3 --node n1 --dry-run"), "would release 1")

	// The advice works as it is printed.
	check := Run(f.t, f.command("kubectl", "ipam", "check"))
	Contains(f.t, check.String(), "exit 1", "[leaked]", "2 of 3 nodes are in order")
	_, remedy, _ := strings.Cut(check.Stdout, "remedy: run: ")
	Contains(f.t, f.sh(strings.Split(remedy, "\n")[0]+" --dry-run"), "1 of 1 nodes answered; would release 4")
}

func (f *fleet) view() {
	f.addViewer()
	Contains(f.t, f.asViewer("kubectl ipam status"), "n1    podnet   100%   5     0        5         4", "the monitor ran")
	Contains(f.t, f.asViewer("kubectl ipam check"), "[leaked]", "2 of 3 nodes are in order")
	Contains(f.t, f.asViewer("kubectl ipam list"), "takes the right to exec")
	f.followAlerts(false, "n1")
	Equal(f.t, "may exec", f.asViewer("kubectl auth can-i create pods --subresource exec -n kube-system"), "no\nexit 1")
}

func (f *fleet) collect() {
	f.upgrade("--set mode=collect,agent.logHistory=true")
	f.addressOf("stuck")
	f.sh("kubectl delete pod stuck")
	f.await("kubectl describe node n1 | grep 'PodAddressPressure *False'")
}

// The scheduler likes n1 best, and knows nothing of its five addresses.
const crowd = `{"apiVersion":"apps/v1","kind":"Deployment","metadata":{"name":"crowd"},"spec":{"replicas":7,"selector":{"matchLabels":{"app":"crowd"}},
"template":{"metadata":{"labels":{"app":"crowd"}},"spec":{"terminationGracePeriodSeconds":1,"automountServiceAccountToken":false,
"containers":[{"name":"a","image":"` + image + `","imagePullPolicy":"Never"}],
"affinity":{"nodeAffinity":{"preferredDuringSchedulingIgnoredDuringExecution":[{"weight":100,
"preference":{"matchExpressions":[{"key":"kubernetes.io/hostname","operator":"In","values":["n1"]}]}}]}}}}}}`

const refuseEviction = `{"apiVersion":"admissionregistration.k8s.io/v1","kind":"ValidatingAdmissionPolicy","metadata":{"name":"keep"},"spec":{
"matchConstraints":{"resourceRules":[{"apiGroups":[""],"apiVersions":["v1"],"operations":["CREATE"],"resources":["pods/eviction"]}]},
"validations":[{"expression":"request.name != \"%s\""}]}}
{"apiVersion":"admissionregistration.k8s.io/v1","kind":"ValidatingAdmissionPolicyBinding","metadata":{"name":"keep"},
"spec":{"policyName":"keep","validationActions":["Deny"]}}`

const taints = "kubectl get node n1 -o jsonpath='{.spec.taints}'"

func (f *fleet) overfill() {
	const running = "kubectl get pods --field-selector status.phase=Running,spec.nodeName=n1 -o jsonpath='{.items[*].metadata.uid}'"
	f.sh("kubectl apply -f - <<<'" + crowd + "'")
	f.await(`test $(` + running + ` | wc -w) = 5; kubectl get pods -o wide | grep 'ContainerCreating.* n1 '`)
	f.await("kubectl describe node n1 | grep 'PodAddressPressure *True.*has 5 of its 5 in use'")
	before := f.sh(running)
	Equal(f.t, "taints in report", f.sh(taints), "")

	// A policy refuses the eviction of the first stuck pod, which must not hold up the others.
	first := f.sh("kubectl get pods --field-selector status.phase=Pending -o jsonpath='{.items[0].metadata.name}'")
	f.sh("kubectl apply -f - <<<'" + fmt.Sprintf(refuseEviction, first) + "'")
	start := time.Now()
	f.startUpgrade("--set monitor.onFull=evict")
	f.await("kubectl get deployment crowd | grep 6/7")
	f.sh("kubectl delete validatingadmissionpolicy,validatingadmissionpolicybinding keep; kubectl delete pod " + first)
	f.await("kubectl get deployment crowd | grep 7/7")
	f.t.Logf("every pod runs %.0f s after the upgrade to evict", time.Since(start).Seconds())
	Contains(f.t, f.sh(taints), "ipam-full")
	f.await("test $(kubectl get events -n default --field-selector reason=EvictedStuckPod -o name | wc -l) -ge 2")
	Equal(f.t, "the pods that ran", f.sh(running), before)
	Equal(f.t, "the monitor's RBAC lacks something", strings.Contains(f.sh("kubectl -n kube-system logs deployment/ipam-monitor"), "is forbidden: User"), false)

	f.startUpgrade("--set monitor.onFull=report")
	Equal(f.t, "taints back in report", f.sh(taints), "")
	f.startUpgrade("--set monitor.onFull=taint")
	f.await(taints + " | grep ipam-full")

	f.sh("kubectl apply -f - <<<'" + exporter + "'")
	Contains(f.t, f.sh("kubectl ipam check || true"), "default/exporter", "[needs-toleration]", "ipam-full, operator: Exists}")
	f.sh("kubectl delete daemonset exporter")
}

const exporter = `{"apiVersion":"apps/v1","kind":"DaemonSet","metadata":{"name":"exporter"},"spec":{"selector":{"matchLabels":{"app":"exporter"}},
"template":{"metadata":{"labels":{"app":"exporter"}},"spec":{"hostNetwork":true,"nodeSelector":{"on":"no-node"},"containers":[{"name":"a","image":"a"}]}}}}`

// stopMonitor does so while n1 has its taint.
func (f *fleet) stopMonitor() {
	f.sh("kubectl -n kube-system scale deployment ipam-monitor --replicas 0")
	f.await("(kubectl ipam check || true) | grep no-monitor")
	Contains(f.t, f.sh("kubectl ipam check || true"), "[stale-taint]", "run: kubectl taint node n1")
	Contains(f.t, f.asViewer("kubectl ipam check --node n2"), "exit 1", "the monitor stopped")
	Contains(f.t, Run(f.t, f.command("kubectl", "ipam", "wait", "--timeout=2s")).String(), "exit 1", "the monitor stopped", "0 of 3")
	f.sh("kubectl -n kube-system scale deployment ipam-monitor --replicas 1")
}

func (f *fleet) drain() {
	f.sh("kubectl delete deployment crowd")
	f.await(`test -z "$(` + taints + `)"`)
}

func (f *fleet) breakRelease() {
	good := f.revision()
	f.startUpgrade("--set mode=replace,agent.maxUnavailable=1,image.digests.agent=" + f.others["broken"])
	Contains(f.t, Run(f.t, f.command("kubectl", "ipam", "wait")).String(), "exit 1", "failed: node n", "in a rehearsal", "still has the earlier agent", "0 of 3 live")
	out, err := f.tryHelm("test ipam --logs")
	Contains(f.t, fmt.Sprint(err != nil, out), "true", "failed: node n")
	for name := range f.nodes {
		Equal(f.t, name+" has stock", f.hasStock(name), true)
	}
	f.helm("rollback ipam " + good)
	f.sh("kubectl ipam wait")
}

func (f *fleet) canary() {
	// These get no agent, so they hold up nothing.
	for name, label := range map[string]string{"fargate": "eks.amazonaws.com/compute-type: fargate", "virtual": "type: virtual-kubelet"} {
		f.sh("kubectl create -f - <<<'apiVersion: v1\nkind: Node\nmetadata: {name: " + name + ", labels: {kubernetes.io/os: linux, " + label + "}}'")
		defer f.sh("kubectl delete node " + name)
	}
	f.sh("kubectl label node n2 ipam=canary")
	Contains(f.t, f.upgrade("--set canary.mode=replace,canary.nodeSelector.ipam=canary,canary.pluginDefaults.cooldownPolicy=bestEffort"), "2 in collect; 1 in replace")
	Equal(f.t, "stock on n1, n2 and n3", fmt.Sprint(f.hasStock("n1"), f.hasStock("n2"), f.hasStock("n3")), "true false true")
	f.createPod("new", "n2")
	f.addressOf("new")
	Contains(f.t, f.sh("kubectl ipam status --node n2 -o json | tr -d ' \n'"), `{"key":"cooldownPolicy","value":"bestEffort","from":"defaults"}`)

	f.sh("kubectl label node n2 ipam-; kubectl label node n3 ipam=canary")
	Contains(f.t, f.sh("kubectl ipam wait"), "2 in collect; 1 in replace")
	Equal(f.t, "stock on n1, n2 and n3", fmt.Sprint(f.hasStock("n1"), f.hasStock("n2"), f.hasStock("n3")), "true true false")
	Equal(f.t, "agents", f.sh("kubectl -n kube-system get pods -l app.kubernetes.io/name=ipam-agent -o name | wc -l"), "3")
	Equal(f.t, "n2's files", f.nodes["n2"].sh("ls /etc/cni"), "net.d")
}

func (f *fleet) replace() {
	Contains(f.t, f.upgrade("--set mode=replace,pluginDefaults.cooldownPolicy=bestEffort"), "3 in replace")
	Contains(f.t, f.helm("test ipam --logs"), "3 of 3 live nodes")
	Equal(f.t, "nodes with ours", strings.Count(f.sh("kubectl ipam status"), "ipam-local "+f.version), 3)
	Contains(f.t, f.sh("kubectl ipam check"), "3 of 3 nodes are in order")
	Contains(f.t, f.sh("kubectl ipam history "+f.old["n2"]+" --at 0s"), "\nn2  ", "default/old-n2")

	f.nodes["n1"].sh(`cd /opt/cni/bin; cp "$TESTBED_ROOT"/.tools/test/host-local upgraded; mv upgraded host-local`)
	metrics := f.awaitMetrics("n1", "^ipam_gc_plugin_drifts_total 1")
	Contains(f.t, metrics, `ipam_gc_plugin_info{plugin="ipam-local"`, `version="`+f.version+`"`)
	Equal(f.t, "a pod's name in the metrics", strings.Contains(metrics, "old-n1"), false)
	f.sh("promtool check metrics <$NODE/metrics")
	for _, name := range regexp.MustCompile(`ipam_gc_\w+`).FindAllString(readFile(f.t, Root()+"/deploy/chart/alerts.yaml"), -1) {
		Contains(f.t, metrics, "# TYPE "+name+" ")
	}
	f.await("kubectl describe node n1 | grep IPAMPluginDrift")

	// A remedy for a shell on the node works through kubectl too.
	f.nodes["n3"].sh("sed -i s,/27,/26, " + confFile)
	_, remedy, _ := strings.Cut(f.sh("kubectl ipam check --node n3 || true"), "remedy: run: ")
	Contains(f.t, f.sh(strings.Split(remedy, "\n")[0]), "ip addr del 10.88.3.1/27 dev cni0")
	f.sh("kubectl ipam check --node n3")

	// So does the one that needs a file of the agent's image.
	n3 := f.nodes["n3"]
	n3.write("/etc/cni/net.d/20-ours.conflist", strings.Replace(conflist(`"type":"ptp"`, Plugin, `"subnet":"10.89.0.0/24"`), "podnet", "ours", 1))
	_, remedy, _ = strings.Cut(f.sh("kubectl ipam check --node n3 || true"), "remedy: run: ")
	Contains(f.t, f.sh(strings.Split(remedy, "\n")[0]), "ipam-gc plugin install")
	f.sh("kubectl ipam check --node n3")
	n3.sh("rm /etc/cni/net.d/20-ours.conflist /opt/cni/bin/ipam-local")

	// A run repeats no rehearsal, so the plugins are left alone until something changes.
	n3.sh(`cd /opt/cni/bin; mv loopback $NODE/; printf '#!/bin/sh\n[ $CNI_COMMAND != ADD ] || ! test -e /run/refuse || exit 1\nexec %s\n' $NODE/loopback >loopback; chmod +x loopback`)
	f.awaitRuns("n3", 2)
	n3.sh("touch /run/refuse")
	f.awaitRuns("n3", 2)
	f.awaitRow("n3", "[0-9]+% +[0-9]+ +[0-9]+ +0 +0 ")
	n3.sh("touch /opt/cni/bin/loopback")
	f.awaitRow("n3", ".*fails in a rehearsal")
	n3.sh("mv $NODE/loopback /opt/cni/bin/")
}

// awaitRuns returns once the node's agent has ended so many more.
func (f *fleet) awaitRuns(node string, count int) {
	ended, seen := regexp.MustCompile(`\nipam_gc_last_run_timestamp_seconds .*`), map[string]bool{}
	eventually(f.t, "the agent's runs", func() error {
		seen[ended.FindString(f.awaitMetrics(node, "^ipam_gc_last_run_timestamp_seconds"))] = true
		if len(seen) <= count {
			return fmt.Errorf("saw %d", len(seen)-1)
		}
		return nil
	})
}

func (f *fleet) shareRange() {
	config := strings.Replace(conflist(`"type":"macvlan","master":"uplink"`, HostLocal, `"subnet":"192.168.7.0/24"`), "podnet", "lan", 1)
	for _, name := range []string{"n2", "n3"} {
		f.nodes[name].write("/etc/cni/net.d/20-lan.conflist", config)
		f.nodes[name].write("/var/lib/cni/networks/lan/192.168.7.2", "a machine")
		defer f.nodes[name].sh("rm -r /etc/cni/net.d/20-lan.conflist /var/lib/cni/networks/lan")
	}
	f.awaitRow("n2", ".* 1 +replace .*192.168.7.*n3")
}

func (f *fleet) moveMonitor() {
	const running = "kubectl -n kube-system get pods -l app.kubernetes.io/name=ipam-monitor --field-selector status.phase=Running -o jsonpath='{.items[*].spec.nodeName}'"
	name := f.sh(running)
	f.nodes[name].sh("mv " + confFile + " $NODE/conflist")
	f.await("kubectl get node " + name + " | grep NotReady")
	start := time.Now()
	Contains(f.t, f.sh("kubectl ipam check || true"), name+": it is NotReady", "[node-not-ready]")
	f.await(running + " | xargs -n1 | grep -vx " + name + " | grep .")
	f.t.Logf("the monitor has moved %.0f s after its node became NotReady", time.Since(start).Seconds())
	f.nodes[name].sh("mv $NODE/conflist " + confFile)
	f.await("kubectl get node " + name + " | grep -w Ready")
}

func (f *fleet) dashboard() {
	f.queryPrometheus(false, "sum(ipam_monitor_agent_up) == 3", "ipam_monitor_info")
}

// pools adds a node whose containerd takes its range from its podCIDR, as in the docs.
func (f *fleet) pools() {
	const page = "docs/controller.md"
	f.upgrade(`--set controller.enabled=true,controller.replicas=1 --set-json 'controller.pools=[
		{"name":"edge","cidrs":["10.9.0.0/20"],"maskSizes":["auto"],"nodeSelector":{"tier":"edge"}},{"name":"main","cidrs":["10.244.0.0/16"]}]'`)
	f.await(`test $(kubectl get nodes -o jsonpath='{.items[*].spec.podCIDR}' | grep -o 10.244.[0-2].0/24 | sort -u | wc -l) = 3`)
	n := bareNode(f.t, "")
	n.write("/etc/containerd/config.toml", containerdConfig+CodeBlocks(f.t, page, "toml")[0])
	n.write("/etc/containerd/cni.template", strings.Replace(CodeBlocks(f.t, page, "gotemplate")[0], "ipam-local", "host-local", 1))
	n.startRuntime()
	n.load(f.archives())
	f.join("n4", n, "--max-pods=30", "--node-labels=tier=edge")
	Equal(f.t, "its block", f.await("kubectl get node n4 -o jsonpath='{.spec.podCIDR}' | grep ."), "10.9.0.0/26")
	f.await("kubectl ipam wait | grep '4 in replace'")
	f.createPod("edge", "n4")
	Equal(f.t, "its pod's address", f.addressOf("edge"), "10.9.0.2")
	Equal(f.t, "the controller's RBAC lacks something", strings.Contains(f.sh("kubectl -n kube-system logs deployment/ipam-controller"), "is forbidden"), false)
}

func (f *fleet) loseNode() {
	moment := time.Now().Format(time.RFC3339Nano)
	f.await("kubectl -n kube-system logs -l app.kubernetes.io/name=ipam-agent --tail -1 --prefix --timestamps >$NODE/saved.log; grep default/edge $NODE/saved.log")
	const page = "docs/kubernetes.md"
	fromLogs := CodeBlocks(f.t, page, "bash")
	commands := strings.Split(fromLogs[len(fromLogs)-1], "\n")
	f.sh(commands[0] + "; kubectl -n kube-system create rolebinding on-call --role ipam-history --serviceaccount default:on-call")
	Contains(f.t, f.await("export KUBECONFIG=$NODE/viewer; "+strings.Replace(commands[1], "10.244.1.17", "10.9.0.2", 1)), "default/edge")
	f.nodes["n4"].halt()
	delete(f.nodes, "n4")
	Contains(f.t, f.sh("cat $NODE/saved.log $NODE/saved.log | kubectl ipam history 10.9.0.2 --at "+moment+" --from -"), "\nn4  ", "default/edge")
	Contains(f.t, Run(f.t, f.command("kubectl", "ipam", "status", "--timeout=10s")).String(), "exit 1", "\nn1  ", "kubectl ipam: node n4: ")
	f.awaitRow("n4", ".*Silent")
	f.await("kubectl get node n4 | grep NotReady")

	// With one node at a time, the dead one alone would stall the update.
	before := f.revision()
	Contains(f.t, f.upgrade("--set controller.enabled=false,agent.maxUnavailable=1,image.digests.agent="+f.others["next"]), "dead: node n4", "3 of 3 live")
	status := func() string { return f.sh("kubectl ipam status --node n1,n2,n3") }
	Equal(f.t, "nodes with the next version", strings.Count(status(), "ipam-local 1.99.0"), 3)
	f.helm("rollback ipam " + before)
	f.sh("kubectl ipam wait")
	Equal(f.t, "nodes that are back", strings.Count(status(), "ipam-local "+f.version), 3)
}

func (f *fleet) uninstall() {
	// Wherever the hook runs, it cannot reach one of these two.
	for _, name := range []string{"n2", "n3"} {
		const rule = " INPUT -i uplink -p tcp --dport 10382 -j DROP"
		f.nodes[name].sh("iptables -A" + rule)
		defer f.nodes[name].sh("iptables -D" + rule)
	}
	f.helm("uninstall ipam")
	f.sh("kubectl get events -n default --field-selector reason=IPAMLocalNotRemoved | grep 'node/n[23].*was not reached'")
	Equal(f.t, "the monitor's Lease", f.sh("kubectl -n kube-system get lease ipam-monitor --ignore-not-found"), "")
	Contains(f.t, f.sh("kubectl get events -n default --field-selector reason=IPAMLocalNotRemoved"), "node/n4", "was not reached")
	f.awaitNone("kubectl -n kube-system get pods -o wide", "n1", "n2", "n3")
	f.lacks("kubectl get nodes -o yaml", "ipam-full", "ipam-local.dev", "type: PodAddressPressure")
	for name, n := range f.nodes {
		Equal(f.t, name+" has stock", f.hasStock(name), true)
		Equal(f.t, "its files", n.sh("(ls -A /opt/cni/bin; ls -A /etc/cni) | xargs"), "bridge host-local loopback ptp net.d")
		Equal(f.t, "the old pod's address", f.addressOf("old-"+name), f.old[name])
		n.lostNoPing(100)
	}
	f.createPod("last", "n1")
	f.addressOf("last")
}

// withoutHelm runs the commands of the docs, with a node that is full when the agents leave.
func (f *fleet) withoutHelm() {
	f.sh("kubectl delete node n4; kubectl -n kube-system delete pods --all --force")
	blocks := CodeBlocks(f.t, "docs/kubernetes.md", "sh")
	chart := "CHART='oci://" + registry + "/ipam-local --plain-http --version " + f.version + "'; "
	apply := func(values string) {
		f.sh(chart + "helm template ipam $CHART -n kube-system --set " + values + " | kubectl apply -f -")
	}
	Contains(f.t, f.sh(chart+blocks[0]), "3 in replace")
	apply("mode=replace,monitor.onFull=taint,agent.interval=5s,image.digests.agent=" + f.others["next"])
	f.sh("kubectl ipam wait")
	Equal(f.t, "nodes with the next version", strings.Count(f.sh("kubectl ipam status"), "ipam-local 1.99.0"), 3)
	f.sh("kubectl apply -f - <<<'" + crowd + "'")
	f.await(taints + " | grep ipam-full")

	Contains(f.t, f.sh(chart+blocks[1]), "3 in leave")
	f.lacks("kubectl get nodes -o yaml", "ipam-full", "ipam-local.dev", "type: PodAddressPressure")
	f.awaitNone("kubectl -n kube-system get pods,leases,serviceaccounts", "ipam-agent", "ipam-monitor")
	for name := range f.nodes {
		Equal(f.t, name+" has host-local", f.hasStock(name), true)
	}
}
