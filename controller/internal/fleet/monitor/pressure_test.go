package monitor

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ipamlocal/ipam-local/internal/nodestate"
)

// modelNode has three addresses, and pods that ask for one again and again.
type modelNode struct {
	*rand.Rand
	free, cooling int
	lastGrant     time.Time
	// refused has, for each pod, the time in its last Event. started is whether it has had an address since.
	refused [4]time.Time
	started [4]bool
}

func (n *modelNode) step(now time.Time, busy bool) {
	switch pod := n.IntN(len(n.started)); {
	case n.started[pod] && busy && n.IntN(8) == 0: // it ends, and another takes its place
		n.started[pod], n.refused[pod], n.cooling = false, time.Time{}, n.cooling+1
	case n.cooling > 0 && n.IntN(4) == 0:
		n.cooling, n.free = n.cooling-1, n.free+1
	case !n.started[pod] && n.free > 0:
		n.started[pod], n.free, n.lastGrant = true, n.free-1, now
	case !n.started[pod]:
		n.refused[pod] = now.Truncate(time.Second)
	}
}

func (n *modelNode) answer() Answer {
	state := nodestate.State{Supply: nodestate.None, LastGrant: n.lastGrant}
	if n.free > 0 {
		state.Supply = nodestate.Available
	} else if n.cooling > 0 {
		state.Supply = nodestate.Cooling
	}
	return Answer{Agent: v1alpha1.Answering, State: state}
}

// The monitor sees every pod as Pending, as it does when kubelet is late with a status. Its answers are late or
// lost, and it restarts. The node goes on in between.
func TestTaintDoesNotFlapAndNoStartedPodIsEvicted(t *testing.T) {
	evictions, reliefs := 0, 0
	for seed := range uint64(300) {
		n, now := &modelNode{Rand: rand.New(rand.NewPCG(seed, 0)), free: 3 + int(seed%2)}, time.Unix(1e9, 0)
		n.free -= int(seed / 2 % 2)
		track, busy := newTracker(now, false), true
		var sawNoRoom time.Time
		pass := func(steps int) {
			for range steps {
				now = now.Add(PollEvery / 3)
				n.step(now, busy)
			}
		}
		for range 400 {
			wasPressed := track.pressure == pressed
			switch n.IntN(40) {
			case 0:
				track = newTracker(now, wasPressed)
			case 1:
				busy = !busy
			case 2:
				n.free, n.cooling, n.started, n.refused = n.IntN(8), 0, [4]bool{}, [4]time.Time{} // a new range
			}
			asked, answer, isLate := now, n.answer(), n.IntN(8) == 0
			if n.IntN(10) == 0 {
				answer = Answer{Agent: v1alpha1.Silent}
			} else if answer.State.Supply != nodestate.Available {
				sawNoRoom = asked
			}
			if isLate {
				pass(2 + n.IntN(3))
			}
			track.note(answer, asked, now)
			switch {
			case answer.State.Supply == nodestate.None && track.pressure != pressed:
				t.Fatalf("seed %d: a full node is not under pressure", seed)
			case !wasPressed && track.pressure == pressed && !sawNoRoom.Equal(asked):
				t.Fatalf("seed %d: a node with room came under pressure", seed)
			case wasPressed && track.pressure == relieved:
				if reliefs++; now.Sub(sawNoRoom) < roomCounts {
					t.Fatalf("seed %d: the taint went %s after the node was seen full", seed, now.Sub(sawNoRoom))
				}
			}
			for pod, refused := range n.refused {
				if track.mayEvict(refused, now) {
					if evictions++; n.started[pod] {
						t.Fatalf("seed %d: pod %d has started, and would be evicted", seed, pod)
					}
				}
			}
			pass(3)
		}
	}
	if evictions == 0 || reliefs == 0 {
		t.Fatalf("the model came to %d evictions and %d reliefs", evictions, reliefs)
	}
}

func TestOnlyPodsThatWouldStartElsewhereAreMoved(t *testing.T) {
	stuck := func() *corev1.Pod {
		owner := metav1.OwnerReference{APIVersion: "apps/v1", Kind: "ReplicaSet", Controller: new(true)}
		return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{OwnerReferences: []metav1.OwnerReference{owner}}, Status: corev1.PodStatus{Phase: corev1.PodPending}}
	}
	if !mayBeMoved(stuck(), DefaultTaintKey) {
		t.Fatal("a stuck pod of a Deployment stays")
	}
	for name, change := range map[string]func(*corev1.Pod){
		"bare":          func(p *corev1.Pod) { p.OwnerReferences = nil },
		"static":        func(p *corev1.Pod) { p.OwnerReferences[0].Kind = "Node" },
		"DaemonSet":     func(p *corev1.Pod) { p.OwnerReferences[0].Kind = "DaemonSet" },
		"Job":           func(p *corev1.Pod) { p.OwnerReferences[0].Kind = "Job" },
		"running":       func(p *corev1.Pod) { p.Status.Phase = corev1.PodRunning },
		"with an IP":    func(p *corev1.Pod) { p.Status.PodIP = "10.0.0.2" },
		"host network":  func(p *corev1.Pod) { p.Spec.HostNetwork = true },
		"in init":       func(p *corev1.Pod) { p.Status.InitContainerStatuses = []corev1.ContainerStatus{{RestartCount: 1}} },
		"tolerates all": func(p *corev1.Pod) { p.Spec.Tolerations = []corev1.Toleration{{Operator: corev1.TolerationOpExists}} },
	} {
		pod := stuck()
		if change(pod); mayBeMoved(pod, DefaultTaintKey) {
			t.Errorf("%s: it would be evicted", name)
		}
	}
}
