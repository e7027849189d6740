package monitor

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/installed"
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/ipamnode"
)

// This file writes IPAMNodes. An annotation on each sums up what it says, so the
// monitor needs to cache only their metadata, and writes nothing after a restart.

const (
	writtenAnnotation = "ipam-local.dev/written"
	// countsEvery is how often a mere change of counts is written.
	countsEvery = time.Minute
	// cacheLag is how long our own last write is trusted over the cache.
	cacheLag = 10 * time.Second
)

// written sums up an IPAMNode.
type written struct {
	All, State string
	At         time.Time
	// These are what Events have told of. Drifts are counted by the agent in Pod.
	Conflicts, Orphans bool
	Drifts             int
	Pod                string
}

// lastWritten returns the zero value if there is no IPAMNode of this Node.
func (m *Monitor) lastWritten(ctx context.Context, n *node) (w written, _ error) {
	n.mu.Lock()
	own := n.written
	n.mu.Unlock()
	if time.Since(own.At) < cacheLag {
		return own, nil
	}
	object := new(metav1.PartialObjectMetadata)
	object.SetGroupVersionKind(v1alpha1.Kind("IPAMNode"))
	// Without the CRD, or the right to list it, the cache never fills.
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	err := m.cache.Get(ctx, client.ObjectKey{Name: n.name}, object, client.UnsafeDisableDeepCopy)
	if err == nil && len(object.OwnerReferences) > 0 && object.OwnerReferences[0].UID == n.uid {
		_ = json.Unmarshal([]byte(object.Annotations[writtenAnnotation]), &w) // else it is written anew
	}
	return w, client.IgnoreNotFound(err)
}

// record is an IPAMNode that is due.
type record struct {
	status  v1alpha1.NodeStatus
	was, is written
}

func (m *Monitor) dueRecord(ctx context.Context, n *node) (r record, due bool) {
	t, now := n.snapshot(), time.Now()
	status, known := t.status(now)
	was, err := m.lastWritten(ctx, n)
	if !known || err != nil {
		return r, false
	}
	r = record{status, was, was}
	r.is.At, r.status.Changed = now, metav1.NewTime(now)
	r.is.All, r.is.State = ipamnode.Digests(status)
	if status.State != nil {
		r.is.Conflicts, r.is.Orphans = status.Summary.Conflicts > 0, status.Summary.Orphans > 0
		r.is.Drifts, r.is.Pod = status.Plugin.Drifts, status.Pod
	}
	return r, r.is.State != was.State || (r.is.All != was.All && now.Sub(was.At).Abs() >= countsEvery)
}

func (m *Monitor) writeRecord(ctx context.Context, api *kubernetes.Clientset, n *node) error {
	r, due := m.dueRecord(ctx, n)
	if !due {
		return nil
	}
	note, _ := json.Marshal(r.is) // it has nothing that could fail
	object := v1alpha1.IPAMNode{Status: r.status, ObjectMeta: metav1.ObjectMeta{
		Name: n.name, Annotations: map[string]string{writtenAnnotation: string(note)},
		OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: n.name, UID: n.uid}},
	}}
	object.SetGroupVersionKind(v1alpha1.Kind("IPAMNode"))
	body, err := json.Marshal(object)
	if err == nil {
		err = api.CoreV1().RESTClient().Patch(types.ApplyPatchType).AbsPath(ipamnode.Path, n.name).
			Param("fieldManager", installed.Monitor).Param("force", "true").Body(body).Do(ctx).Error()
	}
	if err != nil {
		return fmt.Errorf("write its IPAMNode: %w", err)
	}
	n.mu.Lock()
	n.written = r.is
	n.mu.Unlock()
	m.tellOfChanges(n, r)
	return nil
}

func (m *Monitor) tellOfChanges(n *node, r record) {
	if r.is.Conflicts && !r.was.Conflicts {
		m.tell(n, corev1.EventTypeWarning, "PodAddressConflict",
			"an address has two holders; run: "+m.command("list conflict", n.name))
	}
	if r.is.Orphans && !r.was.Orphans {
		m.tell(n, corev1.EventTypeWarning, "OrphanedSandboxes",
			"sandboxes that the runtime has forgotten hold addresses; run: "+
				m.command("collect --teardown-orphans", n.name))
	}
	if r.is.Drifts > r.was.Drifts || (r.is.Pod != r.was.Pod && r.is.Drifts > 0) {
		m.tell(n, corev1.EventTypeWarning, "IPAMPluginDrift",
			"something put host-local back in ipam-local's place; run: "+m.command("check", n.name))
	}
}
