package monitor

import (
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/ipamnode"
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/overlap"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
	"github.com/ipamlocal/ipam-local/internal/output"
)

// This file decides, from a node's answers alone, whether it is under pressure and whether pods may be evicted.

const (
	// PollEvery is how often each agent is asked.
	PollEvery = 3 * time.Second
	// coolingCounts is how long only cooling addresses must be left before that is pressure. roomCounts is how
	// long there must be room before it is over. Together they keep a node at its limit from flapping.
	coolingCounts, roomCounts = 5 * time.Second, 15 * time.Second
	// silenceCounts is how long an agent may say nothing useful before all that it has said is forgotten.
	silenceCounts = 25 * time.Second
	// evictAfter gives the scheduler time to see the taint. evictFresh is how old an answer may be for an eviction.
	evictAfter, evictFresh = 5 * time.Second, time.Second
)

// pressure is the value of the Node condition.
type pressure uint8

const (
	// undecided leaves the Node as it is: the monitor has only just begun.
	undecided pressure = iota
	relieved
	pressed
	unknown
)

// tracker follows one node.
type tracker struct {
	pressure pressure
	// since is when the pressure began.
	since time.Time
	// last is the latest answer that came from the agent, and failure the latest of any other kind since.
	last, failure Answer
	answeredAt    time.Time
	// supply is the last that was known, since supplySince. heardAt is when it was last confirmed.
	supply               nodestate.Supply
	supplySince, heardAt time.Time
	// overlap describes a range that other nodes have too, or is "".
	overlap string
}

// newTracker starts from what the Node shows, so that a restart of the monitor changes nothing.
func newTracker(now time.Time, wasPressed bool) tracker {
	t := tracker{heardAt: now, answeredAt: now}
	if wasPressed {
		t.pressure, t.since = pressed, now
	}
	return t
}

// note takes the answer to a poll that began at a time.
func (t *tracker) note(a Answer, asked, now time.Time) {
	t.failure = a
	if a.Agent == v1alpha1.Answering {
		t.last, t.failure, t.answeredAt = a, Answer{}, asked
	}
	if supply := a.State.Supply; a.Agent == v1alpha1.Answering && supply != nodestate.Unknown {
		t.heardAt = asked
		if supply != t.supply {
			t.supply, t.supplySince = supply, asked
		}
	} else if t.supply == nodestate.Available { // room counts only while it is seen
		t.supplySince = now
	}
	next, lasted := t.pressure, t.heardAt.Sub(t.supplySince)
	switch isCurrent := t.heardAt.Equal(asked); {
	case now.Sub(t.heardAt) >= silenceCounts:
		next, t.supply = unknown, ""
	case !isCurrent:
	case t.supply == nodestate.None, t.supply == nodestate.Cooling && lasted >= coolingCounts:
		next = pressed
	case t.pressure != pressed, t.supply == nodestate.Available && lasted >= roomCounts:
		next = relieved
	}
	if next != t.pressure {
		t.pressure, t.since = next, now
	}
}

// status returns what the IPAMNode should say. It reports false while that is too early to tell.
func (t *tracker) status(now time.Time) (v1alpha1.NodeStatus, bool) {
	isLasting := now.Sub(t.answeredAt) >= silenceCounts || t.failure.Agent == v1alpha1.Garbled
	if t.failure.Agent != "" && isLasting {
		return v1alpha1.NodeStatus{Agent: t.failure.Agent, Pod: t.failure.Pod, Message: t.failure.Why}, true
	}
	state := t.last.State
	if t.overlap != "" {
		shared := output.Problem{Code: "overlap", Message: nodestate.Clip(t.overlap), Remedy: overlap.Remedy}
		state.Problems = append(slices.Clone(state.Problems), shared)
	}
	return ipamnode.StatusOf(t.last.Pod, state), t.last.Agent != ""
}

// mayEvict reports whether a pod that was last refused an address at a time, by the node's own clock,
// surely has none. It has none if no address has been given since. An Event's time is in whole seconds.
func (t *tracker) mayEvict(refused, now time.Time) bool {
	state := t.last.State
	return t.wantsEvictions(now) && !state.LastGrant.IsZero() && refused.After(state.LastGrant.Add(time.Second))
}

func (t *tracker) wantsEvictions(now time.Time) bool {
	return t.pressure == pressed && now.Sub(t.since) >= evictAfter && t.failure.Agent == "" &&
		t.last.State.Supply == nodestate.None && now.Sub(t.answeredAt) <= evictFresh
}
