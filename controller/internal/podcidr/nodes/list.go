package nodes

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/pager"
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

// List reads every Node as it is now, a page at a time.
func (a API) List(ctx context.Context) (all []Node, _ error) {
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		options.TimeoutSeconds = new(int64(30))
		return a.Client.Nodes().List(ctx, options)
	})
	pages.PageBufferSize = 0
	err := pages.EachListItem(ctx, metav1.ListOptions{}, func(object runtime.Object) error {
		a.Slim(object)
		all = append(all, Of(object.(*corev1.Node)))
		return nil
	})
	return all, err
}
