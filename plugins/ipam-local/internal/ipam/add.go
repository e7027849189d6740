package ipam

import (
	"context"
	"errors"
	"io"
	"net"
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
	if req.store, err = p.open(req.conf.Location); err != nil {
		return err
	}
	healer := p.healer(req.store, req.conf.LockTimeout, req.conf.Sets)
	if err := p.allocate(ctx, healer, req); err != nil {
		if cause, ok := counterFor(err); ok {
			req.store.LogRefusal(req.owner, req.pod, cause)
		}
		return err
	}

	result := &current.Result{CNIVersion: current.ImplementedSpecVersion, Routes: req.conf.Routes, DNS: dns}
	for i, addr := range req.granted() {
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
		return errors.Join(err, req.store.Update(ctx, req.conf.LockTimeout, req.undo))
	}
	req.reclaimEarly(ctx, healer)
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
		return nil, netconf.NoRanges()
	}
	if asked.IsValid() {
		conf.Requested = slices.Insert(conf.Requested, 0, asked)
	}
	if !conf.PolicyIsSet && netconf.NeverRetries(ownerOf(args).ID, args.Args) {
		conf.Policy = netconf.Wait
	}
	req := &request{conf: conf, owner: ownerOf(args), pod: netconf.PodInArgs(args.Args), netns: p.Kernel.Identify(args.Netns, ownerOf(args).IfName)}
	return req, refuseOwnNetNS(args, req.netns.Inode != 0 && req.netns.Inode == req.netns.SeenFrom.Net)
}

// allocate tries under the lock. When something stands in the way, it deals with that
// outside the lock and tries again. Each remedy but waiting is used only once.
func (p Plugin) allocate(ctx context.Context, h gc.Healer, req *request) error {
	req.mayCheckEarlierSandbox, req.mayReclaim, req.mayReclaimPredecessor = true, req.conf.Reclaim, req.conf.Reclaim
	if req.conf.Policy == netconf.Wait {
		req.mayWait = req.conf.Cooldown
	}
	var lookErrs []error
	for {
		err := req.store.Update(ctx, req.conf.LockTimeout, req.try)
		if why, ok := errors.AsType[*needsRecovery](err); ok {
			req.noticedChange = true
			err = req.recoverFiles(ctx, h, why)
			if errors.Is(err, context.DeadlineExceeded) { // a look that is cut short has seen nothing
				return types.NewError(types.ErrTryAgainLater, "could not look for addresses that are in use with no file", err.Error())
			}
			req.hasLooked = req.hasLooked || err != nil
		} else if refused, ok := errors.AsType[*refusal](err); !ok {
			return err
		} else if req.hasRemedy(refused) {
			err = p.remedy(ctx, h, req, refused)
		} else {
			if lookErr := errors.Join(lookErrs...); lookErr != nil {
				refused.details += "; could not look for dead sandboxes: " + strings.ReplaceAll(lookErr.Error(), "\n", "; ")
			}
			return err
		}
		if _, stuck := errors.AsType[*store.LockTimeoutError](err); stuck {
			return err
		}
		lookErrs = append(lookErrs, err)
	}
}

// remedy does what may let the next try succeed.
func (p Plugin) remedy(ctx context.Context, h gc.Healer, req *request, refused *refusal) (err error) {
	switch {
	case refused.cause == repeated:
		req.mayCheckEarlierSandbox = false
		req.dead, err = h.Dead(ctx, among(refused.obstacles))
	case refused.cause == predecessor:
		req.mayReclaimPredecessor = false
		err = h.Reclaim(ctx, among(refused.obstacles))
	case req.mayReclaim:
		req.mayReclaim = false
		refusedAt := p.Clock().Uptime
		if refused.cause == unavailable { // while its holder lives, freeing others is no use
			if dead, err := h.Dead(ctx, among(refused.obstacles)); len(dead) == 0 {
				return err
			}
		}
		err = req.reclaim(ctx, h, refusedAt, turnTimeout)
	default:
		req.mayWait -= refused.wait
		p.Sleep(refused.wait)
	}
	return err
}
