//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// The last release's own binary starts pods that then outlive it.
func TestUpgradeUnderRunningPods(t *testing.T) {
	n := NewNetwork(t, `"subnet":"10.0.0.0/29","cooldown":0`)
	start := func(n Network, pod string) (*NetNS, string) {
		ns := NewNetNS(t)
		addr := n.Add(t, pod, ns)
		ns.Plug(addr)
		return ns, addr
	}
	old, pods := n.Using(LastRelease), map[int]*NetNS{}
	for i := 2; i <= 6; i++ {
		pods[i], _ = start(old, fmt.Sprint("p", i))
	}
	Equal(t, "a full range", n.Call(Add, "refused", NewNetNS(t)).Run(t).Code, 999)

	n.Call(Check, "p2", pods[2]).Must(t)
	pods[2].Destroy()
	n.Del(t, "p2")
	_, addr := start(n, "served")
	Equal(t, "after a DEL", addr, "10.0.0.2")

	pods[3].Destroy()
	Must(t, os.Remove(filepath.Join(n.Dir(), "10.0.0.4")))
	_, addr = start(n, "healed")
	Equal(t, "after a lost DEL and a lost file", addr, "10.0.0.3")
	Equal(t, "files", n.Reserved(t), "10.0.0.2 10.0.0.3 10.0.0.4 10.0.0.5 10.0.0.6")

	pods[5].Destroy()
	Equal(t, "collected", RunReport(t, n.Collector("--no-runtime", "--grace", "0")).Of("10.0.0.5"), "leaked/released")
	_, addr = start(old, "rolled back")
	Equal(t, "from the release again", addr, "10.0.0.5")

	stock := n.Using(HostLocal)
	Equal(t, "host-local on the full range", stock.Call(Add, "refused", nil).Run(t).Code, 999)
	for _, pod := range []string{"served", "healed", "p4", "rolled back", "p6"} {
		stock.Del(t, pod)
	}
	Equal(t, "after host-local's DELs", n.Reserved(t), "")
}
