// Package ipam is the plugin's verbs. Each parses, calls the store and answers.
package ipam

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store"
	"github.com/ipamlocal/ipam-local/store/leasedir"
)

// Kernel is the engine's view, and what ADD needs to make a record and to ask who has an address.
type Kernel interface {
	gc.Kernel
	Identify(netnsPath string, ifName store.IfName) store.NetNS
	Holders(context.Context, kernel.Question) (kernel.Answer, error)
	MayHave(netip.Addr) bool
	AssignNSIDs(context.Context) (view kernel.View, tryLater bool, err error)
}

// Plugin is the verbs with what they need from outside.
type Plugin struct {
	Clock  store.Clock
	Sleep  func(time.Duration)
	Kernel Kernel
	// ReadCache reads libcni's cache, which has a sandbox's host ports, and the netns of a file with no record.
	ReadCache gc.CacheReader
	// RemoveHostPorts is as in [gc.Collector].
	RemoveHostPorts func(context.Context, []*gc.CacheEntry) error
	// Defaults are the node's. They are empty if the file is broken, which must fail no pod.
	Defaults netconf.Defaults
	// Leases is where ipam-leaser keeps those of shared ranges.
	Leases leasedir.Dir
}

func ownerOf(args *skel.CmdArgs) store.Owner {
	return store.Owner{ID: store.ContainerID(args.ContainerID), IfName: store.IfName(args.IfName)}
}

func (p Plugin) locate(args *skel.CmdArgs) (*store.Store, netconf.Location, error) {
	where, err := netconf.Locate(args.StdinData, p.Defaults)
	if err != nil {
		return nil, where, err
	}
	s, err := p.open(where)
	if err != nil {
		return nil, where, err
	}
	return s.With(store.Options(netconf.SavedKeeping(where.Options, s.Settings()))), where, nil
}

func (p Plugin) open(where netconf.Location) (*store.Store, error) {
	s, err := store.Open(where.DataDir, where.Network, p.Clock)
	if err != nil {
		return nil, err
	}
	return s.With(store.Options(where.Options)), nil
}

// healer is the engine on one network. settings is nil for a call whose config may have no ranges.
func (p Plugin) healer(s *store.Store, lockTimeout time.Duration, settings *netconf.Settings) gc.Healer {
	target := gc.Target{Store: s}
	if settings != nil {
		target.HandsOut = iprange.Sets(settings.Sets)
		target.Links = []link.Link{settings.Link}
	}
	return gc.Healer{
		Targets: []gc.Target{target}, Kernel: p.Kernel, Clock: p.Clock, LockTimeout: lockTimeout,
		ReadCache: p.ReadCache, RemoveHostPorts: p.RemoveHostPorts,
		Sleep: func(_ context.Context, d time.Duration) error { p.Sleep(d); return nil },
	}
}

// Del releases all that it can of what the attachment holds, by owner alone. On a shared range it
// leaves the lease alone: the leaser sees the reservation go, and keeps the lease as a spare or returns it.
func (p Plugin) Del(ctx context.Context, args *skel.CmdArgs) error {
	s, where, err := p.locate(args)
	if err != nil {
		return err
	}
	owner, pod := ownerOf(args), netconf.PodInArgs(args.Args)
	err = s.Update(ctx, where.LockTimeout, func(tx *store.Tx) error {
		owned, err := tx.Search(owner)
		errs := []error{err}
		for _, r := range owned {
			if !belongsElsewhere(r, owned) {
				_, err := tx.ReleaseAs(store.Ending{By: eventlog.ByDel, Pod: pod}, r)
				errs = append(errs, err)
			}
		}
		if err == nil && !slices.ContainsFunc(owned, func(r store.Reservation) bool { return r.Record != nil }) {
			tx.Forget(owner)
		}
		return errors.Join(errs...)
	})
	if err == nil {
		return refuseOwnNetNS(args, isOwnNetNS(args.Netns))
	}
	// No retry would help, and host-local succeeds. The file is collected once the disk can be written.
	if errors.Is(err, unix.EROFS) {
		return nil
	}
	if _, absent := os.Lstat(s.Dir()); errors.Is(absent, fs.ErrNotExist) {
		return nil // no directory and no room to make one: there is nothing to release
	}
	return retryable(err)
}

// belongsElsewhere spots an old file with a bare ID next to one that names the
// interface. The old one is another interface's, and may be live.
func belongsElsewhere(r store.Reservation, owned []store.Reservation) bool {
	namesInterface := func(o store.Reservation) bool { return o.Owner.IfName != "" }
	return !namesInterface(r) && slices.ContainsFunc(owned, namesInterface)
}

// Check passes while the attachment holds any address.
func (p Plugin) Check(ctx context.Context, args *skel.CmdArgs) error {
	s, where, err := p.locate(args)
	if err != nil {
		return err
	}
	return s.Update(ctx, where.LockTimeout, func(tx *store.Tx) error {
		switch owned, err := tx.Search(ownerOf(args)); {
		case len(owned) > 0:
			return nil
		case err != nil:
			return err
		}
		msg := "host-local: Failed to find address added by container " + args.ContainerID
		return types.NewError(types.ErrInternal, msg,
			"no file in "+s.Dir()+" names it and "+args.IfName+"; if its pod is running, ipam-gc restores the file")
	})
}

// GC frees what the runtime does not list, except what the kernel shows in use.
func (p Plugin) GC(ctx context.Context, args *skel.CmdArgs) error {
	s, where, err := p.locate(args)
	if err != nil {
		return err
	}
	attachments, err := netconf.ValidAttachments(args.StdinData)
	if err != nil {
		return err
	}
	valid := make(map[store.ContainerID][]store.Owner, len(attachments))
	for _, a := range attachments {
		valid[a.ID] = append(valid[a.ID], a)
	}
	return p.healer(s, where.LockTimeout, nil).ReleaseDisowned(ctx, func(r store.Reservation) bool {
		keeps := func(a store.Owner) bool { return a.IfName == "" || r.Owner.Covers(a) }
		return !slices.ContainsFunc(valid[r.Owner.ID], keeps)
	})
}

// Status never takes the lock: containerd asks on every kubelet poll, with no timeout.
func (p Plugin) Status(ctx context.Context, args *skel.CmdArgs) error {
	conf, err := netconf.ParseForStatus(args.StdinData, p.Defaults)
	if err != nil || !conf.StatusFailsWhenFull {
		return err
	}
	s, err := p.open(conf.Location)
	if err != nil {
		return err
	}
	sets := conf.Sets
	if len(sets) == 0 { // runtimes pass ipRanges with ADD only
		saved, _ := netconf.DecodeSettings(s.Settings())
		sets = saved.Sets
	}
	taken, err := s.Addresses()
	if err != nil {
		return err
	}
	for i, set := range sets {
		free, _ := set.Next(netip.Addr{}, func(a netip.Addr) (netip.Addr, error) {
			if _, found := slices.BinarySearchFunc(taken, a, netip.Addr.Compare); found {
				return a, nil
			}
			return netip.Addr{}, nil
		})
		if !free.IsValid() && (!conf.Reclaim || !p.hasDead(ctx, s, set)) {
			details := fmt.Sprintf("range set %d has nothing free or cooling; %s", i, whoHoldsThem(conf))
			return types.NewError(errPluginNotAvailable, noAddresses(set), details)
		}
	}
	return nil
}

// hasDead reports whether an ADD would reclaim something in set. A node that is
// NotReady is sent no ADD, so it would never heal.
func (p Plugin) hasDead(ctx context.Context, s *store.Store, set iprange.Set) bool {
	return len(p.healer(s, 0, nil).Freeable(ctx, func(r store.Reservation) bool { return set.Usable(r.Addr) })) > 0
}
