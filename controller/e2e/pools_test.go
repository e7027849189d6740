//go:build e2e

package e2e

import (
	"os/exec"
	"strings"
	"syscall"
)

const (
	smallPool = "pools:\n- {name: first, cidrs: [10.244.0.0/23]}\n"
	twoPools  = smallPool + "- {name: second, cidrs: [10.245.0.0/16]}\n"
)

// dryRun runs as the service account.
func (c *cluster) dryRun(pools string) string {
	kubeconfig, err := c.account.KubeConfig()
	must(c.t, err)
	out, err := exec.Command("../../bin/ipam-controller", "--kubeconfig", c.file(kubeconfig), "--dry-run", "--pools", c.file([]byte(pools))).Output()
	must(c.t, err)
	c.t.Log(string(out))
	return strings.Join(strings.Fields(string(out)), " ")
}

func poolRunsOutAndOneIsAdded(c *cluster) {
	p := c.start("--pools " + c.file([]byte(smallPool)))
	c.add("node-1")
	c.add("node-2")
	c.await("(2 with, 0 without)", c.cidrs)
	c.add("node-3")
	c.await("node-3 CIDRNotAvailable: no block is free in 10.244.0.0/23", c.events)
	c.await(`pool_nodes_left{pool="first"} 0`, p.metrics)
	c.t.Log(c.events())
	p.end(syscall.SIGTERM)

	before := c.kubectl("get", "nodes", "-o", "jsonpath={..resourceVersion}")
	c.await("node-3 10.245.0.0/24", func() string { return c.dryRun(twoPools) })
	c.await(before, func() string { return c.kubectl("get", "nodes", "-o", "jsonpath={..resourceVersion}") })
	c.start("--pools " + c.file([]byte(twoPools)))
	c.await("node-3[10.245.0.0/24]", c.cidrs)
}

func blockFitsTheNode(c *cluster) {
	c.start("--pools " + c.file([]byte("pools: [{name: edge, cidrs: [10.0.0.0/16], maskSizes: [auto], nodeSelector: {tier: edge}}]")))
	c.add("a")
	c.await("a NoPoolSelectsNode", c.events)
	c.kubectl("label", "node", "a", "tier=edge")
	c.await("a WaitingForCapacity", c.events)
	maxPods := func(count string) {
		c.kubectl("patch", "node", "a", "--subresource=status", "--type=merge", "-p", `{"status":{"capacity":{"pods":"`+count+`"}}}`)
	}
	maxPods("30")
	c.await("a[10.0.0.0/26]", c.cidrs)
	maxPods("110")
	c.await("a CIDRTooSmall", c.events)
}
