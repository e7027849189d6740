package nodes

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/ipamlocal/ipam-local/controller/internal/paged"
)

// Slim returns what drops most of a Node's size. It keeps the labels that have one of the keys.
func Slim(labelKeys []string) func(runtime.Object) {
	return func(object runtime.Object) {
		n, isNode := object.(*corev1.Node)
		if !isNode {
			return
		}
		var labels map[string]string
		for _, key := range labelKeys {
			if value, found := n.Labels[key]; found && labels == nil {
				labels = map[string]string{key: value}
			} else if found {
				labels[key] = value
			}
		}
		var status corev1.NodeStatus
		if pods, known := n.Status.Capacity[corev1.ResourcePods]; known {
			status.Capacity = corev1.ResourceList{corev1.ResourcePods: pods}
		}
		n.Spec.Taints = slices.DeleteFunc(n.Spec.Taints, func(t corev1.Taint) bool { return t.Key != Uninitialized })
		n.Status, n.ManagedFields, n.Labels, n.Annotations = status, nil, labels, nil
	}
}

// List reads every Node as it is now.
func (a API) List(ctx context.Context) ([]Node, error) {
	list, err := paged.List(ctx, a.Client.Nodes().List, a.Slim)
	if err != nil {
		return nil, err
	}
	all := make([]Node, len(list.Items))
	for i := range list.Items {
		all[i] = Of(&list.Items[i])
	}
	return all, nil
}
