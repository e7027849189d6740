package ipam

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store"
	"github.com/ipamlocal/ipam-local/store/leasedir"
)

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
	granted, err := a.allocate(ctx)
	if a.lookErr != nil {
		a.store.NoteFailedLook(oneLine(a.lookErr))
	}
	if err != nil {
		return a.refuse(err)
	}
	if a.shared != nil && a.shared.isTarget && a.conf.Link.Kind == link.Bridge {
		if err := silence(args.Netns, a.attachment.IfName); err != nil {
			return errors.Join(err, a.undo(ctx, granted, "its interface could not be kept quiet"))
		}
	}
	if err := a.print(out, granted); err != nil {
		return errors.Join(err, a.undo(ctx, granted, "the result could not be delivered"))
	}
	if granted.mayBeCrowded {
		a.reclaimEarly(ctx, granted.sizes)
	}
	return nil
}

// allocate decides under the lock, and does outside it whatever must come before a grant or a refusal.
// The node changes while an ADD asks or waits, so it then forgets what its healing had found.
func (a *add) allocate(ctx context.Context) (grant, error) {
	for {
		next, seen, err := a.decide(ctx)
		if err != nil {
			return grant{}, err
		}
		switch next := next.(type) {
		case grant:
			if a.healed.isFinal() || !a.lookAgain(ctx, next, seen) {
				return next, nil
			}
			err = a.undo(ctx, next, "it turned out to be in use")
		case heal:
			a.heal(ctx, next, seen)
		case ask:
			err = a.ask(leasedir.Request{Need: a.shared.need})
			a.healed = healings{}
		case wait:
			err = a.wait(ctx, next)
			a.healed = healings{}
		case *refusal:
			err = next
		}
		if err != nil {
			return grant{}, err
		}
	}
}

// add is one ADD.
type add struct {
	plugin     Plugin
	conf       *netconf.Config
	dns        types.DNS
	attachment store.Owner
	pod        store.Pod
	netns      store.NetNS
	store      *store.Store
	// shared is nil unless the config names a shared range.
	shared *shared

	healed  healings
	waiting waiter
	// triedPorts are the addresses whose host ports it has tried to remove. It tries each once.
	triedPorts []netip.Addr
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
	a := &add{plugin: p, conf: conf, attachment: ownerOf(args), pod: netconf.PodInArgs(args.Args)}
	// Only Kubernetes is known to try again. podman, nerdctl, Nomad and ctr give up on the container.
	if !conf.PolicyIsSet() && a.pod.Namespace == "" {
		conf.Policy = netconf.Wait
	}
	a.netns = p.Kernel.Identify(args.Netns, a.attachment.IfName)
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

func (a *add) print(out io.Writer, granted grant) error {
	result := &current.Result{CNIVersion: current.ImplementedSpecVersion, Routes: a.conf.Routes, DNS: a.dns}
	for i, p := range granted.picks {
		r, _ := a.conf.Sets[i].RangeOf(p.Addr)
		result.IPs = append(result.IPs, &current.IPConfig{
			Address: net.IPNet{IP: p.Addr.AsSlice(), Mask: net.CIDRMask(r.Subnet.Bits(), p.Addr.BitLen())},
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
		a.store.With(store.Options(keeping)).LogRefusal(a.attachment, a.pod, cause)
	}
	return err
}
