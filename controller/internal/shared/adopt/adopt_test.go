package adopt

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/cluster/pools"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/internal/lease"
	"github.com/ipamlocal/ipam-local/internal/whereabouts"
)

func define(name, config string) *foreign.Definition {
	d := new(foreign.Definition)
	d.Namespace, d.Name, d.Spec.Config = "default", name, config
	return d
}

func macvlan(ipam string) string {
	return `{"cniVersion":"0.3.1","type":"macvlan","master":"eth1","ipam":{` + ipam + `}}`
}

func theirs(keys string) string { return macvlan(`"type":"whereabouts",` + keys) }

// planOf adopts the first definition.
func planOf(f facts) (*plan, error) {
	first, err := readNetwork(f.definitions[0])
	if err != nil {
		return nil, err
	}
	return Adoption{}.plan(f, first)
}

func describe(f facts) string {
	p, err := planOf(f)
	if err != nil {
		return "error: " + err.Error()
	}
	text := p.object.Name + " " + specText(p) + "\n" + strings.Join(p.notes, "\n")
	for _, d := range p.edits() {
		text += "\n" + d.Name + ": " + d.Spec.Config
	}
	return text
}

func specText(p *plan) string {
	text, _ := json.Marshal(p.object.Spec)
	return string(text)
}

func (p *plan) censusOf(pods []*foreign.Pod) census {
	c := p.newCensus()
	for _, pod := range pods {
		c.addPod(pod)
	}
	return c
}

func want(t *testing.T, got string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(got, part) {
			t.Errorf("got:\n%s\nwant in it: %s", got, part)
		}
	}
}

func TestTranslation(t *testing.T) {
	const edited = `"master":"eth1","ipam":{"type": "ipam-local", "sharedRange": "storage"`
	for config, parts := range map[string][]string{
		theirs(`"range":"10.0.0.77/24"`): {
			`{"ranges":[[{"subnet":"10.0.0.0/24","gateway":"none"}]],"whereabouts":{"namespace":"kube-system","networkName":""}}`, edited + "}}",
		},
		theirs(`"range":"10.0.0.5-10.0.0.9/24","range_start":"10.0.0.1"`):                    {`"rangeStart":"10.0.0.5","rangeEnd":"10.0.0.9"`},
		theirs(`"range":"10.0.0.0/24","range_start":"10.0.1.5","range_end":"10.0.0.255"`):    {`{"subnet":"10.0.0.0/24","gateway"`},
		theirs(`"RANGE":"10.0.0.0/24","exclude":["10.0.0.9/30","10.0.0.1","10.9.0.0/16"]`):   {`["10.0.0.8/30","10.0.0.1/32"]`, "left out the exclude 10.9.0.0/16"},
		theirs(`"range":"10.0.0.0/24","routes":[{"dst": "0.0.0.0/0"}],"network_name":"a"`):   {edited + `, "routes": [{"dst":"0.0.0.0/0"}]}`, `"networkName":"a"`},
		theirs(`"range":"10.0.0.0/24","log_level":"debug","rangeStart":"10.0.0.9","dns":{}`): {"how whereabouts works: log_level", "ignores them there: rangestart"},
		theirs(`"ipRanges":[{"range":"10.0.0.0/24"},{"range":"fd00::/64"},{"range":"fd01::/120"}],"gateway":"10.0.0.254"`): {
			`[[{"subnet":"10.0.0.0/24","gateway":"10.0.0.254"}],[{"subnet":"fd00::/64","gateway":"none"}],[{"subnet":"fd01::/120","rangeEnd":"fd01::fe"`,
			"of the other family",
		},
		`{"cniVersion":"0.3.1","plugins":[{"type":"bridge","isGateway":true,"ipam":{"type":"whereabouts","range":"10.0.0.0/24"}},{"type":"tuning"}]}`: {
			`"gateway":"10.0.0.1"`, "bridge takes that address", `"sharedRange": "storage"}},{"type":"tuning"}]}`,
		},
		macvlan(`"type":"host-local","subnet":"10.0.0.0/24","rangeEnd":"10.0.0.9","dataDir":"/run/x","exclude":["10.0.0.4"]`): {
			`{"ranges":[[{"subnet":"10.0.0.0/24","rangeEnd":"10.0.0.9"}]],"exclude":["10.0.0.4"]}`, edited + `, "dataDir": "/run/x"}`,
		},

		theirs(`"range":"10.0.0.0/24","addresses":[{}],"dns":{"domain":"a"},"node_slice_size":"/28"`): {
			"error", "ipam.addresses has no equal", "ipam.dns has no equal", "ipam.node_slice_size has no equal",
		},
		theirs(`"range":"10.0.0.0/24","etcd_host":"a"`):                                          {"error", "ipam.etcd_host"},
		theirs(`"gateway":"10.0.0.1"`):                                                           {"error: ipam has no range"},
		theirs(`"range":"10.0.0.0"`):                                                             {`error: ipam.range is "10.0.0.0"`},
		theirs(`"ipRanges":[{"range":"10.0.0.0/24","range_end":7}]`):                             {"error: ipam.ipRanges[0].range_end is 7"},
		theirs(`"range":"10.0.0.0/24","ipRanges":[{"range":"10.0.0.0/25"}]`):                     {"error", "overlaps"},
		`{"type":"ptp","ipam":{"type":"whereabouts","range":"10.0.0.0/24"}}`:                     {"error", "ptp needs a gateway"},
		`{"plugins":[` + theirs(`"range":"10.0.0.0/24"`) + "," + macvlan(`"type":"dhcp"`) + `]}`: {"error", "2 networks"},
		macvlan(`"type":"host-local","subnet":"usePodCidr"`):                                     {"error", "its own ranges"},
		macvlan(`"type":"static"`):                                                               {"error", `"static"`},
		macvlan(``):                                                                              {"error", "no IPAM"},
		`{"type":"macvlan",}`:                                                                    {"error", "not JSON"},
		"":                                                                                       {"error", "no spec.config"},
	} {
		want(t, config+"\n"+describe(facts{definitions: []*foreign.Definition{define("storage", config)}}), parts...)
	}
}

func TestFlatFileFillsInWhatIsLeftOut(t *testing.T) {
	flatFile, _ := whereabouts.Read([]byte(`{"gateway":"10.0.0.254","network_name":"flat","kubernetes":{"kubeconfig":"/a"}}`))
	f := facts{definitions: []*foreign.Definition{define("a.b", theirs(`"range":"10.0.0.0/24","network_name":"own"`))}, flatFile: flatFile, installedIn: "net"}
	want(t, describe(f), "a-b {", `"gateway":"10.0.0.254"`, `{"namespace":"net","networkName":"own"}`, "works: kubernetes")
}

func TestDefinitionsThatShareTheRange(t *testing.T) {
	kept := define("kept", theirs(`"range":"10.0.0.0/24"`))
	kept.OwnerReferences = []metav1.OwnerReference{{Kind: "SriovNetwork", Name: "s"}}
	got := describe(facts{definitions: []*foreign.Definition{
		define("storage", theirs(`"range":"10.0.0.0/24"`)), define("same", theirs(`"range":"10.0.0.1-10.0.0.254/24"`)), kept,
		define("half", theirs(`"range":"10.0.0.0/25"`)), define("vlan", theirs(`"range":"10.0.0.0/24","network_name":"vlan"`)),
		define("apart", theirs(`"range":"10.1.0.0/24"`)), define("broken", "{"),
	}})
	want(t, got, "default/same has the same range, and is adopted", "\nsame: {", "default/half shares addresses with it, and is not adopted",
		"the SriovNetwork s would put it back", "default/vlan has some of the same addresses on another link", `"link":"default"`, "set spec.fenceDeletedNodes")
	if strings.Count(got, "sharedRange") != 2 || strings.Contains(got, "default/apart") {
		t.Errorf("got:\n%s\nwant two definitions edited", got)
	}
}

func TestAdoptionCanBeRepeatedAndUndone(t *testing.T) {
	config := "{\n  \"type\": \"macvlan\",\n  \"ipam\": {\n    \"type\": \"whereabouts\", \"range\": \"10.0.0.0/24\"\n  }\n}\n"
	p, err := planOf(facts{definitions: []*foreign.Definition{define("storage", config)}})
	if err != nil {
		t.Fatal(err)
	}
	p.object.UID = "exists"
	adopted := p.edits()[0]
	again, err := planOf(facts{definitions: []*foreign.Definition{adopted}, ranges: []*v1alpha1.IPAMRange{p.object}})
	if err != nil || len(again.edits()) > 0 || again.object.UID == "" || again.isChanged {
		t.Fatalf("a second run plans %+v (%v), want nothing", again, err)
	}
	n, _ := readNetwork(adopted)
	if undone := n.edited(n.before.IPAM(), ""); undone.Spec.Config != config || len(undone.Annotations) > 0 {
		t.Fatalf("got %+v back, want the config %s", undone, config)
	}
	other := facts{definitions: []*foreign.Definition{define("storage", theirs(`"range":"10.1.0.0/24"`))}, ranges: []*v1alpha1.IPAMRange{p.object}}
	want(t, describe(other), "exists, with other addresses")
}

func podWith(name, node, address string) *foreign.Pod {
	pod := new(foreign.Pod)
	pod.Namespace, pod.Name, pod.Spec.NodeName = "default", name, node
	pod.Annotations = map[string]string{
		foreign.NetworkStatusAnnotation: `[{"name":"cbr0","ips":["10.0.0.200"]},{"name":"default/storage","interface":"net1","ips":["` + address + `"]}]`,
	}
	return pod
}

func poolWith(cidr string, pods map[string]string) *pools.Pool {
	pool := new(foreign.IPPool)
	pool.Namespace, pool.Name, pool.Spec.Range = "network", whereabouts.PoolName("", cidr), cidr
	pool.Spec.Allocations = map[string]foreign.Allocation{}
	for offset, pod := range pods {
		pool.Spec.Allocations[offset] = foreign.Allocation{ID: "sandbox", Pod: "default/" + pod}
	}
	return pools.Parse(pool)
}

func TestDuplicatesAndUnrecordedAddresses(t *testing.T) {
	f := facts{definitions: []*foreign.Definition{define("storage", theirs(`"range":"10.0.0.0/24"`))}}
	f.pools = []*pools.Pool{poolWith("10.0.0.0/24", map[string]string{"1": "db-0", "2": "b", "9": "gone"})}
	p, _ := planOf(f)
	ended := podWith("ended", "n1", "10.0.0.1")
	ended.Status.Phase = "Succeeded"
	c := p.censusOf([]*foreign.Pod{podWith("db-0", "n1", "10.0.0.1"), podWith("b", "n1", "10.0.0.2"), podWith("c", "n2", "10.0.0.2"), ended})
	want(t, specText(p)+strings.Join(c.findings(f), "\n"), `"namespace":"network"`, "unrecorded: 10.0.0.2 is on default/c",
		"duplicate: 10.0.0.2 is on default/b on n1 and default/c on n2", "2 of the addresses, with 1 duplicate and 1 unrecorded; whereabouts has 1 more")
}

func TestTextStaysTextInYAML(t *testing.T) {
	d := define("storage", `{"type":"macvlan","note":"a: b\n---\n- {{ c }}","ipam":{"type":"whereabouts","range":"10.0.0.0/24","network_name":"no"}}`+"\r\n")
	d.Labels = map[string]string{"on": "1e3"}
	p, _ := planOf(facts{definitions: []*foreign.Definition{d}})
	var out strings.Builder
	a := Adoption{DryRun: &out}
	a.Fleet.API = kubernetes.NewForConfigOrDie(new(rest.Config)) // it makes no request
	if err := a.print(p.object, p.edits()); err != nil {
		t.Fatal(err)
	}
	documents := strings.Split(out.String(), "\n---\n")
	var back foreign.Definition
	text, err := yaml.YAMLToJSON([]byte(documents[len(documents)-1]))
	if err != nil || json.Unmarshal(text, &back) != nil || back.Spec.Config != p.edits()[0].Spec.Config || back.Labels["on"] != "1e3" {
		t.Fatalf("got %+v (%v) back from:\n%s", back, err, &out)
	}
	want(t, documents[0], `networkName: "no"`, "kind: IPAMRange")
}

// BenchmarkDryRun measures all that follows the lists. A cost that is linear grows ten times.
func BenchmarkDryRun(b *testing.B) {
	measure := func(count int) time.Duration {
		var pods []*foreign.Pod
		entries := map[string]string{}
		for i, addr := 1, netip.MustParseAddr("10.0.0.1"); i <= count; i, addr = i+1, addr.Next() {
			entries[fmt.Sprint(i)] = fmt.Sprint("pod-", i)
			pods = append(pods, podWith(fmt.Sprint("pod-", i), "n1", addr.String()))
		}
		best := time.Hour
		for range 20 {
			start := time.Now()
			f := facts{definitions: []*foreign.Definition{define("storage", theirs(`"range":"10.0.0.0/16"`))}, pools: []*pools.Pool{poolWith("10.0.0.0/16", entries)}}
			p, _ := planOf(f)
			c := p.censusOf(pods)
			if lines := c.findings(f); len(lines) != 1 || len(c.holders) != count {
				b.Fatal(lines[0])
			}
			best = min(best, time.Since(start))
		}
		return best
	}
	few, many := measure(800), measure(8000)
	b.ReportMetric(float64(many.Nanoseconds()), "ns/op")
	b.ReportMetric(many.Seconds()/few.Seconds(), "growth")
	if many > 15*few {
		b.Errorf("missed: ten times the allocations take %.1f times as long", many.Seconds()/few.Seconds())
	}
}

func TestLeaserMustSeeTheDataDirectory(t *testing.T) {
	pod := new(corev1.Pod)
	pod.Spec.Containers = []corev1.Container{{Name: "leaser", VolumeMounts: []corev1.VolumeMount{{MountPath: "/var/lib/cni/networks"}}}}
	for config, hidden := range map[string]string{
		theirs(`"range":"10.0.0.0/24"`):                                          "",
		macvlan(`"type":"host-local","subnet":"10.0.0.0/24"`):                    "",
		macvlan(`"type":"host-local","subnet":"10.0.0.0/24","dataDir":"/run/x"`): "/run/x",
	} {
		p, err := planOf(facts{definitions: []*foreign.Definition{define("storage", config)}})
		if err != nil {
			t.Fatal(err)
		}
		want(t, "["+p.dataDirHiddenFrom(pod)+"]", "["+hidden+"]")
	}
}

func TestAddressThatAnotherNodeHasLeasedIsNamed(t *testing.T) {
	addr := netip.MustParseAddr("10.0.0.2")
	c := census{holders: map[netip.Addr][]holder{addr: {{lease.Pod{Namespace: "default", Name: "old"}, "b"}}}}
	for node, clashes := range map[string]string{"a": "[10.0.0.2 is on default/old, and is leased to node a; delete that pod]", "b": "[]"} {
		spec := v1alpha1.LeaseSpec{Key: v1alpha1.KeyOf("r", addr), Holder: v1alpha1.Holder{Node: node}}
		c.leases = map[netip.Addr]*v1alpha1.IPAMLease{addr: {Spec: spec}}
		want(t, fmt.Sprint(c.clashes()), clashes)
	}
}

func TestAddressesThatPodsAskedForStayTheirs(t *testing.T) {
	p, _ := planOf(facts{definitions: []*foreign.Definition{define("storage", theirs(`"range":"10.0.0.10-10.0.0.20/24"`))}})
	entries, lines := p.censusOf([]*foreign.Pod{podWith("near", "n1", "10.0.0.5"), podWith("far", "n1", "10.7.0.5")}).requested()
	want(t, fmt.Sprint(entries, lines), "[10.0.0.5] ", "default/near has 10.0.0.5", "outside: default/far has 10.7.0.5")
}

func TestExcludedAddressThatAPodHasAskedForStaysItsOwn(t *testing.T) {
	p, _ := planOf(facts{definitions: []*foreign.Definition{define("storage", theirs(`"range":"10.0.0.0/24","exclude":["10.0.0.8/30","10.0.0.1"]`))}})
	pods := []*foreign.Pod{podWith("fixed", "n1", "10.0.0.9")}
	addrs, _ := p.censusOf(pods).requested()
	want(t, fmt.Sprint(p.giveOnRequest(addrs), specText(p)), "10.0.0.8/30, so that moves", `"exclude":["10.0.0.1/32"]`)
	if c := p.censusOf(pods); len(c.outside) > 0 || c.r.GivesInTurn(addrs[0].Next()) {
		t.Errorf("got %s, want that it gives the excluded addresses only on request", specText(p))
	}
}

func TestRangeNamesItsLinkOnlyBesideAnotherNetworkName(t *testing.T) {
	own := macvlan(`"type":"host-local","subnet":"10.0.0.0/24"`)
	for pair, link := range map[[2]string]string{
		{own, strings.Replace(own, "eth1", "eth2", 1)}:                                          "",
		{theirs(`"range":"10.0.0.0/24","network_name":"red"`), theirs(`"range":"10.0.0.0/24"`)}: "red",
		{own, theirs(`"range":"10.0.0.0/24"`)}:                                                  "",
	} {
		p, err := planOf(facts{definitions: []*foreign.Definition{define("a", pair[0]), define("b", pair[1])}})
		if err != nil || p.object.Spec.Link != link {
			t.Errorf("%s: got %+v (%v), want the link %q", pair, p, err, link)
		}
	}
}
