package ipam

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"time"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store/leasedir"
)

// This file is how an ADD on a shared range asks the leaser for what the node lacks. It never does so under the lock.

// askLimit is how long an ADD waits for leases.
const askLimit = 20 * time.Second

// shortestAsk is the least time that is worth a request. The leaser would not yet have said what that waits for.
const shortestAsk = time.Second

// coolingPause is how long the policy "wait" sleeps when the cluster has only cooling addresses.
const coolingPause = time.Second

// shared is the part of an ADD that only a shared range needs.
type shared struct {
	dir  leasedir.Dir
	need lease.Need
	// asking is the last request. It stays open until the ADD ends, which keeps its leases from other ADDs.
	asking *leasedir.Asking
	// deadline is the uptime at which the ADD stops asking, or 0 before it has begun.
	deadline time.Duration
	// denial is why the cluster has given no lease. Once it is set, the ADD makes do with what the node has.
	denial *refusal
	// isTarget is whether the pod has got the address of a virtual machine that is about to migrate to it.
	isTarget bool
}

// useSharedRange gives the config the addresses of the IPAMRange that it names.
func (a *add) useSharedRange() error {
	a.shared = &shared{dir: a.plugin.Leases, need: lease.Need{
		Network: lease.Network{Range: a.conf.SharedRange, Name: a.conf.Network, DataDir: a.conf.DataDir},
		Wiring:  lease.Wiring{Link: a.conf.Link, NextHops: a.conf.NextHops()},
		For:     lease.PodOf(a.pod, a.attachment.IfName),
	}}
	r, err := a.shared.readRange()
	if errors.Is(err, fs.ErrNotExist) { // the range or the namespace may be new, or the leaser may have only just begun
		if err := a.ask(leasedir.Request{Need: a.shared.need, SpecOnly: true}); err != nil {
			return err
		}
		if a.shared.denial != nil {
			return a.shared.denial
		}
		r, err = a.shared.readRange()
	}
	if err != nil {
		return err
	}
	if err := a.conf.Use(r); err != nil {
		return err
	}
	wanted, _ := a.assignRequests()
	a.shared.need.Addresses = slices.DeleteFunc(wanted, func(addr netip.Addr) bool { return !addr.IsValid() })
	if r.Sticky > 0 {
		a.shared.need.Owner = lease.OwnerOf(a.shared.need.For)
	}
	return nil
}

// readRange fails with fs.ErrNotExist unless the leaser has shown that this pod may use the range on this node.
// The pod's namespace is the runtime's word, so the pod's author cannot choose it.
func (s *shared) readRange() (netconf.SharedRange, error) {
	name, namespace := s.need.Range, s.need.For.Namespace
	spec, err := s.dir.Spec(name)
	if err != nil {
		return netconf.SharedRange{}, err
	}
	r, err := netconf.ParseSharedRange(spec)
	switch {
	case err != nil:
		return r, err
	case !r.SelectsNamespaces:
		return r, nil
	case namespace == "":
		return r, &refusal{cause: badRange, msg: "the IPAMRange " + string(name) + " has a namespaceSelector, and this call names no namespace"}
	case !s.dir.Admits(name, namespace):
		return r, fmt.Errorf("the IPAMRange %s does not admit the namespace %.63q: %w", name, namespace, fs.ErrNotExist)
	}
	return r, nil
}

// ask waits for the leaser's answer. It fails only if it cannot write the request, and leaves a refusal or a timeout in the denial.
func (a *add) ask(request leasedir.Request) (err error) {
	s, now := a.shared, a.plugin.Clock().Uptime
	s.deadline = cmp.Or(s.deadline, now+askLimit)
	if s.deadline-now < shortestAsk {
		s.denial = denialOf(lease.Answer{Outcome: lease.Waiting, Message: "it could use none of those that it got in time"}, s.need.Range)
		return nil
	}
	s.asking.Close()
	if s.asking, err = s.dir.Ask(request, now); err != nil {
		return err
	}
	if answer := s.asking.Await(s.deadline - now); answer.Outcome != lease.Granted {
		s.denial = denialOf(answer, s.need.Range)
	}
	return nil
}

func denialOf(answer lease.Answer, name ident.RangeName) *refusal {
	const noAddress = "no IP addresses available in shared range "
	status := answer.Message + "; to see who holds them, run: kubectl ipam list --range " + string(name)
	switch answer.Outcome {
	case lease.Full:
		return &refusal{cause: full, msg: noAddress + string(name), details: status}
	case lease.Cooling:
		return &refusal{cause: onlyCooling, msg: noAddress + string(name), details: status, wait: coolingPause}
	case lease.InUse:
		return &refusal{cause: unavailable, msg: answer.Message, details: "to see its pod, run: kubectl ipam list --range " + string(name)}
	case lease.Invalid:
		return &refusal{cause: badRange, msg: answer.Message, details: "run: kubectl get ipamranges -o wide"}
	case lease.Waiting, lease.Unreadable:
		return &refusal{cause: noLease, msg: "no lease from shared range " + string(name) + " yet: " + answer.Message}
	default:
		return &refusal{
			cause: noLease, msg: "no lease from shared range " + string(name) + ": ipam-leaser did not answer on this node",
			details: "it runs in the agent's pod if the chart has sharedRanges.enabled",
		}
	}
}

// mayAsk reports whether the cluster could still give what the node lacks. s is nil for a node's own range.
func (s *shared) mayAsk() bool { return s != nil && s.denial == nil }

// startAgain lets an ADD that has waited for the cooldown ask once more.
func (s *shared) startAgain() {
	if s != nil {
		s.denial, s.deadline = nil, 0
	}
}

func (s *shared) close() {
	if s != nil {
		s.asking.Close()
	}
}
