package main

import (
	"fmt"
	"io"
	"os"
	"runtime/debug"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/netconf"
)

// limitStdin refuses a config beyond the size limit. skel would read one of any
// size, and only from os.Stdin, so that is replaced by a copy of known size.
func limitStdin(command string) *types.Error {
	switch command {
	case "ADD", "DEL", "CHECK", "GC", "STATUS":
	default:
		return nil
	}
	if isSmallAndWhole(unix.Stdin) {
		return nil
	}
	fd, err := unix.MemfdCreate("config", unix.MFD_CLOEXEC)
	if err != nil {
		return readError(err)
	}
	config := os.NewFile(uintptr(fd), "stdin")
	// The wrapper hides File's ReadFrom, which would try splice and its like first.
	size, err := io.CopyBuffer(struct{ io.Writer }{config}, io.LimitReader(os.Stdin, netconf.MaxSize+1), make([]byte, 4096))
	if size > netconf.MaxSize {
		return types.NewError(types.ErrInvalidNetworkConfig, fmt.Sprintf("the network config is larger than the limit of %d MiB", netconf.MaxSize>>20), "")
	}
	if err == nil {
		_, err = config.Seek(0, io.SeekStart)
	}
	if err != nil {
		return readError(err)
	}
	if size > 1<<20 {
		debug.SetGCPercent(20) // decoding leaves garbage of the config's size several times
	}
	os.Stdin = config
	return nil
}

func readError(err error) *types.Error {
	return types.NewError(types.ErrIOFailure, "error reading from stdin: "+err.Error(), "")
}

// isSmallAndWhole reports whether fd is a pipe whose writer has finished, with a small
// config in it. That is the usual case, and needs no copy.
func isSmallAndWhole(fd int) bool {
	state := []unix.PollFd{{Fd: int32(fd)}}
	if _, err := unix.Poll(state, 0); err != nil || state[0].Revents&unix.POLLHUP == 0 {
		return false
	}
	size, err := unix.IoctlGetInt(fd, unix.TIOCINQ)
	return err == nil && int32(size) <= 64<<10
}
