// A call is too short for its CPU limit to change, so Go need not start the goroutine that watches it.
//go:debug updatemaxprocs=0

// Command ipam-local is a CNI IPAM plugin that takes the place of host-local, on
// the same files, and adds a reuse cooldown and self-healing.
package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"
	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/gc/cnicache"
	"github.com/ipamlocal/ipam-local/gc/hostport"
	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/platform"
	"github.com/ipamlocal/ipam-local/internal/release"
	"github.com/ipamlocal/ipam-local/plugins/ipam-local/internal/ipam"
	"github.com/ipamlocal/ipam-local/store"
	"github.com/ipamlocal/ipam-local/store/leasedir"
)

func main() {
	growStack()
	command := os.Getenv("CNI_COMMAND")
	if len(os.Args) > 1 && (command == "" || os.Args[1] == "gc") {
		os.Exit(commandLine(os.Args[1:]))
	}

	// If the runtime has closed our output, ADD must live to undo its reservations.
	signal.Ignore(syscall.SIGPIPE)
	plugin := ipam.Plugin{
		Clock: store.SystemClock(), Sleep: time.Sleep, Kernel: kernel.New(), Leases: leasedir.Default,
		ReadCache: cnicache.Reader(), RemoveHostPorts: removeHostPorts,
	}
	plugin.Defaults, _ = netconf.ReadDefaults() // ipam-gc check reports a broken file
	verb := func(run func(context.Context, *skel.CmdArgs) error) func(*skel.CmdArgs) error {
		return func(args *skel.CmdArgs) error { return ipam.CNIError(run(context.Background(), args)) }
	}
	var failure *types.Error
	if command != "" && command != "VERSION" { // for those two, skel reads nothing
		failure = limitStdin()
	}
	if failure == nil {
		failure = skel.PluginMainFuncsWithError(skel.CNIFuncs{
			Add: verb(func(ctx context.Context, args *skel.CmdArgs) error { return plugin.Add(ctx, args, os.Stdout) }),
			Del: verb(plugin.Del), Check: verb(plugin.Check), GC: verb(plugin.GC), Status: verb(plugin.Status),
		}, version.All, "CNI ipam-local plugin "+release.Version)
	}
	if failure != nil {
		if err := failure.Print(); err != nil {
			fmt.Fprintln(os.Stderr, "ipam-local:", failure)
		}
		os.Exit(1)
	}
}

// hostPortTimeout is for the ports of one dead sandbox. portmap takes well under a second.
const hostPortTimeout = 10 * time.Second

// removeHostPorts looks for plugins where this call's runtime has them, and then where other engines do.
func removeHostPorts(ctx context.Context, entries []*gc.CacheEntry) error {
	return hostport.Remover{
		BinDirs:  append(filepath.SplitList(os.Getenv("CNI_PATH")), platform.BinDirs()...),
		ConfDirs: platform.ConfDirs(), Timeout: hostPortTimeout, Stderr: os.Stderr,
	}.Remove(ctx, entries)
}

// limitStdin refuses a config beyond the size limit. skel would read one of any size, and
// only from os.Stdin, so that is replaced by a copy of known size.
func limitStdin() *types.Error {
	fd, err := unix.MemfdCreate("config", unix.MFD_CLOEXEC)
	if err != nil {
		return nil // a seccomp filter must not stop pods, so skel reads with no limit, as in host-local
	}
	config, err := io.ReadAll(io.LimitReader(os.Stdin, netconf.MaxSize+1))
	if len(config) > netconf.MaxSize {
		msg := fmt.Sprintf("the network config is larger than the limit of %d MiB", netconf.MaxSize>>20)
		return types.NewError(types.ErrInvalidNetworkConfig, msg, "")
	}
	if err == nil {
		os.Stdin = os.NewFile(uintptr(fd), "stdin")
		_, err = os.Stdin.WriteAt(config, 0)
	}
	if err != nil {
		return types.NewError(types.ErrIOFailure, "error reading from stdin: "+err.Error(), "")
	}
	return nil
}
