// Command ipam-gc compares host-local's reservation files with the sandboxes that
// are alive, explains each address, and frees the ones that have leaked.
package main

import (
	"context"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"syscall"

	"github.com/ipamlocal/ipam-local/gc/internal/cli"
)

// The kernel offers a signal to the main thread first, even while that is stuck in a stalled
// filesystem. So the main goroutine keeps that thread, and leaves such calls to others.
func init() { runtime.LockOSThread() }

func main() {
	// A run is short and mostly system calls, so a smaller heap costs little.
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(50)
	}
	// The first signal ends the run after its current batch; a second kills it.
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	context.AfterFunc(ctx, stop)
	os.Exit(cli.Run(ctx, os.Args[1:], os.Stdout, os.Stderr))
}
