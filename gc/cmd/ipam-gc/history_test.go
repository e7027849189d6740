package main_test

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// story returns each holding as "pod:endedBy", with a ~ if its end is approximate.
func story(t *testing.T, n Network, args ...string) string {
	t.Helper()
	var doc struct {
		Holdings []struct {
			Pod         struct{ Name string }
			Owner       string
			EndedBy     string
			Approximate bool
		}
	}
	out := Run(t, n.Collector(append([]string{"history", "-o", "json", "--runtime-endpoint=/run/none.sock"}, args...)...))
	Equal(t, out.String(), out.Status, 0)
	Must(t, json.Unmarshal([]byte(out.Stdout), &doc))
	var words []string
	for _, h := range doc.Holdings {
		words = append(words, cmp.Or(h.Pod.Name, h.Owner[:4])+":"+h.EndedBy+map[bool]string{true: "~"}[h.Approximate])
	}
	return strings.Join(words, " ")
}

// moment returns a time that lies well between what came before and what comes next.
func moment() string {
	time.Sleep(15 * time.Millisecond)
	defer time.Sleep(15 * time.Millisecond)
	return "--at=" + time.Now().Format(time.RFC3339Nano)
}

func TestHistoryOfAnAddress(t *testing.T) {
	n := NewNetwork(t, `"subnet":"10.0.0.0/30","cooldown":0`)
	tooEarly := moment()
	n.Add(t, "deleted", nil)
	first := moment()
	n.Del(t, "deleted")
	between := moment()
	leak(t, n, "reclaimed")
	leak(t, n, "collected")
	Run(t, n.Collector("--no-runtime", now))
	leak(t, n, "disowned")
	n.Call(GC, "", nil).Must(t)
	NewBootID(t)
	leak(t, n, "released")
	Run(t, n.Collector("release", "10.0.0.2", "--no-runtime"))
	n.Add(t, "removed", nil)
	Must(t, os.Remove(n.Dir()+"/10.0.0.2"))
	running(t, n, "running")
	n.Call(Add, "refused", nil).Run(t)

	before := Fingerprint(t, n.DataDir)
	Equal(t, "all", story(t, n, "10.0.0.2"), "deleted:del reclaimed:reclaim collected:collector disowned:gc-verb released:admin removed:observed~ running:")
	Equal(t, "by pod", story(t, n, "default/re"), "reclaimed:reclaim released:admin removed:observed~")
	Equal(t, "by ID", story(t, n, ID("collected")[:8]), "collected:collector")
	Equal(t, "by another subnet", story(t, n, "10.1.0.0/16"), "")
	Equal(t, "at a time", story(t, n, "10.0.0.0/24", first), "deleted:del")
	Equal(t, "now", story(t, n, "--at=0s"), "running:")
	Equal(t, "since", strings.Fields(story(t, n, "--since="+strings.TrimPrefix(between, "--at=")))[0], "reclaimed:reclaim")
	history := func(args ...string) string { return Run(t, n.Collector(append(args, "--zone=Asia/Tokyo")...)).Stdout }
	Contains(t, history("history", "10.0.0.2", between), "nobody had 10.0.0.2 at 20", " JST", "default/deleted", "default/reclaimed", "reclaim in ADD", "its netns is gone")
	early := history("history", "10.0.0.2", tooEarly)
	Contains(t, early, "reaches back only to", "cannot tell")
	Equal(t, "says nobody", strings.Contains(early, "nobody"), false)
	Contains(t, history("history", "refused"), "refused ADDs:", "default/refused", "full")
	Equal(t, "the data directory", Fingerprint(t, n.DataDir), before)

	metrics := t.TempDir() + "/gc.prom"
	Run(t, n.Collector("--no-runtime", "--metrics-file", metrics))
	labels := regexp.MustCompile(`data_dir="[^"]*",network="net"`).ReplaceAllString(read(t, metrics), "")
	Contains(t, labels, "ipam_gc_plugin_reclaims_total{} 1\n", "ipam_gc_lost_dels_total{} 3\n", `ipam_gc_refused_adds_total{cause="full",} 1`, `{cause="cooling",} 0`)
	Contains(t, Run(t, n.Collector("status", "--no-runtime")).Stdout, "healed: 3 lost DELs so far, 1 of them reclaimed by the plugin", "refused ADDs so far: 1 full")
}

func TestHistoryDoesNotAnswerWhatItCannotKnow(t *testing.T) {
	n := NewNetwork(t, subnet)
	n.Add(t, "a", nil)
	history := func(args ...string) string {
		return Run(t, n.Collector(append([]string{"history"}, args...)...)).String()
	}
	for _, typo := range []string{"10.0.0.999", "10.0.0.0/33", "10.0.0", "fd00:::1"} {
		Contains(t, history(typo), "exit 2", typo+`" is not an address`)
	}
	Contains(t, history("--since=2999-01-01"), "exit 2", "in the future")
	Contains(t, history("--since=1h", "--at=1s"), "exit 2", "not both")
	Contains(t, history("10.99.0.6", "--at=3h"), "exit 0", "in none of this node's ranges")
}

func TestListShowsACoolingAddressThatIsSetAsideToo(t *testing.T) {
	n := NewNetwork(t, subnet+`,"sticky":"1h"`)
	n.Add(t, "web", nil)
	n.Del(t, "web")
	for _, state := range []string{"cooling", "set-aside"} {
		Contains(t, Run(t, n.Collector("list", state, "--no-runtime")).Stdout, "10.0.0.2  "+state, "default/web")
	}
}

func TestLostDELOfADualStackPodCountsOnce(t *testing.T) {
	n := NewNetwork(t, `"ranges":[[{"subnet":"10.0.0.0/30"}],[{"subnet":"fd00::/64"}]],"cooldown":0`)
	leak(t, n, "reclaimed")
	leak(t, n, "restarted")
	leak(t, n, "restarted")
	Run(t, n.Collector("--no-runtime", now))
	n.Add(t, "running", nil)
	Contains(t, Run(t, n.Collector("status", "--no-runtime")).Stdout, "healed: 3 lost DELs so far, 2 of them reclaimed by the plugin")
}

func TestTornLogLosesOnlyThatEvent(t *testing.T) {
	n := NewNetwork(t, `"subnet":"10.0.0.0/30","cooldown":0`)
	for _, pod := range []string{"a", "b", "c"} {
		n.Add(t, pod, nil)
		if log := n.SideDir() + "/history"; pod == "b" {
			Must(t, os.Truncate(log, int64(len(read(t, log))-20)))
		}
		n.Del(t, pod)
	}
	Equal(t, "holdings", story(t, n), "a:del b:del c:del")
}

func TestHistoryWhereHostLocalServes(t *testing.T) {
	n := NewNetwork(t, `"subnet":"10.0.0.0/30"`).Using(HostLocal)
	collect := func(pods ...Sandbox) {
		Equal(t, "status", Run(t, n.Collector(NewRuntime(t, pods...).Flag(), now)).Status, 0)
	}
	ns, a := running(t, n, "a")
	duringA := moment()
	collect(a)
	collect(a)
	ns.Destroy()
	n.Del(t, "a")
	moment()
	ns, b := running(t, n, "b")
	duringB := moment()
	collect(b)
	ns.Destroy()
	collect()
	collect()
	Equal(t, "all", story(t, n), "a:observed~ b:collector")
	Equal(t, "at two times", story(t, n, duringA)+" "+story(t, n, duringB), "a:observed~ b:collector")
	Contains(t, Run(t, n.Collector("history", "10.0.0.2", "--at=0s")).Stdout, "between two runs of the collector", "cannot tell")

	// The switch to our plugin makes the past no more certain.
	gap := moment()
	n.Using(Plugin).With(`"subnet":"10.0.0.0/29"`).Add(t, "c", nil)
	Contains(t, Run(t, n.Collector("history", "10.0.0.2", gap)).Stdout, "cannot tell")
	Contains(t, Run(t, n.Collector("history", "10.0.0.2", duringA)).Stdout, "may have been over by then")
}

func TestRestoreOfHostLocalsFileDoesNotEndTheHolding(t *testing.T) {
	n, cache := NewNetwork(t, subnet).Using(HostLocal), t.TempDir()
	ns, a := running(t, n, "a")
	n.Cache(t, cache, "a", ns.Path, "10.0.0.2")
	collect := func() string { return Run(t, n.Collector(NewRuntime(t, a).Flag(), "--cni-cache-dir", cache)).String() }
	collect()
	Must(t, os.Remove(n.Dir()+"/10.0.0.2"))
	Contains(t, collect(), "restored 1")
	collect()
	Equal(t, "holdings", story(t, n), "a:")
}

func TestHostileTextInTheHistory(t *testing.T) {
	n := NewNetwork(t, subnet)
	add := n.Call(Add, "a", nil)
	add.Args = "K8S_POD_NAMESPACE=n\ts;K8S_POD_NAME=a\nfake\x1b[2J\"line"
	add.Must(t)
	n.Del(t, "a")
	Equal(t, "the name", story(t, n, "a\nfake"), "a\nfake\x1b[2J\"line:del")
	table := Run(t, n.Collector("history")).Stdout
	Contains(t, table, `n\ts/a\nfake\x1b[2J"line`)
	Equal(t, "lines", strings.Count(table, "\n"), 2)
}

func TestStatusSaysHowToEndTheCooldownsRefusals(t *testing.T) {
	n := NewNetwork(t, `"subnet":"10.0.0.0/28","cooldown":"1h"`)
	for i := range 9 {
		n.Add(t, fmt.Sprint("web", i), nil)
	}
	for i := range 8 { // the last four are refused
		n.Call(Add, fmt.Sprint("job", i), nil).Run(t)
		n.Del(t, fmt.Sprint("job", i))
	}
	Contains(t, Run(t, n.Collector("status", "--no-runtime")).Stdout, "refused ADDs so far: 4 cooling",
		`4 ADDs lately refused because of the cooldown`, `set "cooldownPolicy": "bestEffort"`, `or "cooldown": "30m0s"`, "at least 17 addresses, as a /27 has")
	Contains(t, Run(t, n.Collector("check", "--no-runtime")).String(), "exit 1", "room for 13, and needs room for 9 running pods and for the 8 that have ended")

	n.With(n.IPAM+`,"cooldownPolicy":"bestEffort"`).Add(t, "after-the-advice", nil)
	for _, command := range []string{"status", "check"} {
		out := Run(t, n.Collector(command, "--no-runtime")).Stdout
		Equal(t, "advises what has been done: "+out, strings.Contains(out, "cooldownPolicy"), false)
	}
}
