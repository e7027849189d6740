//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"time"

	. "github.com/ipamlocal/ipam-local/internal/testbed"
)

func makeIn(t *testing.T, args ...string) string {
	t.Helper()
	out := Run(t, exec.Command("make", append([]string{"-s", "-C", Root()}, args...)...))
	Equal(t, out.String(), out.Status, 0)
	return strings.TrimSpace(out.Stdout)
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	Must(t, err)
	return string(data)
}

// helm runs a command that changes the release, and waits until every agent has the change.
func (c *cluster) helm(command string) {
	c.t.Helper()
	c.sh("export HELM_CACHE_HOME=$NODE/helm HELM_CONFIG_HOME=$NODE/helm; cd $TESTBED_ROOT; helm -n kube-system " + command)
	if !strings.HasPrefix(command, "uninstall") {
		c.sh("kubectl -n kube-system rollout status daemonset ipam-agent --timeout 3m")
	}
}

// awaitMetrics reads them through the API server, as an admin with only kubectl would.
func (c *cluster) awaitMetrics(node, pattern string) string {
	c.t.Helper()
	return c.await(`pod=$(kubectl -n kube-system get pod -l app.kubernetes.io/name=ipam-agent --field-selector spec.nodeName=` + node + ` -o jsonpath='{.items[0].metadata.name}')
		kubectl get --raw /api/v1/namespaces/kube-system/pods/$pod:10382/proxy/metrics >$NODE/metrics; grep -q '` + pattern + `' $NODE/metrics; cat $NODE/metrics`)
}

// n1 and n2 are exhausted, and n3 is not. Once they are set up, the admin has only helm and kubectl.
func TestFleet(t *testing.T) {
	tag, next := makeIn(t, "image-tag"), t.TempDir()
	makeIn(t, "image", "VERSION=1.99.0", "IMAGES=agent", "ARCHES="+runtime.GOARCH, "OUT="+next)
	c, stock := newCluster(t), readFile(t, HostLocal.Path())
	for _, name := range []string{"n1", "n2", "n3"} {
		n := bareNode(t, conflist(bridge, HostLocal, `"subnet":"10.88.`+name[1:]+`.0/29"`))
		n.startRuntime()
		n.sh(`for archive in "$TESTBED_ROOT"/dist/*.oci.tar ` + next + `/*.tar; do ctr -n k8s.io images import $archive; done`)
		c.join(name, n)
		c.createPod("old-"+name, name)
	}
	old := map[string]string{}
	for name, n := range c.nodes {
		old[name] = c.addressOf("old-" + name)
		n.sh("busybox ping -c1 -W5 " + old[name])
		n.daemon("ping", "busybox ping -i 0.2 "+old[name])
	}
	for _, name := range []string{"n1", "n2"} {
		for i := 3; i <= 6; i++ {
			c.nodes[name].files().Write(t, fmt.Sprint("10.88.", name[1:], ".", i), Owned(fmt.Sprint("lost", i)))
		}
		c.createPod("stuck-"+name, name)
		c.await("kubectl describe pod stuck-" + name + " | grep 'no IP addresses available'")
	}
	disks := func() (all string) {
		for _, name := range []string{"n1", "n2", "n3"} {
			// host-local's own failed ADDs go on meanwhile, and change only times.
			all += c.nodes[name].sh("find /var/lib/cni/networks /opt/cni -type f | sort | xargs stat -c '%n %i %s'")
		}
		return all
	}
	before, started := disks(), time.Now()

	c.helm("install ipam deploy/chart --set-string image.tag=" + tag + " --set agent.interval=2s,controller.enabled=true,controller.replicas=1," +
		"controller.apiServer.host=" + apiAddress + ",'controller.clusterCIDRs={10.244.0.0/16}'")
	status := c.sh("kubectl ipam status")
	t.Log("\n" + status)
	Equal(t, status, regexp.MustCompile(`\nn1 +podnet +100% +5 +0 +5 +4 +0 +host-local.*\nn2 +podnet +100% .*\nn3 +podnet +20% `).MatchString(status), true)
	Contains(t, c.sh("kubectl ipam collect --dry-run"), "3 of 3 nodes answered; would release 8")
	Contains(t, c.sh("kubectl ipam list old-n2"), "n2", old["n2"], "live")
	Equal(t, "the nodes in observe", disks(), before)

	c.helm("upgrade ipam deploy/chart --reuse-values --set mode=collect")
	stuck := c.addressOf("stuck-n2")
	c.addressOf("stuck-n1")
	t.Logf("every pod runs %.0f s after helm install", time.Since(started).Seconds())
	moment := time.Now().Format(time.RFC3339Nano)
	c.await(`test $(kubectl get nodes -o jsonpath='{.items[*].spec.podCIDR}' | grep -o 10.244.[0-2].0/24 | sort -u | wc -l) = 3`)
	Equal(t, "the controller's RBAC lacks something", strings.Contains(c.sh("kubectl -n kube-system logs deployment/ipam-controller"), "is forbidden"), false)

	c.helm("upgrade ipam deploy/chart --reuse-values --set mode=replace")
	Equal(t, "nodes with ours", strings.Count(c.sh("kubectl ipam status"), "ipam-local 1."), 3)
	c.sh("kubectl delete pod stuck-n2")
	c.createPod("new", "n2")
	c.addressOf("new")
	Contains(t, c.sh("kubectl ipam history "+stuck+" --at "+moment), "\nn2  ", "default/stuck-n2")
	// On n2, the new pod may have had to wait for the cooldown, which check would report.
	Contains(t, c.sh("kubectl ipam check --node n1 --node n3"), "2 of 2 nodes are in order")

	c.nodes["n1"].sh(`cd /opt/cni/bin; cp "$TESTBED_ROOT"/.tools/test/host-local upgraded; mv upgraded host-local`)
	metrics := c.awaitMetrics("n1", "^ipam_gc_plugin_drifts_total 1")
	Contains(t, metrics, `ipam_gc_plugin_info{plugin="ipam-local"`)
	Equal(t, "a pod's name in the metrics", strings.Contains(metrics, "old-n1"), false)
	c.sh("promtool check metrics <$NODE/metrics")
	for _, name := range regexp.MustCompile(`ipam_gc_\w+`).FindAllString(readFile(t, Root()+"/deploy/chart/alerts.yaml"), -1) {
		Contains(t, metrics, "# TYPE "+name+" ")
	}

	c.helm("upgrade ipam deploy/chart --reuse-values --set image.tag=1.99.0,controller.enabled=false")
	Equal(t, "nodes with the new version", strings.Count(c.sh("kubectl ipam status"), "ipam-local 1.99.0"), 3)
	c.helm("rollback ipam 3")
	status = c.sh("kubectl ipam status")
	Equal(t, status, fmt.Sprint(strings.Count(status, "ipam-local 1."), strings.Count(status, "1.99.0")), "3 0")
	c.helm("rollback ipam 2")
	for name, n := range c.nodes {
		Equal(t, name+" has the stock binary", readFile(t, n.path("/opt/cni/bin/host-local")) == stock, true)
		Equal(t, "its plugins", n.sh("ls -A /opt/cni/bin | xargs"), "bridge host-local loopback ptp")
		Equal(t, "the old pod's address", c.addressOf("old-"+name), old[name])
		replies := regexp.MustCompile(`seq=(\d+)`).FindAllStringSubmatch(readFile(t, n.dir+"/ping.log"), -1)
		Equal(t, "no ping was lost", fmt.Sprint(len(replies) > 100, replies[len(replies)-1][1]), fmt.Sprint(true, fmt.Sprint(len(replies)-1)))
	}

	c.nodes["n3"].halt()
	partial := Run(t, c.command("kubectl", "ipam", "status", "--timeout=10s"))
	Contains(t, partial.String(), "exit 1", "\nn1  ", "\nn2  ", "kubectl ipam: node n3: ")

	c.helm("uninstall ipam")
	c.await("! kubectl -n kube-system get pods -o wide | grep -w -e n1 -e n2")
	c.createPod("last", "n1")
	c.addressOf("last")
	Equal(t, "the stock binary", readFile(t, c.nodes["n1"].path("/opt/cni/bin/host-local")) == stock, true)
}

func TestManifestsAreCurrent(t *testing.T) {
	m := newMachine(t)
	m.sh(`cd "$TESTBED_ROOT"; scripts/manifests.sh $NODE; for f in $NODE/*.yaml; do diff $f deploy/ >&2; done; helm lint deploy/chart`)
	Contains(t, m.sh(`helm template "$TESTBED_ROOT"/deploy/chart --set podMonitor.enabled=true,alerts.enabled=true`), "kind: PodMonitor", "kind: PrometheusRule", "alert: IPAMPluginDrift")
	for values, message := range map[string]string{"mode=replce": "observe", "agent.intervall=1m": "intervall", "controller.enabled=true": "clusterCIDRs"} {
		Contains(t, m.sh(`! helm template "$TESTBED_ROOT"/deploy/chart --set `+values+" 2>&1"), message)
	}
}

func TestImagesAreReproducible(t *testing.T) {
	again := t.TempDir()
	makeIn(t, "image", "OUT="+again)
	for _, name := range []string{"/ipam-agent.oci.tar", "/ipam-controller.oci.tar"} {
		archive := readFile(t, again+name)
		Equal(t, name+" is the same", archive == readFile(t, Root()+"/dist"+name), true)
		Equal(t, "both architectures", strings.Contains(archive, `"architecture":"amd64"`) && strings.Contains(archive, `"architecture":"arm64"`), true)
	}
}
