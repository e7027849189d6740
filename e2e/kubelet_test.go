//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	. "github.com/ipamlocal/ipam-local/testbed"
)

func (n *node) startKubernetes() {
	n.t.Helper()
	// kubelet refuses a loopback address for its node.
	n.sh(`ip link add node0 type bridge; ip addr add 10.77.0.1/32 dev node0; ip link set node0 up
		"$TESTBED_ROOT"/e2e/kube.sh api-server 127.0.0.1 --disable-admission-plugins ServiceAccount,TaintNodesByCondition
		"$TESTBED_ROOT"/e2e/kube.sh kubelet node 10.77.0.1`)
	n.await("kubectl get node node")
}

func (n *node) createPod(name string) {
	n.t.Helper()
	n.await(fmt.Sprintf(`kubectl run %s --image %s --image-pull-policy Never --overrides '{"spec":{"nodeName":"node"}}'`, name, image))
}

// runningPods waits until count pods run, none in an old sandbox, and the API
// server has their addresses.
func (n *node) runningPods(count int, old ...*pod) (pods []*pod) {
	n.t.Helper()
	eventually(n.t, "the pods to run", func() error {
		running, err := n.runtime.ListContainers(n.t.Context(), &cri.ListContainersRequest{
			Filter: &cri.ContainerFilter{State: &cri.ContainerStateValue{State: cri.ContainerState_CONTAINER_RUNNING}},
		})
		known := n.sh(`kubectl get pods -o jsonpath='{.items[*].status.podIPs[*].ip}'`)
		pods = nil
		for _, c := range running.GetContainers() {
			p := &pod{id: c.GetPodSandboxId()}
			if n.describe(n.t.Context(), p) == nil && len(p.addrs) > 0 && strings.Contains(known+" ", strings.Join(p.addrs, " ")+" ") &&
				!slices.ContainsFunc(old, func(o *pod) bool { return o.id == p.id }) {
				pods = append(pods, p)
			}
		}
		if len(pods) != count {
			return fmt.Errorf("%d of %d (%w)", len(pods), count, err)
		}
		return nil
	})
	return pods
}

// collectInALoop runs ipam-gc with no grace until stop is called. Freeing a live
// address would show at once in the kernel, and in the next run as missing.
func (n *node) collectInALoop() (stop func() (runs, released int)) {
	ctx, cancel := context.WithCancel(n.t.Context())
	var (
		loop           sync.WaitGroup
		runs, released int
	)
	loop.Go(func() {
		for ; ctx.Err() == nil; runs++ {
			report, err := TryReport(n.command("ipam-gc", now)) // it exits with 1 while containerd is down
			inUse, listErr := n.tryAddressesInUse()
			if err := errors.Join(err, listErr); err != nil {
				n.t.Error(err)
				return
			}
			for _, f := range report.Findings {
				if f.Action == "released" {
					released++
				}
				// The pod's next sandbox may have taken its address back already.
				_, noFile := os.Stat(n.files().Dir() + "/" + f.Address)
				if (f.Action == "released" && slices.Contains(inUse, f.Address) && noFile != nil) || f.Verdict == "missing" || f.Verdict == "conflict" {
					n.t.Errorf("%+v", f)
				}
			}
		}
	})
	stop = func() (int, int) { cancel(); loop.Wait(); return runs, released }
	n.t.Cleanup(func() { stop() })
	return stop
}

func TestKubeletPodsSurvive(t *testing.T) {
	n := newNode(t, conflist(bridge+`,"ipMasq":true`, Plugin, dualStack))
	n.startKubernetes()
	stop := n.collectInALoop()
	for i := range 4 {
		n.createPod(fmt.Sprint("p", i))
	}
	first := n.runningPods(4)
	n.killPause(first[0])
	orphans := n.runningPods(4, first[0])

	n.wipeRuntime()
	n.unmount(orphans[0]) // one real leak, so that the loop has something to free
	leaked, orphans := orphans[0], orphans[1:]
	pods := n.runningPods(4, append(orphans, leaked)...)
	n.await("! grep -rq " + leaked.id + " /var/lib/cni/networks/podnet")
	n.ownOnly(slices.Concat(pods, orphans)...)

	nat := func() string { return n.sh("iptables-save -t nat; ip6tables-save -t nat") }
	n.await("ipam-gc | grep '" + orphans[0].id[:13] + ".*--teardown-orphans'")
	Contains(t, nat(), orphans[0].id)
	// The loop's check enters each netns for a moment, and one with a process in it is no orphan.
	tornDown := map[*pod]bool{}
	eventually(t, "the orphans to be torn down", func() error {
		report := n.gc("--teardown-orphans", "--orphan-grace=0s")
		expect(t, report, map[*pod]string{pods[0]: "live"})
		for _, p := range orphans {
			if report.Of(p.addrs[0]) == "held/torn-down" {
				tornDown[p] = true
			}
		}
		if len(tornDown) < len(orphans) {
			return errors.New(report.String())
		}
		return nil
	})
	runs, released := stop()
	t.Log(runs, "runs of ipam-gc")
	Equal(t, "released by the loop", released >= 2, true)

	n.ownOnly(pods...)
	Equal(t, "veths", n.sh("ip -o link show type veth | wc -l"), "4")
	for _, p := range orphans {
		Equal(t, "NAT rules of an orphan", strings.Contains(nat(), p.id), false)
		n.sh("! test -e " + p.netns)
	}
	for _, p := range pods {
		Contains(t, nat(), p.id)
		n.ping(pods[0], p)
	}
}
