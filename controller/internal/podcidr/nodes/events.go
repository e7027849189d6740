package nodes

import (
	"context"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/events"
)

// Reason names a kind of Event.
type Reason string

// All but Assigned are warnings.
const (
	Assigned         Reason = "CIDRsAssigned"
	Exhausted        Reason = "CIDRNotAvailable"
	NoPool           Reason = "NoPoolSelectsNode"
	AwaitingLabels   Reason = "WaitingForLabels"
	AwaitingCapacity Reason = "WaitingForCapacity"
	Waiting          Reason = "WaitingForPrefix"
	Skipped          Reason = "UnsupportedProviderID"
	TooSmall         Reason = "CIDRTooSmall"
	Overlap          Reason = "CIDROverlap"
	Failed           Reason = "CIDRAssignmentFailed"
)

const (
	// maxNote is the API server's limit on an Event's text.
	maxNote = 1024
	// lull is how long no Node must have been served before the Events about those that were are posted.
	lull = 250 * time.Millisecond
)

// Teller posts Events in the background. Each is a write, as an assignment is, and a busy API server would
// serve a backlog of Nodes at half the pace. So good news waits until the backlog is gone.
type Teller struct {
	Recorder events.EventRecorder

	mu       sync.Mutex
	goodNews []func()
	lastGood time.Time
}

// Tell names no resourceVersion, so that repeats fold into one Event.
func (t *Teller) Tell(node Node, reason Reason, note string) {
	about := &corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}
	post := func(kind string) {
		t.Recorder.Eventf(about, nil, kind, string(reason), "AssignCIDRs", "%s",
			strings.ToValidUTF8(note[:min(len(note), maxNote)], ""))
	}
	if reason != Assigned {
		post(corev1.EventTypeWarning)
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.goodNews = append(t.goodNews, func() { post(corev1.EventTypeNormal) })
	t.lastGood = time.Now()
}

// Run posts the good news until ctx ends: 40 a second in a lull, and otherwise one.
func (t *Teller) Run(ctx context.Context) error {
	const perSecond = 40
	ticker := time.NewTicker(time.Second / perSecond)
	defer ticker.Stop()
	for tick := 0; ctx.Err() == nil; tick++ {
		<-ticker.C
		t.mu.Lock()
		if len(t.goodNews) > 0 && (time.Since(t.lastGood) > lull || tick%perSecond == 0) {
			t.goodNews[0]()
			t.goodNews = t.goodNews[1:]
		}
		t.mu.Unlock()
	}
	return nil
}
