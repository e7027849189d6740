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

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/installed"
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/ipamnode"
)

// Clean removes our taints from every Node. With everything, it removes our conditions and the IPAMNodes too.
func Clean(ctx context.Context, api kubernetes.Interface, taintKey string, everything bool) error {
	nodes, err := installed.Nodes(ctx, api, "")
	if err != nil {
		return err
	}
	var errs []error
	for _, n := range nodes {
		errs = append(errs, client.IgnoreNotFound(untaint(ctx, api, n, taintKey)))
		if everything && conditionOf(n) != "" {
			errs = append(errs, client.IgnoreNotFound(dropCondition(ctx, api, n.Name)))
		}
	}
	if everything {
		deleted := api.CoreV1().RESTClient().Delete().AbsPath(ipamnode.Path).Do(ctx)
		errs = append(errs, client.IgnoreNotFound(deleted.Error()))
	}
	return errors.Join(errs...)
}

func dropCondition(ctx context.Context, api kubernetes.Interface, node string) error {
	patch := fmt.Sprintf(`{"status":{"conditions":[{"type":%q,"$patch":"delete"}]}}`, installed.Condition)
	_, err := api.CoreV1().Nodes().PatchStatus(ctx, node, []byte(patch))
	return err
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
		}
		if current, getErr := api.CoreV1().Nodes().Get(ctx, n.Name, metav1.GetOptions{}); getErr == nil {
			n = current
		}
		return err
	})
}
