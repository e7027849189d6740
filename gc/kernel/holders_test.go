package kernel

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"

	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/testbed"
)

var tenSlashEight = iprange.Sets{{Ranges: []iprange.Range{{Span: iprange.SpanOf(netip.MustParsePrefix("10.0.0.0/8"))}}}}

func nth(i int) netip.Addr { return netip.AddrFrom4([4]byte{10, 1, byte(i >> 8), byte(i)}) }

// comeAndGo makes and ends namespaces until ctx ends. Their IDs come first in the kernel's
// list, so each one that ends shifts all the others.
func comeAndGo(ctx context.Context, t *testing.T, firstID int) error {
	for id := firstID; ctx.Err() == nil; id = firstID + (id+1)%16 {
		ns, err := testbed.TryNetNS(t)
		if err != nil {
			return err
		}
		if pin, err := os.Open(ns.Path); err == nil {
			_ = netlink.SetNetNsIdByFd(int(pin.Fd()), id) // the last to have it may still be ending
			pin.Close()
		}
		ns.Destroy()
	}
	return nil
}

// The kernel's list of IDs ends early beyond one buffer, which holds 134 or about 1,150.
func TestEveryHolderIsFoundAmongMany(t *testing.T) {
	host := New()
	var all []*testbed.NetNS
	defer func() { testbed.DestroyAll(all) }()
	notebook := new(noteInMemory)
	onVeth := func(i int) bool { return i%8 != 0 }
	for _, count := range []int{100, 134, 135, 1050, 1300, 1400} {
		for made := len(all); made < count; made++ {
			ns := testbed.NewNetNS(t)
			all = append(all, ns)
			host.Identify(ns.Path, "") // a random ID, as under ptp and macvlan
			testbed.Must(t, ns.TryPlug(!onVeth(made)))
			testbed.Must(t, ns.TryAssign(nth(made).String()))
		}
		var churn errgroup.Group
		ctx, stop := context.WithCancel(t.Context())
		for i := range 2 {
			churn.Go(func() error { return comeAndGo(ctx, t, 16*i) })
		}
		for kind, rounds := range map[link.Kind]int{link.Routed: 12, link.Parent: 2} {
			for range rounds {
				answer, err := New().Holders(t.Context(), Question{Ranges: tenSlashEight, Link: link.Link{Kind: kind}, Notebook: notebook})
				testbed.Must(t, err)
				for i := range count {
					// Beyond one list, only those that may be on the link need be found.
					if count < 1100 || kind == link.Parent || onVeth(i) {
						testbed.Equal(t, fmt.Sprint("holders of ", nth(i), " among ", count), len(answer.Holders[nth(i)]), 1)
					}
				}
			}
		}
		stop()
		testbed.Must(t, churn.Wait())
	}
}

type noteInMemory []byte

func (n *noteInMemory) ReadPeers() []byte     { return *n }
func (n *noteInMemory) SavePeers(note []byte) { *n = note }

func TestNoteHasOnlyWhatLasts(t *testing.T) {
	const cookie = 7
	note := peers{3: 30, 100: 40, 101: noNSID}.encode(cookie)
	testbed.Equal(t, "what is noted", fmt.Sprint(decodePeers(note, cookie)), "map[100:40]")
	testbed.Equal(t, "in another netns", len(decodePeers(note, cookie+1)), 0)
}
