package monitor

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/installed"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
)

// This file writes to Nodes. Many pods watch every Node, so it does so only on a transition.

func conditionOf(n *corev1.Node) corev1.ConditionStatus {
	return installed.ConditionOf(n, installed.Condition).Status
}

// change is what a Node lacks. Either part may be nil.
type change struct {
	condition *corev1.NodeCondition
	taints    *taintPatch
	// wasPressed is whether the condition was True.
	wasPressed bool
	// dropsCondition is set in place of condition, before an uninstall.
	dropsCondition bool
}

func (c change) isUrgent() bool {
	return c.taints != nil || c.dropsCondition || (c.condition != nil && (c.wasPressed || c.condition.Status == corev1.ConditionTrue))
}

// taintPatch applies only if the Node has not changed since it was read, as it replaces the whole list.
type taintPatch struct {
	Metadata struct {
		ResourceVersion string             `json:"resourceVersion"`
		Annotations     map[string]*string `json:"annotations"`
	} `json:"metadata"`
	Spec struct {
		Taints []corev1.Taint `json:"taints"`
	} `json:"spec"`
}

// patchTaints returns the patch after which n has our taint or lacks it, or nil if that is so already.
func patchTaints(n *corev1.Node, key string, wanted bool) *taintPatch {
	oldKey := n.Annotations[installed.TaintAnnotation]
	isOurs := func(t corev1.Taint) bool {
		return (t.Key == key || t.Key == oldKey) && t.Effect == corev1.TaintEffectNoSchedule
	}
	has := slices.ContainsFunc(n.Spec.Taints, isOurs)
	if (wanted && has && oldKey == key) || (!wanted && !has && oldKey == "") {
		return nil
	}
	patch := new(taintPatch)
	patch.Metadata.ResourceVersion = n.ResourceVersion
	patch.Metadata.Annotations = map[string]*string{installed.TaintAnnotation: nil}
	patch.Spec.Taints = slices.DeleteFunc(slices.Clone(n.Spec.Taints), isOurs)
	if wanted {
		patch.Metadata.Annotations[installed.TaintAnnotation] = &key
		patch.Spec.Taints = append(patch.Spec.Taints, corev1.Taint{Key: key, Effect: corev1.TaintEffectNoSchedule})
	}
	return patch
}

func (p *taintPatch) send(ctx context.Context, api kubernetes.Interface, name string) (*corev1.Node, error) {
	body, err := json.Marshal(p)
	if err != nil {
		return nil, err
	}
	return api.CoreV1().Nodes().Patch(ctx, name, types.MergePatchType, body, metav1.PatchOptions{})
}

func (m *Monitor) changeFor(n *corev1.Node, t tracker) change {
	was := conditionOf(n)
	if m.Leaving {
		return change{taints: patchTaints(n, m.TaintKey, false), dropsCondition: was != ""}
	}
	c := change{wasPressed: was == corev1.ConditionTrue}
	if t.pressure != undecided || m.OnFull == Report {
		c.taints = patchTaints(n, m.TaintKey, t.pressure == pressed && m.OnFull != Report)
	}
	now := metav1.Now()
	condition := corev1.NodeCondition{Type: installed.Condition, LastHeartbeatTime: now, LastTransitionTime: now}
	switch {
	case t.pressure == pressed && was != corev1.ConditionTrue:
		condition.Status, condition.Reason = corev1.ConditionTrue, "NoPodAddresses"
		if t.supply == nodestate.Cooling {
			condition.Reason = "PodAddressesCooling"
		}
		condition.Message = nodestate.Clip(describeFull(t.last.State) + "; run: " + m.command("check", n.Name))
	case t.pressure == relieved && was != corev1.ConditionFalse:
		condition.Status, condition.Reason = corev1.ConditionFalse, "PodAddressesAvailable"
		condition.Message = "a new pod would get an address"
	case t.pressure == unknown && was != corev1.ConditionUnknown && was != "":
		condition.Status, condition.Reason = corev1.ConditionUnknown, "AgentNotAnswering"
		condition.Message = "the node's ipam-agent does not say; run: kubectl get ipamnode -o wide " + n.Name
	default:
		return c
	}
	c.condition = &condition
	return c
}

func describeFull(state nodestate.State) string {
	network, set, found := state.Fullest()
	if !found {
		return "a new pod would get no address"
	}
	return fmt.Sprintf("a new pod would get no address: network %s has %d of its %s in use, and %d cooling",
		network.Name, set.Used, set.Capacity, set.Cooling)
}

// markNode brings the Node's taint and condition into line. Neither waits for the other to succeed.
func (m *Monitor) markNode(ctx context.Context, api *kubernetes.Clientset, n *node) (errs error) {
	object := m.cachedNode(ctx, n)
	if object == nil {
		return nil
	}
	c := m.changeFor(object, n.snapshot())
	version := object.ResourceVersion
	if c.taints != nil {
		patched, err := c.taints.send(ctx, api, n.name)
		if err == nil {
			version = patched.ResourceVersion
		}
		errs = err
	}
	if c.dropsCondition && errs == nil { // it goes last, since its absence tells kubectl ipam wait that all is off
		errs = dropCondition(ctx, api, n.name)
	}
	if c.condition == nil {
		return client.IgnoreNotFound(errs)
	}
	var patch struct {
		Metadata metav1.ObjectMeta `json:"metadata"`
		Status   struct {
			Conditions []*corev1.NodeCondition `json:"conditions"`
		} `json:"status"`
	}
	patch.Metadata.ResourceVersion, patch.Status.Conditions = version, []*corev1.NodeCondition{c.condition}
	body, err := json.Marshal(patch)
	if err == nil {
		_, err = api.CoreV1().Nodes().PatchStatus(ctx, n.name, body)
	}
	if err == nil && c.condition.Status == corev1.ConditionTrue {
		m.tell(n, corev1.EventTypeWarning, string(installed.Condition), c.condition.Message)
	} else if err == nil && c.wasPressed {
		m.tell(n, corev1.EventTypeNormal, c.condition.Reason, c.condition.Message)
	}
	return client.IgnoreNotFound(cmp.Or(err, errs))
}
