//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"net/netip"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/simulated"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// zones is how many values the label zone has.
const zones = 64

// addSimulated makes Ready Nodes, whose leasers are yet to start.
func (s *sharing) addSimulated(count int, name ident.RangeName) []*simulated.Node {
	nodes, ctx := make([]*simulated.Node, count), s.b.Context()
	s.inParallel(count, func(i int) error {
		n := simulated.New(fmt.Sprint("n", i), name)
		if err := s.addAgent(ctx, i, s.agents.port); err != nil {
			return err
		}
		patch := fmt.Appendf(nil, `{"metadata":{"labels":{"zone":"%d"}},"status":{"nodeInfo":{"bootID":%q},"conditions":[{"type":"Ready","status":"True"}]}}`,
			i%zones, n.Identity().Boot)
		node, err := s.admin.CoreV1().Nodes().Patch(ctx, n.Name, types.MergePatchType, patch, metav1.PatchOptions{}, "status")
		if err == nil {
			nodes[i], n.UID = n, node.UID
		}
		return err
	})
	return nodes
}

// startLeasers returns once each has written its request. The function that it returns stops the first.
func (s *sharing) startLeasers(nodes []*simulated.Node, leases int) (stopFirst func()) {
	var running sync.WaitGroup
	s.b.Cleanup(running.Wait)
	ctx, stopFirst := context.WithCancel(s.b.Context())
	for _, n := range nodes {
		own := ctx
		running.Go(func() { n.Run(own, s.api) })
		ctx = s.b.Context()
		time.Sleep(time.Duration(leases) * time.Microsecond) // each lists the leases as it starts
	}
	s.await("true", func() string {
		time.Sleep(time.Second)
		requests, err := s.api.Requests.List(s.b.Context())
		return fmt.Sprint(len(requests) >= len(nodes), len(requests), err)
	})
	return stopFirst
}

// simulate starts nodes that each have so many pods already, on the addresses from first on.
func (s *sharing) simulate(count, pods int, name ident.RangeName, first string) (_ []*simulated.Node, stopFirst func()) {
	nodes, addr := s.addSimulated(count, name), netip.MustParseAddr(first)
	var leases []*v1alpha1.IPAMLease
	for _, n := range nodes {
		for range pods {
			pod := lease.Pod{Namespace: "default", Name: fmt.Sprintf("web-5d8f7c9b6d-%x", addr.As4())}
			leases, addr = append(leases, n.Hold(addr, pod, lease.Owner{}, "")), addr.Next()
		}
	}
	s.inParallel(len(leases), func(i int) error {
		_, err := s.api.Leases.Create(s.b.Context(), leases[i])
		return err
	})
	return nodes, s.startLeasers(nodes, len(leases))
}

type runningPod struct {
	node *simulated.Node
	key  v1alpha1.Key
}

// startPods starts one on each of the nodes, and sends each once it runs.
func startPods(ctx context.Context, nodes []*simulated.Node) <-chan runningPod {
	running := make(chan runningPod, len(nodes))
	for _, n := range nodes {
		go func() { running <- runningPod{n, n.StartPod(ctx)} }()
	}
	return running
}

// receive waits for so many pods, no two of which may have one address.
func (s *sharing) receive(running <-chan runningPod, count int) (all []runningPod) {
	seen := map[v1alpha1.Key]bool{}
	for len(all) < count {
		select {
		case p := <-running:
			if all = append(all, p); seen[p.key] {
				s.b.Fatal(p.key.Addr(), " is on two pods")
			}
			seen[p.key] = true
		case <-time.After(time.Minute):
			s.b.Fatalf("missed: %d of %d pods that fit are served, with %+v", len(all), count, s.status("tight"))
		}
	}
	return all
}
