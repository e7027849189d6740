//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// sample is a moment at which Kubernetes showed a pod running on an address.
type sample struct{ node, pod, addr, at string }

// n1 runs ipam-local with no collector. n2 runs host-local, and a collector between the changes.
func TestHistoryNamesThePodAtEveryMoment(t *testing.T) {
	c := newCluster(t)
	for name, ipam := range map[string]Binary{"n1": Plugin, "n2": HostLocal} {
		n := newNode(t, conflist(bridge, ipam, `"subnet":"10.88.`+name[1:]+`.0/29","cooldown":0,"sticky":"1h"`))
		n.rig(ipam)
		c.join(name, n)
	}
	var samples []sample
	start := func(kind string) {
		for name := range c.nodes {
			c.createPod(kind+"-"+name, name)
		}
		for name := range c.nodes {
			addr := c.addressOf(kind + "-" + name)
			samples = append(samples, sample{name, kind + "-" + name, addr, time.Now().Format(time.RFC3339Nano)})
		}
		c.nodes["n2"].gc(now)
	}
	end := func(kind string) { c.sh("kubectl delete pod " + kind + "-n1 " + kind + "-n2") }
	churn := func(from, to int) {
		for i := from; i < to; i++ {
			start(fmt.Sprint("job", i))
			for _, n := range c.nodes {
				n.sh([]string{"touch", "rm -f"}[i%2] + " /run/skip-del")
			}
			end(fmt.Sprint("job", i))
		}
	}

	start("db")
	sticky := c.addressOf("db-n1")
	end("db")
	churn(0, 2)
	start("db")
	Equal(t, "the address after churn", c.addressOf("db-n1"), sticky)
	churn(2, 6) // round the whole range
	end("db")
	for name, n := range c.nodes {
		n.reboot()
		c.join(name, n)
	}
	start("db")
	Equal(t, "the address after a reboot", c.addressOf("db-n1"), sticky)
	churn(6, 9)

	holders := map[string]int{}
	for _, s := range samples {
		var doc struct {
			Holdings []struct{ Pod struct{ Name string } }
		}
		out := c.nodes[s.node].sh("ipam-gc history " + s.addr + " --at " + s.at + " -o json --runtime-endpoint /run/none.sock")
		Must(t, json.Unmarshal([]byte(out), &doc))
		Equal(t, fmt.Sprint(s, out), fmt.Sprint(doc.Holdings), "[{{"+s.pod+"}}]")
		holders[s.addr]++
	}
	Equal(t, "addresses were reused", len(holders) <= 10 && len(samples) > 20, true)
	Contains(t, c.nodes["n1"].sh("ipam-gc history"), "reclaim in ADD")
	Contains(t, c.nodes["n2"].sh("ipam-gc history"), "collector", "observed")
}
