package ipam

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store"
)

// Add gives the attachment one address from every range set, or none, and writes
// the result to out.
func (p Plugin) Add(ctx context.Context, args *skel.CmdArgs, out io.Writer) error {
	req, err := p.newRequest(args)
	if err != nil {
		return err
	}
	dns, err := req.conf.DNS()
	if err != nil {
		return err
	}
	s, err := store.Open(req.conf.DataDir, req.conf.Network, p.Clock)
	if err != nil {
		return err
	}
	addrs, err := p.allocate(ctx, s, req)
	if err != nil {
		return err
	}

	result := &current.Result{CNIVersion: current.ImplementedSpecVersion, Routes: req.conf.Routes, DNS: dns}
	for i, addr := range addrs {
		r, _ := req.conf.Sets[i].RangeOf(addr)
		result.IPs = append(result.IPs, &current.IPConfig{
			Address: net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(r.Subnet.Bits(), addr.BitLen())},
			Gateway: r.Gateway.AsSlice(),
		})
	}
	converted, err := result.GetAsVersion(req.conf.CNIVersion)
	if err == nil {
		err = converted.PrintTo(out)
	}
	if err != nil { // nobody has learnt of the addresses
		return errors.Join(err, s.Update(ctx, req.conf.LockTimeout, req.undo))
	}
	return nil
}

// newRequest does all the checking that needs no store, so bad input writes nothing.
func (p Plugin) newRequest(args *skel.CmdArgs) (*request, error) {
	conf, err := netconf.Parse(args.StdinData)
	if err != nil {
		return nil, err
	}
	asked, err := netconf.RequestedInArgs(args.Args)
	if err != nil {
		return nil, err
	}
	if len(conf.Sets) == 0 {
		return nil, &netconf.Error{Msg: "no IP ranges specified", Details: "set ipam.subnet or ipam.ranges, or have the runtime pass ipRanges"}
	}
	if asked.IsValid() {
		conf.Requested = slices.Insert(conf.Requested, 0, asked)
	}
	req := &request{conf: conf, owner: ownerOf(args), pod: netconf.PodInArgs(args.Args), netns: p.Kernel.Identify(args.Netns)}
	// skel makes this check only after the ADD, and leaves the reservation behind.
	own := req.netns.Inode != 0 && req.netns.Inode == req.netns.SeenFrom.Net
	if own && args.NetnsOverride != "1" && !strings.EqualFold(args.NetnsOverride, "true") {
		return nil, types.NewError(types.ErrInvalidNetNS, "plugin's netns and netns from CNI_NETNS should not be the same", "")
	}
	return req, nil
}

// allocate tries under the lock, and between tries looks, without the lock, for
// dead sandboxes that stand in the way. Each remedy is used once.
func (p Plugin) allocate(ctx context.Context, s *store.Store, req *request) ([]netip.Addr, error) {
	req.mayRestart, req.mayReclaim = true, req.conf.Reclaim
	var troubles []error
	for {
		err := s.Update(ctx, req.conf.LockTimeout, req.try)
		if err == nil {
			return req.granted(), nil
		}
		refused, ok := errors.AsType[*refusal](err)
		if !ok {
			return nil, err
		}
		switch {
		case !req.hasRemedy(refused):
			if trouble := errors.Join(troubles...); trouble != nil {
				refused.details += "; could not look for dead sandboxes: " + strings.ReplaceAll(trouble.Error(), "\n", "; ")
			}
			return nil, err
		case refused.cause == repeated:
			req.mayRestart = false
			req.dead, err = gc.ProvablyDead(ctx, p.Kernel, p.Clock(), refused.obstacles)
		default:
			req.mayReclaim = false
			err = p.reclaim(ctx, s, req, refused)
		}
		if _, stuck := errors.AsType[*store.LockTimeoutError](err); stuck {
			return nil, err
		}
		troubles = append(troubles, err)
	}
}

// reclaim frees the provably dead reservations of other attachments.
func (p Plugin) reclaim(ctx context.Context, s *store.Store, req *request, refused *refusal) error {
	if refused.cause == unavailable {
		if dead, err := gc.ProvablyDead(ctx, p.Kernel, p.Clock(), refused.obstacles); len(dead) == 0 {
			return err
		}
	}
	snap, readErr := s.Snapshot(ctx)
	others := slices.DeleteFunc(snap.Reservations, func(r store.Reservation) bool { return r.Owner == req.owner })
	dead, err := gc.ProvablyDead(ctx, p.Kernel, p.Clock(), others)
	return errors.Join(readErr, err, gc.Free(ctx, s, req.conf.LockTimeout, dead))
}
