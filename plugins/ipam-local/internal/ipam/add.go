package ipam

import (
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store"
)

// Add gives the attachment one address from every range set, or none, and writes the result to out.
// It gives an address only if no file reserves it, no other netns has it, and no record names it.
func (p Plugin) Add(ctx context.Context, args *skel.CmdArgs, out io.Writer) error {
	a, err := p.parse(args)
	if err != nil {
		return err
	}
	if err := a.giveIDs(ctx); err != nil {
		return a.refuse(err)
	}
	var chosen choice
	for {
		seen, err := a.look(ctx)
		if err == nil {
			err = a.store.Update(ctx, a.conf.LockTimeout, func(tx *store.Tx) (err error) {
				if chosen, err = a.choose(tx, seen); err != nil {
					return err
				}
				return a.write(tx, chosen)
			})
		}
		if err == nil {
			err = a.confirm(ctx, seen, chosen)
		}
		if err == nil {
			break
		}
		// What stands in the way is dealt with outside the lock, and then the kernel is asked again.
		if err := a.remedy(ctx, err); err != nil {
			return a.refuse(err)
		}
	}
	if err := a.print(out, chosen); err != nil {
		return errors.Join(err, a.undo(ctx, chosen, "the result could not be delivered"))
	}
	if chosen.room == mayBeCrowded {
		a.reclaimEarly(ctx)
	}
	return nil
}

// add is one ADD: the call, and what it has learnt so far.
type add struct {
	Plugin
	conf   *netconf.Config
	dns    types.DNS
	owner  store.Owner
	pod    store.Pod
	netns  store.NetNS
	store  *store.Store
	healer gc.Healer
	// saved is the network's settings as the call found them. It is nil if the network has no state.
	saved []byte

	// examined is nil until a close look has been made, and again once that is out of date.
	examined *gc.Examination
	// sweptAt is the uptime at which the range's dead reservations were freed, or 0 once that is out of date.
	sweptAt time.Duration
	// waitingSince is the uptime of the first wait for a cooling address, and coolsAt that of the last one's end.
	waitingSince, coolsAt time.Duration
	// lookErr is why a close look or a sweep may have missed something.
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
	if len(conf.Sets) == 0 {
		return nil, netconf.NoRanges()
	}
	if asked.IsValid() {
		conf.Requested = slices.Insert(conf.Requested, 0, asked)
	}
	a := &add{Plugin: p, conf: conf, owner: ownerOf(args), pod: netconf.PodInArgs(args.Args)}
	if !conf.PolicyIsSet() && netconf.NeverRetries(a.owner.ID, args.Args) {
		conf.Policy = netconf.Wait
	}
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
	a.saved, a.healer = a.store.CurrentSettings(), p.healer(a.store, conf.LockTimeout, &conf.Settings)
	return a, nil
}

func (a *add) print(out io.Writer, chosen choice) error {
	result := &current.Result{CNIVersion: current.ImplementedSpecVersion, Routes: a.conf.Routes, DNS: a.dns}
	for i, g := range chosen.grants {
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
		a.store.LogRefusal(a.owner, a.pod, cause)
	}
	return err
}
