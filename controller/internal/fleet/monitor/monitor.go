// Package monitor polls each node's agent, and shows in the cluster what it hears: as an IPAMNode,
// a Node condition and Events, and if it is asked to, as a taint and by evicting stuck pods.
package monitor

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/events"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/installed"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/boot"
	"github.com/ipamlocal/ipam-local/internal/advice"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
)

// OnFull is what the monitor does about a node that has no address to give. Each does what the one before it does.
type OnFull string

// Its values.
const (
	Report OnFull = "report"
	Taint  OnFull = "taint"
	Evict  OnFull = "evict"
)

// DefaultTaintKey has the prefix of the taints that the Cluster Autoscaler leaves off the nodes that it plans.
const DefaultTaintKey = "status-taint.cluster-autoscaler.kubernetes.io/ipam-full"

// Options are the monitor's flags.
type Options struct {
	// Namespace is the agents'. A pod elsewhere is no agent, whatever its labels.
	Namespace string
	OnFull    OnFull
	TaintKey  string
	// EvictionsPerMinute is for the whole cluster.
	EvictionsPerMinute int
	// Leaving takes every taint and condition off the Nodes, for an uninstall that runs no hook.
	Leaving bool
}

// Monitor follows every Node that can run an agent.
type Monitor struct {
	Options
	cache  cache.Cache
	events events.EventRecorder
	// leads reports whether no other monitor can have begun.
	leads func() bool
	// Each lane has a client and a rate limit of its own, so that no taint waits behind 5,000 IPAMNodes.
	urgent, conditions, records, evictions lane
	evictionRate                           *rate.Limiter
	evicted                                prometheus.Counter

	mu    sync.Mutex
	nodes map[string]*node
}

// node is what the monitor keeps of one.
type node struct {
	name string
	uid  types.UID
	// polling is held during a poll, and guards poller.
	polling sync.Mutex
	poller  Poller

	// mu guards the rest.
	mu sync.Mutex
	tracker
	agent   Agent
	written written
	// isTainted is as the Node shows it.
	isTainted bool
	// refusedAt has when the eviction of each of its pods last failed.
	refusedAt map[types.UID]time.Time
}

type lane struct {
	workqueue.TypedRateLimitingInterface[string]
	api *kubernetes.Clientset
}

// CacheOptions are for the manager that the monitor runs in.
func CacheOptions(namespace string) cache.Options {
	options := boot.SlimCache(slim)
	agents, _ := labels.Parse(installed.AgentLabel) // both are constants
	realNodes, _ := labels.Parse(installed.RealNodes)
	options.ByObject = map[client.Object]cache.ByObject{
		&corev1.Node{}: {Label: realNodes},
		&corev1.Pod{}:  {Label: agents, Namespaces: map[string]cache.Config{namespace: {}}},
	}
	return options
}

// slim keeps only what the monitor reads.
func slim(object runtime.Object) {
	switch o := object.(type) {
	case *corev1.Node:
		o.Labels, o.Annotations = nil, only(o.Annotations, installed.TaintAnnotation)
		conditions := slices.DeleteFunc(o.Status.Conditions,
			func(c corev1.NodeCondition) bool { return c.Type != installed.Condition && c.Type != corev1.NodeReady })
		o.ManagedFields = nil
		o.Status = corev1.NodeStatus{Conditions: append([]corev1.NodeCondition(nil), conditions...)}
	case *corev1.Pod:
		var ports []corev1.ContainerPort
		for _, c := range o.Spec.Containers {
			ports = append(ports, c.Ports...)
		}
		o.ManagedFields, o.Annotations, o.OwnerReferences = nil, nil, nil
		o.Labels = only(o.Labels, "app.kubernetes.io/name")
		o.Spec = corev1.PodSpec{NodeName: o.Spec.NodeName, Containers: []corev1.Container{{Ports: ports}}}
		o.Status = corev1.PodStatus{Phase: o.Status.Phase, PodIP: o.Status.PodIP}
	case *metav1.PartialObjectMetadata:
		o.ManagedFields = nil
	}
}

func only(all map[string]string, key string) map[string]string {
	if value, found := all[key]; found {
		return map[string]string{key: value}
	}
	return nil
}

// New returns a monitor that is yet to run.
func New(m manager.Manager, cluster *rest.Config, leads func() bool, options Options) (*Monitor, error) {
	const evictionBurst = 10
	monitor := &Monitor{
		Options: options, cache: m.GetCache(), events: m.GetEventRecorder(installed.Monitor), leads: leads,
		nodes: map[string]*node{},
		evictionRate: rate.NewLimiter(rate.Limit(options.EvictionsPerMinute)/60,
			min(evictionBurst, options.EvictionsPerMinute)),
		evicted: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "ipam_monitor_evictions_total", Help: "Stuck pods that were evicted.",
		}),
	}
	cluster = rest.CopyConfig(cluster)
	cluster.Timeout = 10 * time.Second
	for _, l := range []*lane{&monitor.urgent, &monitor.conditions, &monitor.records, &monitor.evictions} {
		backOff := workqueue.NewTypedItemExponentialFailureRateLimiter[string](100*time.Millisecond, 30*time.Second)
		api, err := kubernetes.NewForConfig(cluster)
		if err != nil {
			return nil, err
		}
		*l = lane{workqueue.NewTypedRateLimitingQueue(backOff), api}
	}
	return monitor, nil
}

// Run polls and writes until ctx ends. Only a leader calls it.
func (m *Monitor) Run(ctx context.Context) error {
	const workers = 4
	var running sync.WaitGroup
	defer running.Wait()
	for l, job := range map[*lane]func(context.Context, *kubernetes.Clientset, *node) error{
		&m.urgent: m.markNode, &m.conditions: m.markNode, &m.records: m.writeRecord, &m.evictions: m.evictStuck,
	} {
		defer l.ShutDown()
		for range workers {
			running.Go(func() { m.work(ctx, *l, job) })
		}
	}
	for ctx.Err() == nil {
		start := time.Now()
		all, err := m.refresh(ctx)
		if err != nil && ctx.Err() == nil {
			log.FromContext(ctx).Error(err, "cannot read the Nodes and their agents")
		}
		markOverlaps(all)
		// The polls are spread over the round. One that is slow holds up only its own node's next.
		const batches = 30
		for i := range batches {
			for _, n := range all[i*len(all)/batches : (i+1)*len(all)/batches] {
				if n.polling.TryLock() {
					running.Go(func() { defer n.polling.Unlock(); m.poll(ctx, n); m.plan(ctx, n) })
				}
			}
			select {
			case <-ctx.Done():
			case <-time.After(time.Until(start.Add(time.Duration(i+1) * PollEvery / batches))):
			}
		}
	}
	return nil
}

func (m *Monitor) work(ctx context.Context, l lane, job func(context.Context, *kubernetes.Clientset, *node) error) {
	for name, over := l.Get(); !over; name, over = l.Get() {
		m.mu.Lock()
		n := m.nodes[name]
		m.mu.Unlock()
		var err error
		if n != nil && ctx.Err() == nil && m.leads() {
			err = job(ctx, l.api, n)
		}
		if err == nil {
			l.Forget(name)
		} else {
			l.AddRateLimited(name)
		}
		if err != nil && !apierrors.IsConflict(err) && ctx.Err() == nil {
			log.FromContext(ctx).Error(err, "will try again", "node", name)
		}
		l.Done(name)
	}
}

// want queues a node, unless it is waiting for a retry.
func (l lane) want(name string) {
	if l.NumRequeues(name) == 0 {
		l.Add(name)
	}
}

// refresh brings the nodes and their agents up to date with the cache, and returns them in order.
func (m *Monitor) refresh(ctx context.Context) (all []*node, _ error) {
	var (
		nodes corev1.NodeList
		pods  corev1.PodList
	)
	shared := client.UnsafeDisableDeepCopy
	if err := errors.Join(m.cache.List(ctx, &nodes, shared), m.cache.List(ctx, &pods, shared)); err != nil {
		return nil, err
	}
	agents := make(map[string]Agent, len(pods.Items))
	for i := range pods.Items {
		// During an upgrade a node can have two. The one that is leaving has the port until it has gone.
		pod := &pods.Items[i]
		if agent := AgentOf(pod); agent != (Agent{}) &&
			(pod.DeletionTimestamp == nil || agents[pod.Spec.NodeName] == Agent{}) {
			agents[pod.Spec.NodeName] = agent
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	present := make(map[string]*node, len(nodes.Items))
	for i := range nodes.Items {
		object := &nodes.Items[i]
		n := m.nodes[object.Name]
		if n == nil || n.uid != object.UID {
			n = &node{name: object.Name, uid: object.UID,
				tracker: newTracker(time.Now(), conditionOf(object) == corev1.ConditionTrue)}
		}
		n.mu.Lock()
		n.agent = agents[n.name]
		_, n.isTainted = installed.TaintOf(object)
		n.mu.Unlock()
		present[n.name], all = n, append(all, n)
	}
	for name, n := range m.nodes {
		if present[name] != n {
			go func() { n.polling.Lock(); defer n.polling.Unlock(); n.poller.Close() }()
		}
	}
	m.nodes = present
	slices.SortFunc(all, func(a, b *node) int { return strings.Compare(a.name, b.name) })
	return all, nil
}

// poll is called with n.polling held.
func (m *Monitor) poll(ctx context.Context, n *node) {
	n.mu.Lock()
	agent := n.agent
	n.mu.Unlock()
	asked := time.Now()
	answer := n.poller.Poll(ctx, agent)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.note(answer, asked, time.Now())
}

// snapshot returns a copy, which the caller may read at leisure.
func (n *node) snapshot() tracker {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.tracker
}

// plan queues whatever in the cluster disagrees with what is known of n.
func (m *Monitor) plan(ctx context.Context, n *node) {
	t, object := n.snapshot(), m.cachedNode(ctx, n)
	if object == nil {
		return
	}
	if change := m.changeFor(object, t); change.isUrgent() {
		m.urgent.want(n.name)
	} else if change.condition != nil {
		m.conditions.want(n.name)
	}
	if _, due := m.dueRecord(ctx, n); due {
		m.records.want(n.name)
	}
	if m.OnFull == Evict && !m.Leaving && t.wantsEvictions(time.Now()) {
		m.evictions.want(n.name)
	}
}

// cachedNode returns nil if n has gone. The caller must not change the result.
func (m *Monitor) cachedNode(ctx context.Context, n *node) *corev1.Node {
	object := new(corev1.Node)
	if m.cache.Get(ctx, client.ObjectKey{Name: n.name}, object, client.UnsafeDisableDeepCopy) != nil ||
		object.UID != n.uid {
		return nil
	}
	return object
}

// tell posts an Event on the Node in the background.
func (m *Monitor) tell(n *node, kind, reason, note string) {
	m.events.Eventf(n.reference(), nil, kind, reason, "Monitor", "%s", nodestate.Clip(note))
}

func (n *node) reference() *corev1.ObjectReference {
	return &corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: n.name, UID: n.uid}
}

// command is advice for a reader who has only kubectl.
func (m *Monitor) command(words, node string) string {
	return advice.Reader{Node: node, Namespace: m.Namespace}.Command(words)
}
