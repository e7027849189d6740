package agent

import (
	"math/big"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/output"
)

func TestProblemsAgreeWithTheFreshCount(t *testing.T) {
	a := &Agent{found: Findings{WhileFull: map[string][]output.Problem{"/data/net": {{Code: "leaked"}}}}}
	for name, c := range map[string]struct {
		wasFull             bool
		used, cooling, free int
		want                output.Code
	}{
		"still full":          {wasFull: true, used: 5, want: "leaked"},
		"no longer full":      {wasFull: true, used: 1, free: 4},
		"newly full":          {used: 5, want: "full"},
		"the rest is cooling": {used: 3, cooling: 2, want: "full"},
		"a pinned address":    {used: 1},
	} {
		w := Watched{DataDir: "/data", Network: "net", WasFull: c.wasFull}
		w.Ranges.Cooldown = time.Minute
		set := node.SetUsage{Count: node.Count{Used: c.used}, Capacity: big.NewInt(5), Cooling: c.cooling, Free: big.NewInt(int64(c.free))}
		set.Ranges = []iprange.Range{{Subnet: netip.MustParsePrefix("10.0.0.0/29")}}
		var got output.Code
		for _, p := range a.fullness(w, node.Usage{Sets: []node.SetUsage{set}}) {
			got += p.Code
		}
		if got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestStoreHasTheNodesBootID(t *testing.T) {
	got := clockOfBoot("of-the-node")().Boot
	if got != "of-the-node" {
		t.Errorf("got the boot ID %q, want the node's", got)
	}
}

func TestRunThatDidNotFinishIsAProblem(t *testing.T) {
	a := new(Agent)
	for _, reported := range []bool{true, false, true} {
		a.note(Outcome{}, reported, time.Now())
		state := string(a.recount().state)
		if strings.Contains(state, "out of date") == reported {
			t.Errorf("after a run that reported: %v, got %s", reported, state)
		}
	}
}
