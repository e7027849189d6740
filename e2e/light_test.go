//go:build e2e

package e2e

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// light is a cluster for the cases that need no kubelet and no runtime, and so take seconds. It has a real API server, etcd
// and monitor, with the chart's rights. Its nodes are [host] values. The test writes the Node and Pod objects, as kubelet and Multus would.
//
// Each machine has uplink on the control plane's link, and eth1 and eth2 on two others. On those, the API server's machine plays the devices.
type light struct {
	*cluster
	switches map[string]netlink.Link
	client   *http.Client
	token    string
	// release is what a new monitor or host runs. monitor is the process that runs now.
	release release
	monitor string
	hosts   map[string]*host
	// logChecked is how much of the monitor's log checkRights passes over.
	logChecked int
	// machines counts them, which gives each its address.
	machines int

	mu sync.Mutex
	// holders has the pod that has each address on each link, and twice those that two pods have had at once.
	holders map[placeOnLink]*workload
	twice   []string
}

type placeOnLink struct{ link, addr string }

// release is where one has its programs and its chart.
type release struct{ node, cluster, chart string }

func thisRelease() release {
	return release{Root() + "/.tools/test", Root() + "/bin", Root() + "/deploy/chart"}
}

func lastRelease() release {
	dir := Root() + "/.tools/last-release"
	return release{dir + "/bin", dir + "/bin", dir + "/deploy/chart"}
}

// chosenRelease is the last one if E2E_LAST_RELEASE is set, to see which cases fail there.
func chosenRelease() release {
	if os.Getenv("E2E_LAST_RELEASE") != "" {
		return lastRelease()
	}
	return thisRelease()
}

func newLight(t testing.TB, r release) *light {
	l := &light{cluster: newAPIServer(t), switches: map[string]netlink.Link{}, hosts: map[string]*host{}, holders: map[placeOnLink]*workload{}}
	for _, name := range []string{"eth1", "eth2"} {
		l.switches[name] = newSwitch(t, "switch-"+name)
		plug(l.machine, name, l.switches[name])
		l.sh("ip link set " + name + " up")
	}
	trusted := x509.NewCertPool()
	trusted.AppendCertsFromPEM([]byte(readFile(t, l.dir+"/kube/certs/apiserver.crt")))
	l.client = &http.Client{Timeout: 10 * time.Second, Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: trusted}}}
	l.token, _, _ = strings.Cut(readFile(t, l.dir+"/kube/tokens.csv"), ",")
	l.addAccount("default")
	l.addAccount("kube-system")
	l.install(r)
	l.startMonitor()
	t.Cleanup(func() {
		Equal(t, "addresses that were on two pods", strings.Join(l.twice, "\n"), "")
		l.checkRights()
	})
	return l
}

var forbidden = regexp.MustCompile(`.*is forbidden.*`)

func (l *light) monitorLog() string { return readFile(l.t, l.dir+"/monitor.log") }

func (l *light) checkRights() {
	Equal(l.t, "a right that the monitor has lacked", forbidden.FindString(l.monitorLog()[l.logChecked:]), "")
}

// install applies a release's chart. With no controllers, its DaemonSet and its Deployment start nothing.
func (l *light) install(r release) {
	l.release = r
	l.sh("helm template ipam " + r.chart + ` -n kube-system --set mode=collect,sharedRanges.enabled=true |
		kubectl apply --server-side --force-conflicts -f -; kubectl wait --for condition=established crds --all`)
}

// kubeconfig is that of a service account in a pod on a node.
func (l *light) kubeconfig(account, node string) string {
	return fmt.Sprintf(`{"apiVersion":"v1","kind":"Config","current-context":"a","contexts":[{"name":"a","context":{"cluster":"a","user":"a"}}],
		"clusters":[{"name":"a","cluster":{"server":"https://%s","certificate-authority":%q}}],
		"users":[{"name":"a","user":{"token":%q,"as":"system:serviceaccount:kube-system:%s","as-user-extra":{"authentication.kubernetes.io/node-name":[%q]}}}]}`,
		clusterIP, l.dir+"/kube/certs/apiserver.crt", l.token, account, node)
}

func (l *light) startMonitor() {
	l.write(l.dir+"/monitor.kubeconfig", l.kubeconfig("ipam-monitor", "none"))
	l.monitor = l.daemon("monitor", l.release.cluster+"/ipam-monitor --shared-ranges --kubeconfig $NODE/monitor.kubeconfig --metrics-bind-address :10383")
}

// stopMonitor lets it give up its Lease, so that the next need not wait.
func (l *light) stopMonitor() { l.stop(l.monitor) }

// stop returns once a process has ended by itself after SIGTERM.
func (m *machine) stop(pid string) {
	m.t.Helper()
	m.sh("kill " + pid + " 2>/dev/null || true; while [ -e /proc/" + pid + "/ns/net ]; do sleep 0.02; done")
}

func (l *light) restartMonitor() { l.stopMonitor(); l.startMonitor() }

// keepMonitorRunning is what its Deployment would do after it has lost its Lease.
func (l *light) keepMonitorRunning() {
	if _, err := l.try("test -e /proc/" + l.monitor + "/ns/net"); err != nil {
		l.startMonitor()
	}
}

// request makes one as the admin. It fails for any status but success.
func (l *light) request(method, path, body string) (string, error) {
	request, err := http.NewRequest(method, "https://"+apiAddress+":6443"+path, strings.NewReader(body))
	if err != nil {
		return "", err
	}
	request.Header.Set("Authorization", "Bearer "+l.token)
	request.Header.Set("Content-Type", cmp.Or(map[string]string{"PATCH": "application/merge-patch+json"}[method], "application/json"))
	response, err := l.client.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if response.StatusCode >= http.StatusMultipleChoices {
		err = fmt.Errorf("%s %s: %s", method, path, text)
	}
	return string(text), err
}

func (l *light) must(method, path, body string) string {
	l.t.Helper()
	text, err := l.request(method, path, body)
	Must(l.t, err)
	return text
}

func uidIn(object string) string {
	var parsed struct{ Metadata struct{ UID string } }
	_ = json.Unmarshal([]byte(object), &parsed) // an error has none
	return parsed.Metadata.UID
}

const ours = "/apis/ipam-local.dev/v1alpha1/"

// awaitIn reads a path until it has all the texts. awaitGone reads it until it has none.
func (l *light) awaitIn(path string, texts ...string) { l.t.Helper(); l.awaitTexts(path, texts, true) }

func (l *light) awaitGone(path string, texts ...string) {
	l.t.Helper()
	l.awaitTexts(path, texts, false)
}

func (l *light) awaitTexts(path string, texts []string, areWanted bool) {
	l.t.Helper()
	eventually(l.t, path, func() error {
		time.Sleep(100 * time.Millisecond)
		got, err := l.request("GET", path, "")
		for _, text := range texts {
			if err == nil && strings.Contains(got, text) != areWanted {
				return fmt.Errorf("%q should be there: %v; got %s", text, areWanted, withoutManagers.ReplaceAllString(got, ""))
			}
		}
		return err
	})
}

var withoutManagers = regexp.MustCompile(`"managedFields":\[.*?"time":"[^"]*"\}\]`)

func leasesOf(name string) string { return ours + "ipamleases?fieldSelector=spec.range=" + name }
func leasesOn(node string) string { return ours + "ipamleases?fieldSelector=spec.node=" + node }

// addAccount is what the controller manager does for each namespace.
func (l *light) addAccount(namespace string) {
	eventually(l.t, "the namespace "+namespace, func() error {
		_, err := l.request("POST", "/api/v1/namespaces/"+namespace+"/serviceaccounts", `{"metadata":{"name":"default"}}`)
		return err
	})
}

func (l *light) addNamespace(name, labels string) {
	l.must("POST", "/api/v1/namespaces", `{"metadata":{"name":"`+name+`","labels":{`+labels+`}}}`)
	l.addAccount(name)
}

func applyRange(name, spec string) string {
	return `kubectl apply -f - <<<'{"apiVersion":"ipam-local.dev/v1alpha1","kind":"IPAMRange","metadata":{"name":"` + name + `"},"spec":{` + spec + `}}'`
}

// makeRange returns once the monitor has read it.
func (l *light) makeRange(name, spec string) {
	l.t.Helper()
	l.sh(applyRange(name, spec))
	eventually(l.t, "the range "+name, func() error {
		var r struct {
			Metadata struct{ Generation int }
			Status   struct{ ObservedGeneration int }
		}
		text, err := l.request("GET", ours+"ipamranges/"+name, "")
		if json.Unmarshal([]byte(text), &r) != nil || r.Metadata.Generation != r.Status.ObservedGeneration || strings.Contains(text, "ReadingPods") {
			return fmt.Errorf("got %s (%w)", text, err)
		}
		return nil
	})
}

// awaitRow takes a pattern for the columns of kubectl get -o wide that follow NAME.
func (l *light) awaitRow(name, pattern string) {
	l.t.Helper()
	l.await("sleep 0.2; kubectl get ipamrange -o wide " + name + " | tee /dev/stderr | grep -E '^" + name + " +" + pattern + "'")
}

// first returns the spec of a range that has the first addresses of 10.N.0.0/24.
func first(count, n int) string {
	return fmt.Sprintf(`"ranges":[[{"subnet":"10.%[2]d.0.0/24","rangeEnd":"10.%[2]d.0.%[1]d","gateway":"none"}]]`, count, n)
}

// ipam runs kubectl ipam, and returns all that it prints and its exit status. With no kubelet, it can ask no agent.
func (l *light) ipam(args string) string {
	return Run(l.t, l.command("sh", "-c", l.release.cluster+"/kubectl-ipam --timeout 1s "+args)).String()
}

func (l *light) metrics() string { return l.sh("busybox wget -qO- http://127.0.0.1:10383/metrics") }

func (l *light) saveEtcd() {
	l.sh("cd $NODE/kube; rm -rf saved; kill -STOP $(cat etcd.pid); cp -a etcd saved; kill -CONT $(cat etcd.pid)")
}

// restartAPIServer runs a script in etcd's parent directory while both are down.
func (l *light) restartAPIServer(meanwhile string) {
	l.checkRights()
	l.kill("$(cat $NODE/kube/{etcd,kube-apiserver}.pid)")
	l.sh(`cd $NODE/kube; ` + meanwhile + `; "$TESTBED_ROOT"/e2e/kube.sh api-server ` + apiAddress)
	l.logChecked = len(l.monitorLog()) // an API server refuses everyone until it has read the roles
	l.keepMonitorRunning()
}

func (l *light) restoreEtcd() { l.restartAPIServer("rm -r etcd; cp -a saved etcd") }
