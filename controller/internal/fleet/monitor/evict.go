package monitor

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"
)

// refusal is in host-local's message for a full range, and so in ours.
const refusal = "no IP addresses available"

// mayBeMoved reports whether a pod has never started, and whether its owner would make another elsewhere.
func mayBeMoved(pod *corev1.Pod, taintKey string) bool {
	owner := metav1.GetControllerOf(pod)
	hasStarted := func(s corev1.ContainerStatus) bool {
		return s.State.Waiting == nil || s.ContainerID != "" || s.RestartCount > 0 ||
			s.LastTerminationState != corev1.ContainerState{}
	}
	hasSandbox := func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReadyToStartContainers && c.Status == corev1.ConditionTrue
	}
	wouldReturn := func(t corev1.Toleration) bool {
		return (t.Key == taintKey || t.Key == "") && (t.Effect == "" || t.Effect == corev1.TaintEffectNoSchedule)
	}
	// The scheduler leaves no such entry. A pod whose template names its node returns there in spite of any taint.
	namesItsNode := func(e metav1.ManagedFieldsEntry) bool {
		return strings.Contains(e.FieldsV1.GetRawString(), `"f:nodeName"`)
	}
	if owner == nil || owner.APIVersion != "apps/v1" || (owner.Kind != "ReplicaSet" && owner.Kind != "StatefulSet") {
		return false
	}
	containers := slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses)
	isStuck := pod.Status.Phase == corev1.PodPending && pod.Status.PodIP == "" && !pod.Spec.HostNetwork &&
		!slices.ContainsFunc(containers, hasStarted) && !slices.ContainsFunc(pod.Status.Conditions, hasSandbox)
	return isStuck && pod.DeletionTimestamp == nil &&
		!slices.ContainsFunc(pod.Spec.Tolerations, wouldReturn) && !slices.ContainsFunc(pod.ManagedFields, namesItsNode)
}

// lastRefusal returns when kubelet last reported that the pod got no address, by the node's clock.
func lastRefusal(events []corev1.Event) (last time.Time) {
	for _, e := range events {
		if strings.Contains(e.Message, refusal) && e.LastTimestamp.After(last) {
			last = e.LastTimestamp.Time
		}
	}
	return last
}

// evictStuck reads the pods as they are now, and asks the agent again just before each eviction.
func (m *Monitor) evictStuck(ctx context.Context, api *kubernetes.Clientset, n *node) error {
	object := m.cachedNode(ctx, n)
	// Without the taint, the next pod would come back.
	if object == nil || patchTaints(object, m.TaintKey, true) != nil {
		return nil
	}
	pods, err := api.CoreV1().Pods("").List(ctx, metav1.ListOptions{
		FieldSelector:   "status.phase=Pending,spec.nodeName=" + n.name,
		ResourceVersion: "0", // the eviction checks the version
	})
	if err != nil {
		return fmt.Errorf("list its pods: %w", err)
	}
	for i := range pods.Items {
		pod := &pods.Items[i]
		if !mayBeMoved(pod, m.TaintKey) || n.wasJustRefused(pod) || m.evictionRate.Tokens() < 1 {
			continue
		}
		events, err := api.CoreV1().Events(pod.Namespace).List(ctx, metav1.ListOptions{
			FieldSelector: "reason=FailedCreatePodSandBox,involvedObject.uid=" + string(pod.UID),
		})
		if err != nil {
			return fmt.Errorf("list a pod's Events: %w", err)
		}
		n.polling.Lock()
		m.poll(ctx, n)
		n.polling.Unlock()
		t := n.snapshot()
		if !t.mayEvict(lastRefusal(events.Items), time.Now()) || !m.leads() || !m.evictionRate.Allow() {
			continue
		}
		// A webhook may refuse this pod's eviction for good, and that must not hold up the next pod's.
		if err := m.evict(ctx, api, n, pod); client.IgnoreNotFound(err) != nil && !apierrors.IsConflict(err) {
			log.FromContext(ctx).Error(err, "cannot evict", "node", n.name, "pod", pod.Namespace+"/"+pod.Name)
			n.noteRefusal(pod)
		}
	}
	return nil
}

// refusalCounts is how long a pod is left alone after its eviction has failed. Each try uses up the cluster's rate.
const refusalCounts = time.Minute

func (n *node) wasJustRefused(pod *corev1.Pod) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	maps.DeleteFunc(n.refusedAt, func(_ types.UID, at time.Time) bool { return time.Since(at) > refusalCounts })
	return !n.refusedAt[pod.UID].IsZero()
}

func (n *node) noteRefusal(pod *corev1.Pod) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.refusedAt == nil {
		n.refusedAt = map[types.UID]time.Time{}
	}
	n.refusedAt[pod.UID] = time.Now()
}

// evict makes one try, and a short one. A later try would rest on an old answer.
func (m *Monitor) evict(ctx context.Context, api *kubernetes.Clientset, n *node, pod *corev1.Pod) error {
	eviction := &policyv1.Eviction{
		ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name},
		DeleteOptions: &metav1.DeleteOptions{
			Preconditions: &metav1.Preconditions{UID: &pod.UID, ResourceVersion: &pod.ResourceVersion},
		},
	}
	ctx, cancel := context.WithTimeout(ctx, 2*evictFresh)
	defer cancel()
	err := api.CoreV1().RESTClient().Post().
		Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("eviction").
		Body(eviction).MaxRetries(0).Do(ctx).Error()
	if err == nil {
		m.evicted.Inc()
		log.FromContext(ctx).Info("evicted", "node", n.name, "pod", pod.Namespace+"/"+pod.Name)
		// client-go would merge Events that differ only in their note. The related pod keeps them apart.
		related := &corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID}
		m.events.Eventf(n.reference(), related, corev1.EventTypeNormal, "EvictedStuckPod", "Evict",
			"evicted %s/%s, which never got an address here", pod.Namespace, pod.Name)
	}
	return err
}
