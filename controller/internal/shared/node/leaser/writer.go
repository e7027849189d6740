package leaser

import (
	"bytes"
	"context"
	"encoding/json"
	"log/slog"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
)

// This file writes the node's IPAMRequest, in the background. Of several versions in quick succession, only the last is written.

const (
	// listDelay is how long a change that nobody waits for is held back, so that one write does for a burst of pods.
	listDelay = 250 * time.Millisecond
	// namesakePause is between two writes while another machine with this node's name writes the request too.
	namesakePause = 2 * time.Second
)

// writer is the part of a cluster that is about the request.
type writer struct {
	request *v1alpha1.IPAMRequest
	wanted  *v1alpha1.RequestSpec
	// differsSince is when wanted last began to differ from the request, and writtenAt when that was last written.
	differsSince, writtenAt time.Time
	writeErr                error
}

// putRequest is called with c.mu held. The watch can lag behind the answer to our own write.
func (c *cluster) putRequest(r *v1alpha1.IPAMRequest) bool {
	isNews := c.request == nil || (!resource.IsOlder(r, c.request) && r.ResourceVersion != c.request.ResourceVersion)
	if isNews {
		c.request = r
	}
	return isNews
}

// publish has the node's IPAMRequest say this.
func (c *cluster) publish(spec v1alpha1.RequestSpec) {
	c.mu.Lock()
	c.wanted = &spec
	c.mu.Unlock()
	wake(c.due)
}

// flush returns once the request says what was last published, or ctx has ended.
func (c *cluster) flush(ctx context.Context) {
	for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
		c.mu.Lock()
		_, isNeeded := c.nextWrite()
		c.mu.Unlock()
		if !isNeeded {
			return
		}
		wake(c.due)
	}
}

func (c *cluster) keepWriting(ctx context.Context) {
	for later := time.After(time.Hour); ; {
		select {
		case <-ctx.Done():
			return
		case <-c.due:
		case <-later:
		}
		c.mu.Lock()
		at, isNeeded := c.nextWrite()
		old, spec := c.request, c.wanted
		c.mu.Unlock()
		switch {
		case !isNeeded:
		case time.Until(at) > 0:
			later = time.After(time.Until(at))
		case c.write(ctx, old, *spec) != nil:
			later = time.After(retryPause)
		}
	}
}

// nextWrite is called with c.mu held, and says whether the request must be written, and when.
func (c *cluster) nextWrite() (at time.Time, isNeeded bool) {
	old := c.request
	if c.wanted == nil || c.errs[c.api.Requests.Name] != nil || (old != nil && isSame(old.Spec, *c.wanted)) {
		c.differsSince = time.Time{}
		return at, false
	}
	if c.differsSince.IsZero() {
		c.differsSince = time.Now()
	}
	switch {
	case old != nil && old.Spec.Boot != c.wanted.Boot:
		return c.writtenAt.Add(namesakePause), true
	case old == nil || mustWriteNow(old.Spec, *c.wanted):
		return at, true
	}
	return c.differsSince.Add(listDelay), true
}

// mustWriteNow reports whether a pod or the monitor waits for something that next has and old lacks.
func mustWriteNow(old, next v1alpha1.RequestSpec) bool {
	isNewAsk := func(ask v1alpha1.Ask) bool {
		return !slices.ContainsFunc(old.Open, func(other v1alpha1.Ask) bool { return other.ID == ask.ID })
	}
	isNewReturn := func(r v1alpha1.Return) bool {
		return !slices.ContainsFunc(old.Returns, func(other v1alpha1.Return) bool { return other.UID == r.UID })
	}
	return slices.ContainsFunc(next.Open, isNewAsk) || slices.ContainsFunc(next.Returns, isNewReturn) || !slices.Equal(old.RollCalls, next.RollCalls)
}

// write names the version that it replaces, so a write that was delayed cannot open a closed request again.
func (c *cluster) write(ctx context.Context, old *v1alpha1.IPAMRequest, spec v1alpha1.RequestSpec) error {
	request, write := &v1alpha1.IPAMRequest{Spec: spec}, c.api.Requests.Create
	request.Name = c.node
	if old != nil {
		request.ObjectMeta, write = *old.ObjectMeta.DeepCopy(), c.api.Requests.Update
		// This makes the API server stop tracking who has set each field, which is much of the time that an ADD waits for the write.
		request.ManagedFields = []metav1.ManagedFieldsEntry{{}}
	}
	metav1.SetMetaDataLabel(&request.ObjectMeta, v1alpha1.NoBackupLabel, "true")
	written, err := write(ctx, request)
	if resource.IsLostRace(err) { // the watch will bring the new version, and wake the leaser
		return err
	}
	c.updateIf(func() bool {
		if err != nil && c.writeErr == nil && ctx.Err() == nil {
			slog.Error("cannot write the node's IPAMRequest", "error", err)
		}
		if c.writeErr = err; err == nil && c.request == old {
			c.request = written
		}
		c.differsSince, c.writtenAt = time.Time{}, time.Now()
		return false // the leaser has nothing to learn from its own words
	})
	return err
}

func isSame(a, b v1alpha1.RequestSpec) bool {
	x, _ := json.Marshal(a) // they are plain data
	y, _ := json.Marshal(b)
	return bytes.Equal(x, y)
}
