package leaser

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"maps"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/lending"
	"github.com/ipamlocal/ipam-local/internal/ident"
)

// cluster is a leaser's link to the API server. It watches the ranges, and only this node's leases and request.
type cluster struct {
	node string
	api  lending.API
	// changed wakes the leaser, and due the writer of the request.
	changed, due chan struct{}

	mu      sync.Mutex
	ranges  map[ident.RangeName]*lending.Range
	leases  map[lending.Key]*lending.IPAMLease
	request *lending.IPAMRequest
	wanted  *lending.RequestSpec
	// These say why each watch is not running, and why the last write failed.
	rangesErr, leasesErr, requestErr, writeErr error
}

func newCluster(node string, api lending.API) *cluster {
	notYet := errors.New("the leaser has only just begun")
	return &cluster{
		node: node, api: api, changed: make(chan struct{}, 1), due: make(chan struct{}, 1),
		rangesErr: notYet, leasesErr: notYet, requestErr: notYet,
	}
}

func wake(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default: // it is awake already
	}
}

// update changes what is known, and wakes the leaser.
func (c *cluster) update(change func()) {
	c.mu.Lock()
	change()
	c.mu.Unlock()
	wake(c.changed)
}

// follower keeps a map up to date through put and remove. reset empties it.
func follower[T resource.Object](c *cluster, broken *error, reset func(), put, remove func(T)) resource.Follower[T] {
	return resource.Follower[T]{
		Listed: func(all []T) {
			c.update(func() {
				reset()
				*broken = nil
				for _, object := range all {
					put(object)
				}
			})
		},
		Changed: func(object T) { c.update(func() { put(object) }) },
		Gone:    func(object T) { c.update(func() { remove(object) }) },
		Broken: func(err error) {
			c.update(func() {
				if *broken == nil || (*broken).Error() != err.Error() {
					slog.Warn("out of touch with the API server", "error", err)
				}
				*broken = err
			})
		},
	}
}

func (c *cluster) start(ctx context.Context, running *sync.WaitGroup) {
	running.Go(func() {
		c.api.Ranges.Follow(ctx, follower(c, &c.rangesErr,
			func() { c.ranges = map[ident.RangeName]*lending.Range{} },
			func(r *lending.IPAMRange) { c.ranges[ident.RangeName(r.Name)] = lending.NewRange(r) },
			func(r *lending.IPAMRange) { delete(c.ranges, ident.RangeName(r.Name)) }))
	})
	running.Go(func() {
		// Every node lists when the API server comes back. An old view is safe, since each lease is confirmed before use.
		c.api.Leases.Where("spec.node", c.node).FromCache().Follow(ctx, follower(c, &c.leasesErr,
			func() { c.leases = map[lending.Key]*lending.IPAMLease{} },
			func(l *lending.IPAMLease) { c.leases[l.Key()] = l },
			func(l *lending.IPAMLease) { delete(c.leases, l.Key()) }))
	})
	running.Go(func() {
		c.api.Requests.Where("metadata.name", c.node).Follow(ctx, follower(c, &c.requestErr,
			func() { c.request = nil }, c.putRequest, func(*lending.IPAMRequest) { c.request = nil }))
	})
	running.Go(func() { c.keepWriting(ctx) })
}

// putRequest is called with c.mu held. The watch can lag behind the answer to our own write.
func (c *cluster) putRequest(r *lending.IPAMRequest) {
	if c.request == nil || !resource.IsOlder(r, c.request) {
		c.request = r
	}
}

func (c *cluster) snapshot() lending.Node {
	c.mu.Lock()
	defer c.mu.Unlock()
	n := lending.Node{
		Name: c.node, Ranges: maps.Clone(c.ranges), Leases: maps.Clone(c.leases),
		InTouch: cmp.Or(c.rangesErr, c.leasesErr, c.requestErr) == nil,
	}
	if c.request != nil {
		n.Answers = c.request.Status.Answers
	}
	return n
}

func (c *cluster) describeSilence() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := cmp.Or(c.rangesErr, c.leasesErr, c.requestErr, c.writeErr); err != nil {
		return "the API server did not answer ipam-leaser: " + err.Error()
	}
	return "ipam-monitor did not answer; run: kubectl ipam check"
}

// publish has the node's IPAMRequest say this, in the background. Of several in quick succession, only the last is written.
func (c *cluster) publish(spec lending.RequestSpec) {
	c.mu.Lock()
	c.wanted = &spec
	c.mu.Unlock()
	wake(c.due)
}

func (c *cluster) keepWriting(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.due:
		}
		err := c.write(ctx)
		if apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) { // the watch will bring the new version, and wake the leaser
			continue
		}
		c.mu.Lock()
		isNews := err != nil && c.writeErr == nil
		c.writeErr = err
		c.mu.Unlock()
		if isNews && ctx.Err() == nil {
			slog.Error("cannot write the node's IPAMRequest", "error", err)
		}
		if err != nil {
			time.AfterFunc(retryPause, func() { wake(c.due) })
		}
	}
}

// write names the version that it replaces, so a write that was delayed cannot open a closed request again.
func (c *cluster) write(ctx context.Context) error {
	c.mu.Lock()
	old, spec, isListed := c.request, *c.wanted, c.requestErr == nil
	c.mu.Unlock()
	if !isListed || (old != nil && isSame(old.Spec, spec)) {
		return nil
	}
	request, write := &lending.IPAMRequest{Spec: spec}, c.api.Requests.Create
	request.Name = c.node
	if old != nil {
		request.Meta, write = old.Meta, c.api.Requests.Update
	}
	written, err := write(ctx, request)
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil && c.request == old {
		c.request = written
	}
	return err
}

func isSame(a, b lending.RequestSpec) bool {
	x, _ := json.Marshal(a) // they are plain data
	y, _ := json.Marshal(b)
	return bytes.Equal(x, y)
}
