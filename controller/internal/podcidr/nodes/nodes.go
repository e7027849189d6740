// Package nodes reads and patches Node objects, and posts Events on them.
package nodes

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	typedv1 "k8s.io/client-go/kubernetes/typed/core/v1"
	netutils "k8s.io/utils/net"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

const (
	// FenceAnnotation is what Fence writes, and Assign removes.
	FenceAnnotation = "ipam-controller/takeover"
	timeout         = 30 * time.Second
	// Uninitialized is the taint that a Node has until its cloud has labelled it.
	Uninitialized = "node.cloudprovider.kubernetes.io/uninitialized"
)

// ErrRefused marks a patch that the API server is known not to have applied.
var ErrRefused = errors.New("the API server refused the patch")

// Node is what the controller needs of one. A Node that is gone has no UID.
type Node struct {
	Name            string
	UID             types.UID
	ResourceVersion string
	Created         time.Time
	Deleting        bool
	ProviderID      string
	CIDRs           []netip.Prefix
	// Labels has at least those that pools select by. AwaitsLabels is whether more are to come.
	Labels       map[string]string
	AwaitsLabels bool
	// MaxPods is 0 until kubelet has said.
	MaxPods int64
}

func from(n *corev1.Node, err error) (Node, error) {
	if err != nil {
		return Node{}, client.IgnoreNotFound(err)
	}
	return Of(n), nil
}

// Of returns what the controller needs of n.
func Of(n *corev1.Node) Node {
	node := Node{
		Name: n.Name, UID: n.UID, ResourceVersion: n.ResourceVersion, Created: n.CreationTimestamp.Time,
		Deleting: n.DeletionTimestamp != nil, ProviderID: n.Spec.ProviderID, Labels: n.Labels,
		MaxPods:      n.Status.Capacity.Pods().Value(),
		AwaitsLabels: slices.ContainsFunc(n.Spec.Taints, func(t corev1.Taint) bool { return t.Key == Uninitialized }),
	}
	for _, text := range n.Spec.PodCIDRs {
		// The API server's own parser, which lets leading zeros and host bits in.
		if _, cidr, err := netutils.ParseCIDRSloppy(text); err == nil {
			node.CIDRs = append(node.CIDRs, netip.MustParsePrefix(cidr.String()))
		}
	}
	return node
}

// API is a cluster's Nodes.
type API struct {
	Cache  client.Reader
	Client typedv1.CoreV1Interface
	Slim   func(runtime.Object)
	*Teller
}

// Cached reads a Node as the watch last saw it.
func (a API) Cached(ctx context.Context, name string) (Node, error) {
	var n corev1.Node
	return from(&n, a.Cache.Get(ctx, client.ObjectKey{Name: name}, &n))
}

// Live reads a Node as it is now.
func (a API) Live(ctx context.Context, name string) (Node, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return from(a.Client.Nodes().Get(ctx, name, metav1.GetOptions{}))
}

type mergePatch struct {
	Metadata struct {
		ResourceVersion string             `json:"resourceVersion,omitempty"`
		Annotations     map[string]*string `json:"annotations"`
	} `json:"metadata"`
	Spec corev1.NodeSpec `json:"spec,omitzero"`
}

// send makes one attempt. After a retry inside the client, a refusal could be the
// answer to a patch that the first attempt had applied.
func (a API) send(ctx context.Context, name string, patch mergePatch) (*corev1.Node, error) {
	body, err := json.Marshal(patch)
	if err != nil {
		return nil, err
	}
	var n corev1.Node
	return &n, a.Client.RESTClient().Patch(types.MergePatchType).UseProtobufAsDefault().Resource("nodes").Name(name).
		Body(body).MaxRetries(0).Timeout(timeout).Do(ctx).Into(&n)
}

// Assign sets all of a Node's CIDRs, provided that it has not changed since it was
// read. After any error but ErrRefused, the patch may have been applied, or may yet be.
func (a API) Assign(ctx context.Context, node Node, cidrs []netip.Prefix) error {
	var patch mergePatch
	patch.Metadata.ResourceVersion = node.ResourceVersion
	patch.Metadata.Annotations = map[string]*string{FenceAnnotation: nil}
	patch.Spec.PodCIDR = cidrs[0].String()
	for _, cidr := range cidrs {
		patch.Spec.PodCIDRs = append(patch.Spec.PodCIDRs, cidr.String())
	}
	_, err := a.send(ctx, node.Name, patch)
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok {
		switch status.Status().Code {
		case http.StatusBadRequest, http.StatusUnauthorized, http.StatusForbidden, http.StatusNotFound,
			http.StatusConflict, http.StatusUnprocessableEntity, http.StatusTooManyRequests:
			return fmt.Errorf("%w: %w", ErrRefused, err)
		}
	}
	return err
}

// Fence moves a Node's resourceVersion on, so that no Assign that is still on its
// way can be applied, and returns the Node as it then is. ErrRefused means that a
// policy forbids the patch, and that trying again is of no use.
func (a API) Fence(ctx context.Context, node Node) (Node, error) {
	var patch mergePatch
	patch.Metadata.Annotations = map[string]*string{FenceAnnotation: &node.ResourceVersion}
	fenced, err := from(a.send(ctx, node.Name, patch))
	if apierrors.IsForbidden(err) || apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) {
		return node, fmt.Errorf("%w: %w", ErrRefused, err)
	}
	return fenced, err
}
