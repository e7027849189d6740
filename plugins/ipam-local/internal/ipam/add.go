package ipam

import (
	"context"
	"errors"
	"io"
	"net"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store"
	"github.com/ipamlocal/ipam-local/store/leasedir"
)

// An ADD starts again when the node changes under it. After roundsBeforeFinalHealing, what appears during
// a healing no longer makes it heal again, so a busy node cannot keep it from an answer.
const roundsBeforeFinalHealing = 16

// Add gives the attachment one address from every range set, or none, and writes the result to out.
// An address with a file is taken. One with none is withheld only while it cools, or on proof that it is
// in use: an interface on the link, or the record of a sandbox that is alive.
func (p Plugin) Add(ctx context.Context, args *skel.CmdArgs, out io.Writer) error {
	a, err := p.parse(args)
	if err != nil {
		return err
	}
	defer func() { a.shared.close() }()
	if a.conf.SharedRange != "" {
		if err := a.useSharedRange(); err != nil {
			return a.refuse(err)
		}
	}
	got, err := a.allocate(ctx)
	if a.lookErr != nil {
		a.store.NoteFailedLook(oneLine(a.lookErr))
	}
	if err != nil {
		return a.refuse(err)
	}
	if err := a.print(out, got); err != nil {
		return errors.Join(err, a.undo(ctx, got, "the result could not be delivered"))
	}
	if got.mayBeCrowded {
		a.reclaimEarly(ctx)
	}
	return nil
}

// allocate repeats a refused ADD for as long as the policy "wait" asks for that.
func (a *add) allocate(ctx context.Context) (outcome, error) {
	var waiting waiter
	for {
		got, err := a.grantOrRefuse(ctx)
		if err != nil || got.state == granted {
			return got, err
		}
		pause, shouldWait := waiting.pause(a.conf, got.refusal, a.plugin.Clock().Uptime)
		if !shouldWait {
			return got, got.refusal
		}
		a.plugin.Sleep(pause)
		waiting.isOver = a.plugin.Clock().Uptime >= waiting.limit
		a.takesCooling = waiting.isOver
		a.shared.startAgain()
	}
}

// grantOrRefuse tries for clear addresses. If there are none it heals and tries again, and may then take a
// doubtful address. It starts again only if the node has changed under it, or after it has asked for leases.
func (a *add) grantOrRefuse(ctx context.Context) (outcome, error) {
	for round := 1; ; round++ {
		got, err := a.try(ctx, nil)
		if err == nil && got.state == needsHealing {
			healed := a.heal(ctx, got, round >= roundsBeforeFinalHealing)
			got, err = a.try(ctx, healed)
		}
		if err == nil && got.state == needsLease {
			got.state = outdated
			err = a.ask(leasedir.Request{Need: a.shared.need})
		}
		if err != nil || got.state != outdated {
			return got, err
		}
	}
}

// add is one ADD.
type add struct {
	plugin Plugin
	conf   *netconf.Config
	dns    types.DNS
	owner  store.Owner
	pod    store.Pod
	netns  store.NetNS
	store  *store.Store
	// shared is nil unless the config names a shared range.
	shared *shared

	// takesCooling is whether it may take an address that is still cooling, when there is no other.
	takesCooling bool
	// hasLooked is set after the first look, which alone may be brief.
	hasLooked bool
	// lookErr is the first question that the kernel did not answer. It is reported, and decides nothing.
	lookErr error
}

// parse does all the checking that needs no store, so bad input writes nothing.
func (p Plugin) parse(args *skel.CmdArgs) (*add, error) {
	conf, err := netconf.Parse(args.StdinData, p.Defaults)
	if err != nil {
		return nil, err
	}
	asked, err := netconf.RequestedInArgs(args.Args)
	if err != nil {
		return nil, err
	}
	if len(conf.Sets) == 0 && conf.SharedRange == "" {
		return nil, netconf.NoRanges()
	}
	conf.Requested = append(asked, conf.Requested...)
	a := &add{plugin: p, conf: conf, owner: ownerOf(args), pod: netconf.PodInArgs(args.Args)}
	// Only Kubernetes is known to try again. podman, nerdctl, Nomad and ctr give up on the container.
	if !conf.PolicyIsSet() && a.pod.Namespace == "" {
		conf.Policy = netconf.Wait
	}
	a.takesCooling = conf.Policy == netconf.BestEffort
	a.netns = p.Kernel.Identify(args.Netns, a.owner.IfName)
	if err := refuseOwnNetNS(args, a.netns.Inode != 0 && a.netns.Inode == a.netns.SeenFrom.Net); err != nil {
		return nil, err
	}
	if a.dns, err = conf.DNS(); err != nil {
		return nil, err
	}
	if a.store, err = p.open(conf.Location); err != nil {
		return nil, err
	}
	return a, nil
}

func (a *add) print(out io.Writer, got outcome) error {
	result := &current.Result{CNIVersion: current.ImplementedSpecVersion, Routes: a.conf.Routes, DNS: a.dns}
	for i, g := range got.grants {
		r, _ := a.conf.Sets[i].RangeOf(g.Addr)
		result.IPs = append(result.IPs, &current.IPConfig{
			Address: net.IPNet{IP: g.Addr.AsSlice(), Mask: net.CIDRMask(r.Subnet.Bits(), g.Addr.BitLen())},
			Gateway: r.Gateway.AsSlice(),
		})
	}
	converted, err := result.GetAsVersion(a.conf.CNIVersion)
	if err != nil {
		return err
	}
	return converted.PrintTo(out)
}

// refuse counts and logs an ADD that ends with err.
func (a *add) refuse(err error) error {
	if cause, ok := counterFor(err); ok {
		keeping := a.conf.KeepingHistory(a.store.Settings()).Keeping // it may never have had the lock
		a.store.With(store.Options(keeping)).LogRefusal(a.owner, a.pod, cause)
	}
	return err
}
