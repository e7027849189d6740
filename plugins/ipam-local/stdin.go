package main

import (
	"fmt"
	"io"
	"os"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/netconf"
)

// limitStdin refuses a config beyond the size limit. skel would read one of any
// size, and only from os.Stdin, so the config is passed on to it through a pipe.
func limitStdin(command string) *types.Error {
	switch command {
	case "ADD", "DEL", "CHECK", "GC", "STATUS":
	default:
		return nil
	}
	config, err := io.ReadAll(io.LimitReader(os.Stdin, netconf.MaxSize+1))
	if len(config) > netconf.MaxSize {
		return types.NewError(types.ErrInvalidNetworkConfig, fmt.Sprintf("the network config is larger than the limit of %d MiB", netconf.MaxSize>>20), "")
	}
	var ends [2]int
	if err == nil {
		err = unix.Pipe2(ends[:], unix.O_CLOEXEC) // os.Pipe would start the poller
	}
	if err != nil {
		return types.NewError(types.ErrIOFailure, "error reading from stdin: "+err.Error(), "")
	}
	os.Stdin = os.NewFile(uintptr(ends[0]), "stdin")
	feed := func() {
		w := os.NewFile(uintptr(ends[1]), "config")
		_, _ = w.Write(config) // skel reports a config that is cut short
		w.Close()
	}
	const alwaysFits = 4096
	if len(config) <= alwaysFits {
		feed()
	} else {
		go feed()
	}
	return nil
}
