package main_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

var differentialConfigs = []struct{ name, version, ipam, top string }{
	{"legacy subnet", "", small + `,"routes":[{"dst":"0.0.0.0/0"}]`, ""},
	{"bounds and gateway", "0.1.0", `"subnet":"10.0.0.0/28","rangeStart":"10.0.0.3","rangeEnd":"10.0.0.8","gateway":"10.0.0.5"`, ""},
	{"dual-stack 0.2.0", "0.2.0", dual + `,"routes":[{"dst":"0.0.0.0/0"},{"dst":"::/0","gw":"fd00::1"}]`, ""},
	{"IPv6", "0.3.0", `"subnet":"fd00::/125"`, ""},
	{"two ranges in a set", "0.3.1", `"ranges":[[{"subnet":"10.0.0.8/30"},{"subnet":"10.0.0.0/29","rangeStart":"10.0.0.0","rangeEnd":"10.0.0.3"}]]`, ""},
	{"second set is smaller", "0.4.0", `"ranges":[[{"subnet":"10.0.0.0/28"}],[{"subnet":"fd00::/126"}]]`, ""},
	{"all three sources", "1.0.0", `"subnet":"10.0.0.8/29","ranges":[[{"subnet":"fd00::/125"}]]`, `"runtimeConfig":{"ipRanges":[[{"subnet":"10.0.0.0/29"}]]}`},
	{"dual-stack 1.1.0", "1.1.0", dual + `,"routes":[{"dst":"10.9.0.0/16","mtu":1400,"priority":7,"table":9,"scope":0}],"Unknown":{"key":1}`, ""},
}

// randomCall returns a call for any network. holds tells whether an attachment has
// an address.
func randomCall(rng *rand.Rand, holds func(owner string) bool) func(Network) Call {
	verb := []Verb{Add, Add, Add, Add, Del, Del, Del, Check}[rng.IntN(8)]
	pod, ifName := fmt.Sprint("p", rng.IntN(6)), []string{"eth0", "eth0", "net1"}[rng.IntN(3)]
	addr := fmt.Sprintf([]string{"10.0.0.%d", "10.0.0.%d/24", "fd00::%x"}[rng.IntN(3)], rng.IntN(12))
	way := rng.IntN(10)
	// docs/migrating.md: host-local grants such a repeat, and we refuse it.
	if verb != Add || holds(ID(pod)+"\r\n"+ifName) {
		way = -1
	}
	return func(n Network) Call {
		switch {
		case way == 0:
			n.Top = strings.TrimPrefix(n.Top+`,"args":{"cni":{"ips":["`+addr+`"]}}`, ",")
		case way == 1 && n.Top == "":
			n.Top = `"runtimeConfig":{"ips":["` + addr + `"]}`
		}
		c := n.Call(verb, pod, nil)
		if c.IfName = ifName; way == 2 {
			c = asking(c, addr)
		}
		return c
	}
}

// One directory is host-local's, one is ours, and on the third they take turns.
func TestSameAsHostLocal(t *testing.T) {
	resolvConf := filepath.Join(t.TempDir(), "resolv.conf")
	Must(t, os.WriteFile(resolvConf, []byte("# a\nnameserver 10.0.0.53 x\n; b\nnameserver ::1\ndomain d\nsearch a b\nsearch c\noptions ndots:5 x\nlone\n"), 0o644))
	for seed, conf := range differentialConfigs {
		t.Run(conf.name, func(t *testing.T) {
			network := func() Network {
				n := NewNetwork(t, conf.ipam+noCool+`,"resolvConf":"`+resolvConf+`"`).WithTop(conf.top)
				n.Version = conf.version
				n.Call(Add, "first", nil).Must(t) // so that all three have a directory
				return n
			}
			theirs, ours, shared := network().Using(HostLocal), network(), network()
			rng, outcomes := rand.New(rand.NewPCG(uint64(seed), 2026)), map[bool]int{}
			for step := range Scale(120) {
				call := randomCall(rng, func(owner string) bool { return slices.Contains(slices.Collect(maps.Values(theirs.Files(t))), owner) })
				want := call(theirs).Run(t)
				outcomes[want.Code == 0]++
				for _, n := range []Network{ours, shared.Using([]Binary{Plugin, HostLocal}[rng.IntN(2)])} {
					what := fmt.Sprintf("step %d, %+v", step, call(n))
					got := call(n).Run(t)
					Equal(t, what, fmt.Sprint(got.Code, got.Msg), fmt.Sprint(want.Code, want.Msg))
					if want.Code == 0 {
						Equal(t, what, got.Stdout, want.Stdout)
					}
					Equal(t, "files after "+what, fmt.Sprintf("%q", n.Files(t)), fmt.Sprintf("%q", theirs.Files(t)))
				}
			}
			Equal(t, "the run had successes and failures", min(outcomes[true], outcomes[false]) > 10, true)
		})
	}
}

func TestSameModesAsHostLocal(t *testing.T) {
	modes := func(n Network) (all []string) {
		n.Add(t, "a", nil)
		for _, name := range []string{".", "lock", "10.0.0.2", "last_reserved_ip.0"} {
			info, err := os.Stat(filepath.Join(n.Dir(), name))
			Must(t, err)
			all = append(all, info.Mode().String())
		}
		return all
	}
	Equal(t, "modes", fmt.Sprint(modes(NewNetwork(t, small))), fmt.Sprint(modes(NewNetwork(t, small).Using(HostLocal))))
}

func TestSameRangeErrorsAsHostLocal(t *testing.T) {
	for _, ipam := range []string{
		``, `"ranges":[]`, `"ranges":[[]]`, `"ranges":[[{}]]`, `"subnet":"10.0.0.0/31"`, `"subnet":"fd00::/127"`, `"subnet":"10.0.0.5/24"`,
		`"subnet":"::ffff:10.0.0.0/120"`, small + `,"rangeStart":"10.0.1.2"`, small + `,"rangeEnd":"fd00::1"`,
		small + `,"rangeStart":"10.0.0.5","rangeEnd":"10.0.0.3"`, small + `,"rangeStart":"10.0.0.7"`,
		`"ranges":[[{"subnet":"10.0.0.0/24"},{"subnet":"fd00::/64"}]]`, `"ranges":[[{"subnet":"10.0.0.0/24"},{"subnet":"10.0.0.0/25"}]]`,
		small + `,"ranges":[[{"subnet":"fd00::/64"}],[{"subnet":"10.0.0.0/24"}]]`,
		`"subnet":"usePodCidr"`, small + `,"gateway":"10.0.0"`, small + `,"resolvConf":"/nowhere"`,
	} {
		n := NewNetwork(t, ipam)
		want := n.Using(HostLocal).Call(Add, "a", nil).Run(t)
		Equal(t, "host-local refuses "+ipam, want.Code != 0, true)
		Contains(t, refused(t, n.Call(Add, "a", nil), 7).Msg, want.Msg)
	}
	old := NewNetwork(t, small+`,"ranges":[[{"subnet":"10.1.0.0/24"}]]`)
	old.Version = "0.2.0"
	Equal(t, "msg", old.Call(Add, "a", nil).Run(t).Msg, old.Using(HostLocal).Call(Add, "a", nil).Run(t).Msg)
}
