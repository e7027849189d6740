package gc_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"time"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/cnicache"
	"github.com/ipamlocal/ipam-local/gc/cri"
	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/store"
)

// Collect a network's leaks with the real witnesses. It takes root on the host.
func Example() {
	// A power cut has left one empty file, and an admin has kept one address.
	dataDir, err := os.MkdirTemp("", "networks") // on a node, store.DefaultDataDir
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dataDir)
	dir := filepath.Join(dataDir, "podnet")
	err = errors.Join(os.Mkdir(dir, 0o755), os.WriteFile(dir+"/10.88.0.2", nil, 0o600), os.WriteFile(dir+"/10.88.0.9", []byte("router"), 0o600))

	ctx := context.Background()
	network, openErr := store.Open(dataDir, "podnet", store.SystemClock())
	cache, cacheErr := cnicache.Read()
	runtime, runtimeErr := cri.New(30 * time.Second)
	if err := errors.Join(err, openErr, cacheErr, runtimeErr); err != nil {
		log.Fatal(err)
	}
	collector := gc.Collector{Targets: []gc.Target{{Store: network}}, Kernel: kernel.New(), Cache: cache, LockTimeout: 30 * time.Second}
	if !runtime.Absent(ctx) {
		collector.Runtime = runtime
	}

	report := collector.Collect(ctx)
	for _, f := range report.Networks[0].Findings {
		fmt.Printf("%s %s %q\n", f.Addr, f.Verdict, f.Action)
	}
	fmt.Println("errors:", report.Err())
	// Output:
	// 10.88.0.2 leaked "released"
	// 10.88.0.9 foreign ""
	// errors: <nil>
}
