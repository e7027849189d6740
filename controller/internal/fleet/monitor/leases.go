package monitor

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"net/http"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/installed"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/lending"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// This file passes on to the allocator of shared ranges what the monitor learns of each node.

// Listener is that allocator.
type Listener interface {
	SeeNodes(map[string]lending.NodeFacts)
	// Hear is given nil if the agent has not answered, and the same pointer as before if it has said the same.
	Hear(node string, report *lease.Report, askedAt time.Time)
}

// removalTaints are those of the Cluster Autoscaler and of Karpenter.
var removalTaints = []string{"ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted", "karpenter.sh/disruption"}

func factsOf(n *corev1.Node, hasAgent bool) lending.NodeFacts {
	hasTaint := func(keys ...string) bool {
		return slices.ContainsFunc(n.Spec.Taints, func(t corev1.Taint) bool { return slices.Contains(keys, t.Key) })
	}
	ready := installed.ConditionOf(n, corev1.NodeReady).Status
	return lending.NodeFacts{
		UID: n.UID, Boot: n.Status.NodeInfo.BootID, HasAgent: hasAgent,
		IsReady: ready == corev1.ConditionTrue, IsSilent: ready == corev1.ConditionUnknown,
		IsLeaving: n.Spec.Unschedulable || hasTaint(removalTaints...), IsOutOfService: hasTaint(corev1.TaintNodeOutOfService),
	}
}

// leasesPoll is the last report of an agent.
type leasesPoll struct {
	digest [sha256.Size]byte
	report *lease.Report
}

// PollLeases follows a [Poller.Poll], on its connection. It returns nil unless the agent gives a whole report.
func (p *Poller) PollLeases(ctx context.Context) *lease.Report {
	if p.conn == nil {
		return nil
	}
	status, body, err := p.get(ctx, lease.Path, lease.MaxReport)
	if err != nil {
		p.Close()
	}
	if err != nil || status != http.StatusOK {
		return nil
	}
	if digest := sha256.Sum256(body); digest != p.leases.digest {
		report := new(lease.Report)
		isBad := func(c lease.Claim) bool { return !c.Range.Valid() || !c.Address.IsValid() || c.Address.Zone() != "" }
		if json.Unmarshal(body, report) != nil || report.Boot == "" || slices.ContainsFunc(report.Held, isBad) {
			return nil
		}
		p.leases = leasesPoll{digest, report}
	}
	return p.leases.report
}
