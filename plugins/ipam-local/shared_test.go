package main_test

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ipamlocal/ipam-local/internal/lease"
	"github.com/ipamlocal/ipam-local/store"
	"github.com/ipamlocal/ipam-local/store/leasedir"
	. "github.com/ipamlocal/ipam-local/testbed"
)

// The end-to-end tests have the real leaser. These write its files by hand, to show the plugin leases that it must not use.

const shared = `"sharedRange":"storage"`

var db0 = lease.Owner{Kind: lease.PodName, Namespace: "default", Name: "db-0", Interface: "eth0"}

type leaser struct {
	t       *testing.T
	network lease.Network
	// grant, if it is set, lends the node something for the next request.
	grant *atomic.Pointer[func()]
}

// newLeaser answers every request with Full.
func newLeaser(t *testing.T, n Network, spec string) leaser {
	return newLeaserOf(t, n, `{"ranges":[[{"subnet":"10.0.0.0/24"}]]`+spec+`}`)
}

func (l leaser) onRequest(grant func()) { l.grant.Store(&grant) }

func (l leaser) answer() lease.Answer {
	if grant := l.grant.Swap(nil); grant != nil {
		(*grant)()
		return lease.Answer{Outcome: lease.Granted}
	}
	return lease.Answer{Outcome: lease.Full, Message: "the cluster has none"}
}

func newLeaserOf(t *testing.T, n Network, spec string) leaser {
	dir := leasedir.Default
	Must(t, errors.Join(dir.Make(), dir.SetSpec("storage", []byte(spec))))
	l := leaser{t, lease.Network{Range: "storage", Name: "net", DataDir: n.DataDir}, new(atomic.Pointer[func()])}
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(5 * time.Millisecond) {
			requests, _ := dir.Requests()
			for w := range requests {
				dir.Answer(w, l.answer())
			}
		}
	})
	t.Cleanup(func() { stop(); running.Wait(); Must(t, os.RemoveAll(string(dir))) })
	return l
}

func (l leaser) lend(addr string, change func(*leasedir.Lease)) {
	held := leasedir.Lease{Need: lease.Need{Network: l.network}, Address: netip.MustParseAddr(addr), Boot: store.SystemClock()().Boot}
	if change != nil {
		change(&held)
	}
	folder, err := leasedir.Default.Folder(l.network).Lock(l.t.Context(), time.Second)
	Must(l.t, err)
	defer folder.Unlock()
	Must(l.t, folder.Put(held))
}

func TestOnlyALeasedAddressIsGiven(t *testing.T) {
	n := NewNetwork(t, shared)
	l := newLeaser(t, n, "")
	waiting, err := leasedir.Default.Ask(leasedir.Request{}, 0)
	Must(t, err)
	defer waiting.Close()
	l.lend("10.0.0.2", func(held *leasedir.Lease) { held.Unconfirmed = true })
	l.lend("10.0.0.3", func(held *leasedir.Lease) { held.Boot = "an earlier one" })
	l.lend("10.0.0.4", func(held *leasedir.Lease) { held.DataDir = "/elsewhere" })
	l.lend("10.0.0.5", func(held *leasedir.Lease) { held.Owner = db0 })
	l.lend("10.0.0.6", func(held *leasedir.Lease) { held.Waiter = waiting.Waiter })
	l.lend("10.0.1.7", nil)
	l.lend("10.0.0.200", nil)
	Equal(t, "the one good lease", n.Add(t, "a", NewNetNS(t)), "10.0.0.200")
	refused(t, n.Call(Add, "b", nil), 999, "no IP addresses available in shared range storage", "the cluster has none")
	refused(t, asking(n.Call(Add, "b", nil), "10.0.0.2"), 999, "shared range storage")

	// The sandbox has its address on no interface, so only the lease's mark still tells of it.
	Must(t, errors.Join(os.RemoveAll(n.Dir()), os.RemoveAll(n.SideDir())))
	refused(t, n.Call(Add, "b", nil), 999, "the cluster has none")
}

func TestSharedRangeNeedsNoLeaserForDELAndCHECK(t *testing.T) {
	n := NewNetwork(t, shared)
	newLeaser(t, n, `,"cooldown":"1h"`).lend("10.0.0.9", nil)
	n.Add(t, "a", nil)
	Must(t, os.Rename(string(leasedir.Default), "/run/away"))
	n.Call(Check, "a", nil).Must(t)
	n.Del(t, "a")
	Must(t, os.Rename("/run/away", string(leasedir.Default)))
	Equal(t, "reserved", n.Reserved(t), "")
	Contains(t, Run(t, n.Collector("status", "--no-runtime", "--range=storage")).Stdout, "cooldown 1h0m0s", "kubectl get ipamrange storage")
	Contains(t, Run(t, n.Collector("status", "--no-runtime", "--range=other")).Stdout, "no networks found")
	refused(t, n.Call(Add, "b", nil), 999, "shared range storage")
}

func TestOnlyTheRuntimeNamesAFollowedPod(t *testing.T) {
	n := NewNetwork(t, shared)
	l := newLeaser(t, n, `,"sticky":"1h"`)
	l.lend("10.0.0.2", func(held *leasedir.Lease) { held.Owner = db0 })
	l.lend("10.0.0.3", nil)
	forged := n.WithTop(`"args":{"cni":{"K8S_POD_NAME":"db-0","K8S_POD_NAMESPACE":"default"}}`)
	refused(t, forged.Call(Add, "db-1", nil), 999, "the cluster has none")
	Equal(t, "a generated name takes a spare", forged.Add(t, "web-x7k2p", nil), "10.0.0.3")
	Equal(t, "the pod of that name", n.Add(t, "db-0", NewNetNS(t)), "10.0.0.2")
	again := n.Call(Add, "db-0", NewNetNS(t))
	again.ID = ID("its next sandbox")
	refused(t, again, 11, "10.0.0.2 follows this pod, and its earlier sandbox on this node may still have it")
}

func TestSharedRangeStandsAlone(t *testing.T) {
	n := NewNetwork(t, "")
	for _, key := range []string{small, dual, `"exclude":[]`, `"cooldown":0`, `"sticky":"1h"`, `"gateway":"none"`} {
		refused(t, n.With(shared+","+key).Call(Add, "a", nil), 7, "ipam.sharedRange cannot stand beside ipam.", "move that into the IPAMRange storage")
	}
	refused(t, n.With(shared).WithTop(`"runtimeConfig":{"ipRanges":[[{`+small+`}]]}`).Call(Add, "a", nil), 7, "the ranges that the runtime passes")
	for _, name := range []string{`"../x"`, `"Storage"`, `7`} {
		refused(t, n.With(`"sharedRange":`+name).Call(Add, "a", nil), 7, "invalid ipam.sharedRange")
	}
	// So a node that still has host-local gives no duplicate.
	Contains(t, n.With(shared).Using(HostLocal).Call(Add, "a", nil).Run(t).Msg, "no IP ranges specified")
}

// The node has four of the range's 253 addresses, so only its own leases show that it is running out.
func TestLeakOnASharedRangeIsFreedEarly(t *testing.T) {
	n := NewNetwork(t, shared)
	l := newLeaser(t, n, "")
	for _, addr := range []string{"10.0.0.2", "10.0.0.3", "10.0.0.4", "10.0.0.5"} {
		l.lend(addr, nil)
	}
	dead := NewNetNS(t)
	n.Add(t, "dead", dead)
	dead.Destroy()
	for _, pod := range []string{"a", "b", "c"} {
		start(t, n, pod)
	}
	Equal(t, "reserved", n.Reserved(t), "10.0.0.3 10.0.0.4 10.0.0.5")
}

func TestSpareGoesOnlyToAnAdmittedNamespace(t *testing.T) {
	n := NewNetwork(t, shared)
	l := newLeaser(t, n, `,"namespaceSelector":{"matchLabels":{"team":"blue"}}`)
	l.lend("10.0.0.7", nil)
	Must(t, leasedir.Default.SetAdmitted("storage", map[string]bool{"blue": true}))
	from := func(namespace string) Reply {
		call := n.Call(Add, "web-x7k2p", NewNetNS(t))
		call.Args = "IgnoreUnknown=1;K8S_POD_NAME=web-x7k2p;K8S_POD_NAMESPACE=" + namespace
		return call.Run(t)
	}
	Equal(t, "another namespace's pod", from("red").Addrs, "")
	Contains(t, from("").Msg, "this call names no namespace")
	Equal(t, "an admitted one", from("blue").Addrs, "10.0.0.7")
}

func TestVMKeepsAnAddressThatIsInRequestOnly(t *testing.T) {
	n := NewNetwork(t, shared)
	l := newLeaser(t, n, `,"requestOnly":["10.0.0.7"]`)
	l.onRequest(func() {
		requests, _ := leasedir.Default.Requests()
		for waiter := range requests {
			l.lend("10.0.0.7", func(held *leasedir.Lease) { held.Waiter = waiter })
		}
	})
	Equal(t, "its address", n.Add(t, "virt-launcher-vm-x7k2p", NewNetNS(t)), "10.0.0.7")
}
