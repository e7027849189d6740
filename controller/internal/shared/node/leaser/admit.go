package leaser

import (
	"context"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/nodeplan"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// This file tells the plugin which ranges it may use, and for which namespaces. The plugin then needs nobody to give a spare.

// ShownRange is an IPAMRange as the plugin sees it.
type ShownRange struct {
	Spec []byte
	// Namespaces are those that its selector admits. They stay as they were if this is nil.
	Namespaces map[string]bool
}

// showRanges does nothing while the cluster has not changed, unless an ADD has missed a file.
func (l *Leaser) showRanges(n nodeplan.Node, version int, isMissed bool) error {
	if !n.InTouch || (version == l.shown && !isMissed) {
		return nil
	}
	all := map[ident.RangeName]*ShownRange{}
	for name, r := range n.Ranges {
		switch {
		case r.IsGoing():
		case r.Err != nil: // a slip in the spec leaves the last good one
			all[name] = nil
		case n.WhyNoShare(name) == "":
			all[name] = &ShownRange{Spec: r.SpecFor(n.Facts), Namespaces: l.cluster.namespacesOf(r)}
		}
	}
	err := l.host.Show(all)
	if err == nil {
		l.shown = version
	}
	return err
}

// admit answers an ADD that has found no spec, or no sign that its namespace may use the range. It returns the zero Answer until it can.
func (l *Leaser) admit(ctx context.Context, n nodeplan.Node, w *waiter, need lease.Need) lease.Answer {
	if !n.InTouch {
		return lease.Answer{}
	}
	if why := n.WhyNoShare(need.Range); why != "" {
		return lease.Answer{Outcome: lease.Invalid, Message: why}
	}
	r, namespace := n.Ranges[need.Range], need.For.Namespace
	if !r.SelectsNamespaces || namespace == "" { // the plugin itself refuses the second, once it has the spec
		return l.onceShown()
	}
	labels, isKnown, isListed := l.cluster.labelsOf(namespace)
	why := r.WhyNotFor(namespace, labels)
	switch {
	case !isListed:
	case isKnown && why == "":
		return l.onceShown()
	case !ident.IsDNSLabel(namespace) || (w.isLookedUp && !isKnown):
		return lease.Answer{Outcome: lease.Invalid, Message: fmt.Sprintf("the IPAMRange %s selects namespaces, and there is none named %.63q", need.Range, namespace)}
	case w.isLookedUp:
		return lease.Answer{Outcome: lease.Invalid, Message: why}
	case !w.isLookingUp:
		l.lookUp(ctx, w, namespace)
	}
	return lease.Answer{}
}

// onceShown admits an ADD only if the files that it is about to read are up to date.
func (l *Leaser) onceShown() lease.Answer {
	if !l.cluster.isShownBy(l.shown) {
		return lease.Answer{}
	}
	return lease.Answer{Outcome: lease.Granted}
}

// lookUp reads a namespace as it is now, since it may have been made or labelled a moment ago.
func (l *Leaser) lookUp(ctx context.Context, w *waiter, name string) {
	w.isLookingUp = true
	l.later(ctx, func() func() error {
		namespace, err := l.cluster.api.Namespaces.Get(ctx, name)
		if err == nil {
			l.cluster.update(func() { l.cluster.putNamespace(namespace) })
		} else if !apierrors.IsNotFound(err) {
			time.Sleep(retryPause)
		}
		return func() error {
			w.isLookingUp, w.isLookedUp = false, err == nil || apierrors.IsNotFound(err)
			if w.isLookedUp {
				return nil
			}
			return err
		}
	})
}
