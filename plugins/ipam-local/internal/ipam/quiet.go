package ipam

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/store"
)

// silence keeps the pod that a virtual machine is migrating to from speaking on the link. That pod has the guest's
// addresses and its MAC, so any frame from it would draw the guest's traffic away. KubeVirt later only bridges the interface.
func silence(netnsPath string, ifName store.IfName) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so the thread ends with this goroutine and never serves another
		done <- silenceFromThisThread(netnsPath, string(ifName))
	}()
	if err := <-done; err != nil {
		return fmt.Errorf("keep %s quiet until the virtual machine arrives: %w", ifName, err)
	}
	return nil
}

func silenceFromThisThread(netnsPath, ifName string) error {
	netns, err := os.Open(netnsPath)
	if err != nil {
		return err
	}
	defer netns.Close()
	if err := unix.Setns(int(netns.Fd()), unix.CLONE_NEWNET); err != nil {
		return err
	}
	// bridge turns IPv6 on again if the pod gets such an address. With no link-local address and
	// no routers to look for, the interface then has nothing to say.
	for _, setting := range [][2]string{{"addr_gen_mode", "1"}, {"router_solicitations", "0"}, {"accept_ra", "0"}, {"disable_ipv6", "1"}} {
		err := os.WriteFile("/proc/sys/net/ipv6/conf/"+ifName+"/"+setting[0], []byte(setting[1]), 0o600)
		if err != nil && !errors.Is(err, fs.ErrNotExist) { // a kernel with no IPv6 has no such file
			return err
		}
	}
	return turnOffARP(ifName)
}

// turnOffARP also keeps the interface out of the multicast groups in which IPv6 neighbours are sought.
func turnOffARP(ifName string) error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	flags, err := unix.NewIfreq(ifName)
	if err != nil {
		return err
	}
	if err := unix.IoctlIfreq(socket, unix.SIOCGIFFLAGS, flags); err != nil {
		return err
	}
	flags.SetUint16(flags.Uint16() | unix.IFF_NOARP)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, flags)
}
