package store

import (
	"cmp"
	"net/netip"
	"sort"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/ident"
)

// The sticky file is a heading and then one line for each grant to, or release by,
// a named pod: the address, whether it was released, the time, a digest of the boot ID, the uptime and the pod.
// The last line about an address counts.
const (
	stickyName    = "sticky"
	stickyHeading = "ipam-local sticky 1"
	// maxStickyFile bounds the time that ADD spends reading. It holds about
	// 15,000 pods. Beyond it, the older half lose their addresses early.
	maxStickyFile = 2 << 20
	// minStaleSticky is how many dead lines are worth a rewrite.
	minStaleSticky = 256
)

// StickyAddress is an address that a pod of this namespace and name has or last
// had.
type StickyAddress struct {
	Addr netip.Addr
	// Pod is NAMESPACE/NAME.
	Pod string
	// Released is false while the pod has the address, or if its DEL was lost.
	Released bool
	// Left is how much longer a released address stays set aside.
	Left time.Duration

	line string
	at   int
}

// noteSticky queues a line, if the network is sticky. A line with no pod name
// cancels the earlier ones about its address.
func (tx *Tx) noteSticky(addr netip.Addr, pod Pod, released bool) {
	if tx.side.store.options.Sticky > 0 {
		tx.sticky = append(tx.sticky, strings.Join([]string{
			"\n" + addr.String(), strconv.FormatBool(released), strconv.FormatInt(tx.now.Wall.UnixMilli(), 10),
			strconv.FormatUint(digest([]byte(tx.now.Boot)), 16), strconv.FormatInt(tx.now.Uptime.Milliseconds(), 10),
			strconv.Quote(ident.FullName(pod)),
		}, "\t")...)
	}
}

// readSticky returns the lines that still count, oldest first, and how many do not.
func (s *side) readSticky(now Instant) (current []StickyAddress, stale int) {
	period := s.store.options.Sticky
	if period <= 0 || s.top(false) == nil {
		return nil, 0
	}
	data, _, _ := s.dir.read(stickyName, 2*maxStickyFile)
	lines := strings.Split(string(data), "\n")
	if lines[0] != stickyHeading {
		return nil, 0
	}
	boot := strconv.FormatUint(digest([]byte(now.Boot)), 16)
	latest := make(map[netip.Addr]StickyAddress, len(lines))
	for i, line := range lines[1:] {
		f := strings.Split(line, "\t")
		if len(f) != 6 {
			continue
		}
		addr, badAddr := netip.ParseAddr(f[0])
		wall, badWall := strconv.ParseInt(f[2], 10, 64)
		uptime, badUptime := strconv.ParseInt(f[4], 10, 64)
		pod, badPod := strconv.Unquote(f[5])
		if cmp.Or(badAddr, badWall, badUptime, badPod) != nil {
			continue
		}
		// Only the wall clock reaches across a reboot.
		age := max(now.Wall.Sub(time.UnixMilli(wall)), 0)
		if f[3] == boot {
			age = now.Uptime - time.Duration(uptime)*time.Millisecond
		}
		released := f[1] == "true"
		latest[addr] = StickyAddress{Addr: addr, Pod: pod, Released: released, Left: period - age, line: line, at: i}
	}
	for _, a := range latest {
		if a.Pod != "" && (!a.Released || a.Left > 0) {
			current = append(current, a)
		}
	}
	sort.Slice(current, func(i, j int) bool { return current[i].at < current[j].at })
	return current, len(lines) - 1 - len(current)
}

// StickyAddresses reads them without the lock, oldest first.
func (s *Store) StickyAddresses() []StickyAddress {
	side := s.side()
	defer side.close()
	current, _ := side.readSticky(s.clock())
	return current
}

// StickyAddresses is [Store.StickyAddresses] under the lock.
func (tx *Tx) StickyAddresses() []StickyAddress {
	current, stale := tx.side.readSticky(tx.now)
	tx.stickyIsStale = stale >= max(minStaleSticky, len(current))
	return current
}

// saveSticky appends the queued lines, after dropping dead ones if there are many.
func (tx *Tx) saveSticky() {
	if len(tx.sticky) == 0 || tx.side.top(true) == nil {
		return
	}
	d := tx.side.dir
	fd, st, err := d.open(stickyName, unix.O_RDWR|unix.O_APPEND|unix.O_CREAT)
	if err != nil {
		return
	}
	defer unix.Close(fd)
	heading, err := readAt(fd, make([]byte, len(stickyHeading)), 0)
	if err != nil || (string(heading) == stickyHeading && st.Size < maxStickyFile && !tx.stickyIsStale) {
		_, _ = unix.Write(fd, tx.sticky)
		return
	}
	current, _ := tx.side.readSticky(tx.now)
	if st.Size >= maxStickyFile {
		current = current[len(current)/2:]
	}
	text := []byte(stickyHeading)
	for _, a := range current {
		text = append(append(text, '\n'), a.line...)
	}
	tx.side.replace(stickyName, append(text, tx.sticky...))
}
