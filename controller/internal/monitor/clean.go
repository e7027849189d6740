package monitor

import (
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/ipamlocal/ipam-local/controller/internal/ipamnode"
	"github.com/ipamlocal/ipam-local/controller/internal/paged"
)

// Clean removes our taints from every Node. With everything, it removes our conditions and the IPAMNodes too.
func Clean(ctx context.Context, api kubernetes.Interface, taintKey string, everything bool) error {
	nodes, err := paged.List(ctx, api.CoreV1().Nodes().List, slim)
	if err != nil {
		return fmt.Errorf("list the Nodes: %w", err)
	}
	var errs []error
	for i := range nodes.Items {
		n := &nodes.Items[i]
		errs = append(errs, client.IgnoreNotFound(untaint(ctx, api, n, taintKey)))
		if everything && conditionOf(n) != "" {
			patch := fmt.Sprintf(`{"status":{"conditions":[{"type":%q,"$patch":"delete"}]}}`, Condition)
			_, err := api.CoreV1().Nodes().PatchStatus(ctx, n.Name, []byte(patch))
			errs = append(errs, client.IgnoreNotFound(err))
		}
	}
	if everything {
		deleted := api.CoreV1().RESTClient().Delete().AbsPath(ipamnode.Path).Do(ctx)
		errs = append(errs, client.IgnoreNotFound(deleted.Error()))
	}
	return errors.Join(errs...)
}

func untaint(ctx context.Context, api kubernetes.Interface, n *corev1.Node, key string) error {
	return retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		patch := patchTaints(n, key, false)
		if patch == nil {
			return nil
		}
		_, err := patch.send(ctx, api, n.Name)
		if err == nil {
			return nil
		} else if current, getErr := api.CoreV1().Nodes().Get(ctx, n.Name, metav1.GetOptions{}); getErr == nil {
			n = current
		}
		return err
	})
}
