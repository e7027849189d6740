package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gorilla/websocket"

	"github.com/ipamlocal/ipam-local/internal/advice"
)

// cluster is an API server with simulated nodes, since hundreds of real ones do not fit on
// one machine. The end-to-end tests run the plugin against three real ones.
type cluster struct {
	url            string
	running, peak  atomic.Int32
	lastQueryWords atomic.Pointer[[]string]
}

// newCluster has the nodes n0 and up. answer returns what ipam-gc prints on one, or ""
// if it cannot be reached. The last node has no agent if lastHasNoAgent is set.
func newCluster(t testing.TB, nodes int, lastHasNoAgent bool, answer func(node int, command []string) string) *cluster {
	c, mux := new(cluster), http.NewServeMux()
	list := func(kind, version string, count int, item string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			items := make([]string, count)
			for i := range items {
				items[i] = fmt.Sprintf(item, i)
			}
			w.Header().Set("Content-Type", "application/json")
			fmt.Fprintf(w, `{"kind":%q,"apiVersion":%q,"items":[%s]}`, kind, version, strings.Join(items, ","))
		}
	}
	agents := nodes
	if lastHasNoAgent {
		agents--
	}
	mux.HandleFunc("/api/v1/nodes", func(w http.ResponseWriter, r *http.Request) {
		kind, version := "NodeList", "v1"
		if strings.Contains(r.Header.Get("Accept"), "PartialObjectMetadata") {
			kind, version = "PartialObjectMetadataList", "meta.k8s.io/v1"
		}
		list(kind, version, nodes, `{"metadata":{"name":"n%d"}}`)(w, r)
	})
	mux.Handle("/api/v1/namespaces/kube-system/pods", list("PodList", "v1", agents, `{"metadata":{"name":"%[1]d"},"spec":{"nodeName":"n%[1]d"},"status":{"phase":"Running"}}`))
	mux.HandleFunc("/api/v1/namespaces/kube-system/pods/{pod}/exec", func(w http.ResponseWriter, r *http.Request) {
		var node int
		_, _ = fmt.Sscan(r.PathValue("pod"), &node)
		command, now := r.URL.Query()["command"], c.running.Add(1)
		for peak := c.peak.Load(); now > peak && !c.peak.CompareAndSwap(peak, now); peak = c.peak.Load() {
		}
		c.lastQueryWords.Store(&command)
		text := answer(node, command)
		if c.running.Add(-1); text == "" {
			http.Error(w, "no route to host", http.StatusInternalServerError)
			return
		}
		if conn, err := (&websocket.Upgrader{Subprotocols: []string{"v5.channel.k8s.io"}}).Upgrade(w, r, nil); err == nil {
			defer conn.Close()
			_ = conn.WriteMessage(websocket.BinaryMessage, []byte("\x01"+text))
			_ = conn.WriteMessage(websocket.BinaryMessage, []byte("\x03"+`{"status":"Success"}`))
			_ = conn.WriteMessage(websocket.CloseMessage, websocket.FormatCloseMessage(websocket.CloseNormalClosure, ""))
		}
	})
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	c.url = server.URL
	return c
}

func (c *cluster) run(args ...string) string {
	var out strings.Builder
	status := run(append([]string{"--kubeconfig", os.DevNull, "--server", c.url}, args...), nil, &out, &out)
	return fmt.Sprintf("%sexit %d", out.String(), status)
}

func status(node int, more string) string {
	return fmt.Sprintf(`{"errors":[],"plugin":{"hostLocal":{"plugin":"host-local","version":"v1"}},"networks":[{"network":"pods","outside":{"leaked":0},"verdicts":{"leaked":%[1]d},
		"rangeSets":[{"ranges":["10.%[2]d.%[3]d.1-10.%[2]d.%[3]d.254"],"capacity":"10","used":%[1]d}]}%[4]s]}`, node%10, node/256, node%256, more)
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Fatalf("want %q in:\n%s", part, text)
		}
	}
}

func TestNodesThatFailHideNoOther(t *testing.T) {
	c := newCluster(t, 6, true, func(node int, _ []string) string {
		switch node {
		case 0:
			return ""
		case 1:
			time.Sleep(3 * time.Second)
		case 2:
			return `{"errors":["the runtime is \u001b[2Jdown"]}`
		}
		return status(node, "")
	})
	contains(t, c.run("status", "--timeout=2s"), `NODE  NETWORK  USAGE  USED  COOLING  CAPACITY  LEAKED  CONFLICTS  PLUGIN
n4    pods     40%    4     0        10        4       0          host-local v1
n3    pods     30%`, "node n0: it cannot be reached", "node n1: no answer within", `node n2: the runtime is \x1b[2Jdown`, "node n5: it has no agent", "exit 1")
	contains(t, c.run("status", "--node=n3", "-o", "json"), `"node": "n3"`, `"capacity": "10"`, "exit 0")
	contains(t, c.run("status", "--node=n9"), "node n9: there is no such node", "exit 1")
	contains(t, c.run("status", "-o", "yaml"), "want table or json", "exit 2")
}

// The connection's timer and the context's end at the same moment, and either may be the first.
func TestSlowNodeIsNeverCalledUnreachable(t *testing.T) {
	const nodes = 300
	c := newCluster(t, nodes, false, func(int, []string) string { <-t.Context().Done(); return "" })
	text := c.run("status", "--timeout=100ms", "--parallel=30")
	if got := strings.Count(text, "no answer within --timeout"); got != nodes {
		t.Fatalf("got %d nodes with no answer, want %d, in:\n%s", got, nodes, text)
	}
}

func TestOverlapsBetweenNodes(t *testing.T) {
	c := newCluster(t, 40, false, func(node int, command []string) string {
		time.Sleep(time.Millisecond)
		if slices.Contains(command, "check") {
			return `{"problems":[]}`
		}
		return status(node, `,{"network":"storage","outward":true,"rangeSets":[{"ranges":["192.168.0.1-192.168.0.254"],"capacity":"253","used":1}]},
			{"network":"unused","outward":true,"rangeSets":[{"ranges":["192.168.1.1-192.168.1.254"],"capacity":"253"}]},
			{"network":"inside","rangeSets":[{"ranges":["192.168.2.1-192.168.2.254"],"capacity":"253","used":1}]}`)
	})
	const overlap = "problem: the ranges of storage overlap in 192.168.0.1-192.168.0.254 on nodes n0, n1, n10, n11, n12 and 35 more"
	text := c.run("status", "--parallel=4")
	contains(t, text, overlap, "exit 0")
	if strings.Count(text, "problem") != 1 || c.peak.Load() > 4 {
		t.Fatal(c.peak.Load(), " calls at once: ", text)
	}
	contains(t, c.run("check"), overlap, "40 of 40 nodes are in order", "exit 1")
}

func TestWhatTheNodesAreAsked(t *testing.T) {
	t.Setenv("TZ", "UTC")
	c := newCluster(t, 1, false, func(int, []string) string { return `{"notes":["the log is short"]}` })
	for line, want := range map[string]string{
		"collect --dry-run --grace 0s": "--dry-run=true --grace=0s",
		"list --network a,b -- --help": "list --network=a,b -- --help",
		"history 10.0.0.2 --at 14:05":  "history --zone=UTC --at=14:05 -- 10.0.0.2",
	} {
		text := c.run(strings.Fields(line)...)
		if got := strings.Join(*c.lastQueryWords.Load(), " "); got != "ipam-gc --output=json "+want {
			t.Errorf("%s runs %s: %s", line, got, text)
		}
	}
	contains(t, c.run("history", "10.0.0.2"), "not every node can tell", "n0: the log is short")
}

// BenchmarkStatusIsLinear fails if a node costs over 1.5 times as much among 500 as among 50.
func BenchmarkStatusIsLinear(b *testing.B) {
	perNode := func(nodes int) float64 {
		c, best := newCluster(b, nodes, false, func(node int, _ []string) string { return status(node, "") }), time.Hour
		for range 5 {
			start := time.Now()
			if text := c.run("status"); !strings.HasSuffix(text, "exit 0") || strings.Count(text, "\n") != nodes+1 {
				b.Fatal(text)
			}
			best = min(best, time.Since(start))
		}
		b.ReportMetric(best.Seconds()*1000, fmt.Sprint("ms/", nodes, "-nodes"))
		return best.Seconds() / float64(nodes)
	}
	ratio := perNode(500) / perNode(50)
	if b.ReportMetric(ratio, "ratio-per-node"); ratio > 1.5 {
		b.Fatal("it is not linear: ", ratio)
	}
}

func TestOneProblemOnManyNodesIsOneLine(t *testing.T) {
	c := newCluster(t, 500, false, func(node int, command []string) string {
		if slices.Contains(command, "status") {
			return status(node, "")
		}
		return fmt.Sprintf(`{"problems":[{"code":"bridge-address","file":"a.conflist","message":"cni0 has 10.0.%d.1","remedy":"mend it"}]}`, node)
	})
	text := c.run("check")
	if contains(t, text, "problem: 500 nodes (n0, n1, ", "[bridge-address]", "0 of 500", "exit 1"); strings.Count(text, "\n") != 3 {
		t.Fatal(text)
	}
	contains(t, c.run("check", "--node=n1", "--ignore=bridge-address"), "1 of 1 nodes are in order", "exit 0")
}

func TestReleaseNeedsANode(t *testing.T) {
	c := newCluster(t, 2, false, func(int, []string) string { return "{}" })
	contains(t, c.run("release", "10.0.0.2"), "needs --node", "exit 2")
	contains(t, c.run("release", "10.0.0.2", "--node=n1", "--dry-run"), "exit 0")
	contains(t, strings.Join(*c.lastQueryWords.Load(), " "), "release --dry-run=true -- 10.0.0.2")
}

func TestEachDocumentedFlagExists(t *testing.T) {
	page := func(name string) string {
		text, err := os.ReadFile("../../../docs/" + name + ".md")
		if err != nil {
			t.Fatal(err)
		}
		return string(text)
	}
	var help string
	for _, command := range []string{"status", "check", "list", "history", "collect", "release", "mend", "wait", "fence", "adopt"} {
		help += new(cluster).run(command, "--help")
	}
	_, section, _ := strings.Cut(page("kubernetes"), "\n## kubectl ipam\n")
	section, _, _ = strings.Cut(section, "\n## ")
	_, afterHelm, _ := strings.Cut(page("shared-ranges"), "\n## ")
	section += afterHelm + page("whereabouts")
	flags := regexp.MustCompile(`--[a-z-]{4,}`).FindAllString(strings.ReplaceAll(section, "---", ""), -1)
	if len(flags) < 5 {
		t.Fatalf("got the flags %v, want five or more", flags)
	}
	contains(t, help, flags...)
}

func TestAdviceOnAClonedDiskWorksAsPrinted(t *testing.T) {
	c := newCluster(t, 1, false, func(int, []string) string { return `{"errors":[]}` })
	_, command, _ := strings.Cut(advice.Reader{Node: "n0"}.ReleaseMachine("other"), "kubectl ipam ")
	contains(t, c.run(strings.Fields(command)...), "exit 0")
	contains(t, strings.Join(*c.lastQueryWords.Load(), " "), "release", "--machine=other")
}
