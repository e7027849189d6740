package main

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/store"
	"github.com/ipamlocal/ipam-local/testbed"
)

// contents is what a network holds when a measurement starts.
type contents struct {
	subnet string
	// cooling addresses come first in the subnet, and then the held ones.
	cooling, held int
	// gapEvery leaves every nth address free.
	gapEvery int
	// extra is more members of the ipam object.
	extra string
}

// network fills a store as that many ADDs by binary would have, only sooner. Each
// record names a netns that is gone.
func (b *bench) network(binary testbed.Binary, c contents) testbed.Network {
	n := testbed.NewNetwork(b, fmt.Sprintf(`"subnet":%q%s`, c.subnet, c.extra)).Using(binary)
	gone := testbed.NewNetNS(b)
	netns := kernel.New().Identify(gone.Path, "eth0")
	gone.Destroy()

	s, err := store.Open(n.DataDir, store.Network(n.Name), store.SystemClock())
	testbed.Must(b, err)
	testbed.Must(b, s.Update(context.Background(), time.Minute, func(tx *store.Tx) error {
		addr := netip.MustParsePrefix(c.subnet).Addr().Next()
		for i := range c.cooling + c.held {
			if addr = addr.Next(); c.gapEvery > 0 && i%c.gapEvery == c.gapEvery-1 {
				addr = addr.Next()
			}
			pod := fmt.Sprint("held-", i)
			owner := store.Owner{ID: store.ContainerID(testbed.ID(pod)), IfName: "eth0"}
			if binary == testbed.HostLocal {
				n.Write(b, addr.String(), testbed.Owned(pod))
				continue
			}
			r, err := tx.Reserve(addr, owner)
			if err == nil && i < c.cooling {
				_, err = tx.ReleaseAs(store.Ending{By: eventlog.ByDel}, r)
			} else if err == nil {
				tx.SaveRecord(owner, netns, store.Pod{Namespace: "default", Name: pod, UID: store.PodUID(pod)},
					[]store.Reservation{r})
			}
			if err != nil {
				return err
			}
		}
		tx.SetCursor(0, addr)
		return nil
	}))
	if binary != testbed.HostLocal {
		b.pair(n) // the first ADD builds the index, and looks for addresses that have no file
	}
	b.settle(n)
	return n
}

// settle writes the set-up to the disk, so that it does not slow what is measured.
func (b *bench) settle(n testbed.Network) {
	dir, err := os.Open(n.DataDir)
	testbed.Must(b, err)
	defer dir.Close()
	testbed.Must(b, unix.Syncfs(int(dir.Fd())))
}
