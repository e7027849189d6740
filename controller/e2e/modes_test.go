//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/ec2test"
)

func TestModes(t *testing.T) {
	shared := newCluster(t)
	const prefix = "2001:db8:0:1:a::/80"
	for _, mode := range [][3]string{
		{"IPv4", "--cluster-cidrs 10.0.0.0/16 --service-cidrs 10.0.0.0/23,10.0.2.128/25", "10.0.3.0/24"},
		{"IPv6", "--cluster-cidrs fd00::/32 --leader-elect=false", "fd00::/64"},
		{"dual-stack", "--cluster-cidrs 10.0.0.0/16,fd00::/48 --node-cidr-mask-sizes 26,112", "10.0.0.0/26 fd00::/112"},
		{"IPv6 first", "--cluster-cidrs 10.0.0.0/16,fd00::/48 --primary-family ipv6", "fd00::/64 10.0.0.0/24"},
		{"EC2", "--ipv6-source ec2-prefix", prefix},
		{"pool and EC2", "--ipv6-source ec2-prefix --cluster-cidrs 10.0.0.0/16", "10.0.0.0/24 " + prefix},
		{"EC2 and pool", "--ipv6-source ec2-prefix --cluster-cidrs 10.0.0.0/16 --primary-family ipv6", prefix + " 10.0.0.0/24"},
	} {
		shared.run(t, mode[0], func(c *cluster) {
			ec2test.Start(c.t).Attach("i-0a", ec2test.Interface{Device: 1}, ec2test.Interface{Prefixes: []string{prefix}})
			p := c.start(mode[1])
			c.create("a", corev1.NodeSpec{ProviderID: "aws:///eu-west-1a/i-0a"})
			c.await("a["+mode[2]+"]", c.cidrs)
			c.await("a CIDRsAssigned: pod CIDRs ["+mode[2]+"]", c.events)
			c.await("assignments_total 1\n", p.metrics)
			c.await("ok", func() string { return get(p.probeURL + "/healthz") })
			c.await("PodCIDR: "+strings.Fields(mode[2])[0]+" ", func() string {
				return strings.Join(strings.Fields(c.kubectl("describe", "node", "a")), " ")
			})
		})
	}

	shared.run(t, "the manifest's flags", func(c *cluster) {
		container := func(path string) string {
			return c.kubectl("-n", "kube-system", "get", "deployment", "ipam-controller", "-o", "jsonpath={.spec.template.spec.containers[0]"+path+"}")
		}
		kubeconfig, err := c.account.KubeConfig()
		must(c.t, err)
		c.launch("../../bin/ipam-controller", append(strings.Fields(container(".args[*]")), "--kubeconfig", c.file(kubeconfig))...)
		c.add("a")
		c.await("a[10.244.0.0/24 fd00:244::/64]", c.cidrs)
		c.await("ok", func() string {
			return get("http://127.0.0.1:" + container(".ports[1].containerPort") + container(".livenessProbe.httpGet.path"))
		})
	})

	shared.run(t, "waiting for EC2", func(c *cluster) {
		ec2 := ec2test.Start(c.t)
		// One IPv4 block, which no Node may sit on while it waits.
		p := c.start("--ipv6-source ec2-prefix --cluster-cidrs 10.0.0.0/24")
		c.create("fargate", corev1.NodeSpec{ProviderID: "aws:///eu-west-1a/0a1b/fargate-ip-10-0-0-1"})
		c.await("fargate UnsupportedProviderID", c.events)
		c.create("malformed", corev1.NodeSpec{ProviderID: strings.Repeat("%s€", 500)})
		c.await("malformed UnsupportedProviderID", c.events)
		c.add("a")
		c.await("a WaitingForPrefix: waiting for spec.providerID", c.events)
		c.patch("a", `{"spec":{"providerID":"i-0a"}}`)
		c.await("none is delegated", p.log)
		c.await(used("10.0.0.0/24", 0)+"waiting_nodes 1\n", p.metrics)

		// More than the SDK tries on its own.
		ec2.Fail(ec2test.Throttled, ec2test.Throttled, ec2test.Throttled, ec2test.Denied)
		ec2.Attach("i-0a", ec2test.Interface{Prefixes: []string{prefix}})
		c.await("a[10.0.0.0/24 "+prefix+"] fargate[] malformed[]", c.cidrs)
		c.await("RequestLimitExceeded", c.events)
	})

	shared.run(t, "a pool runs out", poolRunsOutAndOneIsAdded)
	shared.run(t, "a block fits its Node", blockFitsTheNode)

	shared.run(t, "existing Nodes", func(c *cluster) {
		for i := range 5 {
			c.add(fmt.Sprint("new", i)) // listed first
		}
		c.add("preset-wide", "10.0.0.0/23")
		c.add("preset-inside", "10.0.1.0/25", "fd00::/64")
		c.add("preset-elsewhere", "fd99::/64", "192.168.0.0/24")
		c.add("preset-last", "10.0.7.0/24")
		versions := func() string {
			return c.kubectl("get", "node", "preset-wide", "preset-inside", "preset-elsewhere", "-o", "jsonpath={..resourceVersion}")
		}
		before := versions()
		p := c.start("--cluster-cidrs 10.0.0.0/21")
		c.await("(9 with, 0 without)", c.cidrs)
		c.await(before, versions)
		c.await("CIDROverlap", c.events)
		c.await("overlapping_nodes 2\n", p.metrics)

		// The block that two Nodes share is free only when both are gone.
		c.remove("preset-wide")
		c.remove("preset-elsewhere")
		c.await("releases_total 2\n"+used("10.0.0.0/21", 7), p.metrics)
		c.await("overlapping_nodes 0\n", p.metrics)
		c.add("x")
		c.await("x[10.0.0.0/24]", c.cidrs)
	})

	shared.run(t, "exhaustion and recovery", func(c *cluster) {
		p := c.start("--cluster-cidrs 10.0.0.0/16,fd00::/64")
		c.add("a")
		c.await("a[10.0.0.0/24 fd00::/64]", c.cidrs)
		c.patch("a", `{"metadata":{"finalizers":["example.com/wait"]}}`)
		c.remove("a")
		c.add("b")
		c.await("b CIDRNotAvailable: no block is free in fd00::/64", c.events)
		c.await("releases_total 0\n"+used("10.0.0.0/16", 1)+used("fd00::/64", 1)+"waiting_nodes 1\n", p.metrics)
		c.patch("a", `{"metadata":{"finalizers":null}}`)
		c.await("b[10.0.1.0/24 fd00::/64]", c.cidrs)
	})

	shared.run(t, "churn", func(c *cluster) {
		p := c.start("--cluster-cidrs 10.0.0.0/21,fd00::/61")
		for i := range 200 {
			name := fmt.Sprint("n", i%8) // names come back too, at once
			if i >= 8 {
				c.remove(name)
			}
			c.add(name)
			if c.cidrs(); i%20 == 19 {
				c.await("(8 with, 0 without)", c.cidrs)
			}
		}
		c.kubectl("delete", "nodes", "--all")
		c.await(used("10.0.0.0/21", 0)+used("fd00::/61", 0)+"waiting_nodes 0\n", p.metrics)
	})
}
