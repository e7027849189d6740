package store_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"
	"os"
	"time"

	"github.com/ipamlocal/ipam-local/store"
)

// Reserve an address, and release it again.
func Example() {
	dataDir, err := os.MkdirTemp("", "networks") // on a node, store.DefaultDataDir
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dataDir)
	network, err := store.Open(dataDir, "podnet", store.SystemClock())
	if err != nil {
		log.Fatal(err)
	}
	ctx, owner, addr := context.Background(), store.Owner{ID: "my-container", IfName: "eth0"}, netip.MustParseAddr("10.88.0.2")

	// Update holds host-local's lock, and undoes the reservation if the function fails.
	err = network.Update(ctx, time.Minute, func(tx *store.Tx) error {
		_, err := tx.Reserve(addr, owner)
		return err
	})
	fmt.Println("reserved:", network.Has(addr), err)

	err = network.Update(ctx, time.Minute, func(tx *store.Tx) error {
		owned, err := tx.Owned(owner)
		for _, r := range owned {
			if _, err := tx.Release(r, ""); err != nil {
				return err
			}
		}
		return err
	})
	fmt.Println("reserved:", network.Has(addr), err)
	fmt.Println("cooling:", network.Cooling(time.Hour).Stamps()[0].Addr)
	// Output:
	// reserved: true <nil>
	// reserved: false <nil>
	// cooling: 10.88.0.2
}
