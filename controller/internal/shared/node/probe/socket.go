package probe

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/mdlayher/packet"
	"golang.org/x/sys/unix"
)

// askPorts sends one question on each port, and returns who has answered within the time, in the order of their answers.
func askPorts(ports []port, addr netip.Addr, listening time.Duration) ([]mac, error) {
	heard, errs := make([][]mac, len(ports)), make([]error, len(ports))
	deadline := time.Now().Add(listening)
	var asking sync.WaitGroup
	for i, p := range ports {
		asking.Go(func() {
			if heard[i], errs[i] = askPort(p, addr, deadline); errs[i] != nil {
				errs[i] = fmt.Errorf("ask on %s: %w", p.Name, errs[i])
			}
		})
	}
	asking.Wait()
	return slices.Concat(heard...), errors.Join(errs...)
}

// errFlood is more answers than the few holders of one address would give.
var errFlood = errors.New("the link floods with answers")

func askPort(p port, addr netip.Addr, deadline time.Time) (heard []mac, _ error) {
	const mostAnswerers, mostFrames = 4, 200
	frame, frameErr := questionFrame(p, addr)
	filter, filterErr := filterFor(p, addr)
	if err := errors.Join(frameErr, filterErr); err != nil {
		return nil, err
	}
	// Only a socket for all protocols sees a frame before a bridge or a VLAN takes it.
	conn, err := packet.Listen(&p.Interface, packet.Raw, unix.ETH_P_ALL, &packet.Config{Filter: filter})
	if err != nil {
		return nil, err
	}
	defer func() { go conn.Close() }() // the kernel takes some milliseconds over that
	if _, err := conn.WriteTo(frame, &packet.Addr{HardwareAddr: frame[:len(p.HardwareAddr)]}); err != nil {
		return nil, err
	}
	// A busy processor may have used the time up already. The link still gets half of it.
	if err := conn.SetReadDeadline(time.Now().Add(max(time.Until(deadline), briefListening/2))); err != nil {
		return nil, err
	}
	buffer := make([]byte, 256)
	for range mostFrames {
		n, _, err := conn.ReadFrom(buffer)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return heard, nil
		}
		if err != nil {
			return nil, err
		}
		if m := answererOf(buffer[:n], addr); m != "" && !slices.Contains(heard, m) {
			heard = append(heard, m)
		}
		if len(heard) > mostAnswerers {
			return nil, errFlood
		}
	}
	return heard, nil
}
