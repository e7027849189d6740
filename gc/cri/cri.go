// Package cri finds the node's container runtimes and asks them, over CRI v1,
// which sandboxes they have. It is the real [gc.Runtime].
package cri

import (
	"context"
	"time"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/internal/cri"
)

// Runtimes is a [gc.Runtime] that joins the answers of every runtime it finds. It is
// not safe for concurrent use.
type Runtimes cri.Runtimes

var _ gc.LocalRuntime = (*Runtimes)(nil)

func (r *Runtimes) inner() *cri.Runtimes { return (*cri.Runtimes)(r) }

// New returns the runtimes at the endpoints, which are paths or unix:// URLs. With none,
// it finds them as crictl does. timeout is for all the calls to one runtime.
func New(timeout time.Duration, endpoints ...string) (*Runtimes, error) {
	r, err := cri.New(timeout, endpoints...)
	return (*Runtimes)(r), err
}

// Sandboxes implements [gc.Runtime].
func (r *Runtimes) Sandboxes(ctx context.Context) ([]gc.Sandbox, error) {
	return r.inner().Sandboxes(ctx)
}

// PIDs implements [gc.LocalRuntime].
func (r *Runtimes) PIDs() []int { return r.inner().PIDs() }

// Absent reports whether this host has no CRI runtime at all. One that is named, or
// whose socket is stale or does not answer, is not absent.
func (r *Runtimes) Absent(ctx context.Context) bool { return r.inner().Absent(ctx) }

// Info is what a runtime says of its CNI set-up.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
type Info = cri.Info

// Info asks the first runtime that answers.
//
// Deprecated: It is a detail of this module's commands, which no longer use it.
func (r *Runtimes) Info(ctx context.Context) (info Info) { return r.inner().Info(ctx) }
