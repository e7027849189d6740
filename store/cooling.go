package store

import (
	"bytes"
	"encoding/binary"
	"math/bits"
	"net/netip"
	"sort"
	"time"

	"github.com/ipamlocal/ipam-local/internal/ident"
)

// The cooling file is a header and then stamps in the order of release, all of
// one size, so DEL appends and ADD reads only the end.
const (
	coolingName  = "cooling"
	coolingMagic = "ipam-local cooling 2\n"
	// coolingMagic1 files are read and appended to as they are. Their stamps
	// have the rest of the UID's digest in place of the name's.
	coolingMagic1 = "ipam-local cooling 1\n"
	stampSize     = 64
	// maxStamps bounds the file at 32 MiB however long the cooldown is. Beyond
	// it the older half stops cooling early.
	maxStamps = 1 << 19
	// minExpired is how many stamps must have expired to be worth a rewrite.
	minExpired = 256
)

// rawStamp is a stamp as stored: the address in 16 bytes, then 8 each for the
// uptime and the digest of the container ID, 4 each for the digests of the pod's
// UID and name, 16 for the start of the ID, and 8 for the checksum. Version 1 has 8 for the UID, and no name.
type rawStamp []byte

var (
	le = binary.LittleEndian
	be = binary.BigEndian
)

func newStamp(addr netip.Addr, now Instant, id ContainerID, pod Pod) rawStamp {
	s, a := make(rawStamp, stampSize), addr.As16()
	copy(s, a[:])
	le.PutUint64(s[16:], uint64(now.Uptime))
	le.PutUint64(s[24:], digest([]byte(id)))
	le.PutUint32(s[32:], uint32(digest([]byte(pod.UID))))
	le.PutUint32(s[36:], uint32(digest([]byte(ident.FullName(pod)))))
	copy(s[40:56], id)
	le.PutUint64(s[56:], s.checksum())
	return s
}

func (s rawStamp) addr() netip.Addr      { return netip.AddrFrom16([16]byte(s)).Unmap() }
func (s rawStamp) uptime() time.Duration { return time.Duration(le.Uint64(s[16:])) }
func (s rawStamp) whole() bool           { return le.Uint64(s[56:]) == s.checksum() }

// checksum goes by the word, since one ADD may check thousands of stamps.
func (s rawStamp) checksum() uint64 {
	sum := uint64(1)
	for i := 0; i < 56; i += 8 {
		sum = bits.RotateLeft64((sum^le.Uint64(s[i:]))*golden, 31)
	}
	return sum
}

// coolingHeader ties the stamps to a boot: after a reboot nothing cools.
func coolingHeader(magic string, boot BootID) []byte {
	h := make([]byte, stampSize)
	copy(h, magic+string(boot))
	return h
}

// Stamp says that an address is cooling.
type Stamp struct {
	Addr netip.Addr
	// Left is how much longer it cools.
	Left time.Duration
	// HeldBy is the first 16 bytes of the last owner's ID.
	HeldBy ContainerID
}

// Cooling is the addresses released within a cooldown. Some may have been
// reserved again since.
type Cooling struct {
	raw           []byte
	now, cooldown time.Duration
	// stored is how much of raw is from the file. expired counts the stamps before those, and is 0
	// after a failed read, so that the file is not rewritten without the ones that were missed.
	stored, expired int
	// latest has the position of each address's last stamp. It is built only
	// when needed, since for 10,000 stamps that takes as long as a whole ADD.
	latest map[netip.Addr]int
	block  *block
}

// block is a bitmap of the cooling addresses among 65,536 that share a prefix.
type block struct {
	prefix [14]byte
	bits   [1 << 13]byte
}

func (c *Cooling) count() int        { return len(c.raw) / stampSize }
func (c *Cooling) at(i int) rawStamp { return c.raw[i*stampSize:][:stampSize] }

// counts reports whether s is whole and within the cooldown.
func (c *Cooling) counts(s rawStamp) bool {
	age := c.now - s.uptime()
	return age >= 0 && age < c.cooldown && s.whole()
}

// isLatest reports whether no later stamp has the address of stamp i.
func (c *Cooling) isLatest(i int) bool {
	if c.latest == nil {
		c.latest = make(map[netip.Addr]int, c.count())
		for i := range c.count() {
			c.latest[c.at(i).addr()] = i
		}
	}
	return c.latest[c.at(i).addr()] == i
}

// Len counts the stamps that have not expired, of which one address may have several.
func (c *Cooling) Len() int {
	return c.count() - sort.Search(c.count(), func(i int) bool { return c.now-c.at(i).uptime() < c.cooldown })
}

// Through returns the zero Addr if addr is not cooling. Otherwise it returns an
// address, addr or a later one, up to which all are.
func (c *Cooling) Through(addr netip.Addr) netip.Addr {
	if c.count() == 0 {
		return netip.Addr{}
	}
	key := addr.As16()
	if c.block == nil || c.block.prefix != [14]byte(key[:]) {
		c.block = &block{prefix: [14]byte(key[:])}
		for i := range c.count() {
			if s := c.at(i); [14]byte(s) == c.block.prefix && c.counts(s) {
				c.block.bits[be.Uint16(s[14:])/8] |= 1 << (s[15] % 8)
			}
		}
	}
	first := int(be.Uint16(key[14:]))
	end := first
	for end < 1<<16 && c.block.bits[end/8]&(1<<(end%8)) != 0 {
		end++
	}
	if end == first {
		return netip.Addr{}
	}
	be.PutUint16(key[14:], uint16(end-1))
	return netip.AddrFrom16(key).Unmap()
}

// Stamps returns one stamp for each address, the one released longest ago first.
func (c *Cooling) Stamps() []Stamp {
	var stamps []Stamp
	for i := range c.count() {
		if s := c.at(i); c.counts(s) && c.isLatest(i) {
			stamps = append(stamps, Stamp{
				Addr: s.addr(), Left: c.cooldown - (c.now - s.uptime()),
				HeldBy: ContainerID(bytes.TrimRight(s[40:56], "\x00")),
			})
		}
	}
	return stamps
}

// LastHeldBy returns the cooling addresses whose last owner was this container
// or this pod, newest first.
func (c *Cooling) LastHeldBy(id ContainerID, uid PodUID) []netip.Addr {
	return c.newestFirst(ownedBy(id, uid))
}

// TimesInARow counts how often this container or this pod has released addr since another last did.
func (c *Cooling) TimesInARow(addr netip.Addr, id ContainerID, uid PodUID) (times int) {
	isOwn := ownedBy(id, uid)
	for i := c.count() - 1; i >= 0; i-- {
		switch s := c.at(i); {
		case s.addr() != addr || !c.counts(s):
		case isOwn(s):
			times++
		default:
			return times
		}
	}
	return times
}

func ownedBy(id ContainerID, uid PodUID) func(rawStamp) bool {
	idSum := digest([]byte(id))
	uidSum := uint32(digest([]byte(uid)))
	return func(s rawStamp) bool {
		return le.Uint64(s[24:]) == idSum || (uid != "" && le.Uint32(s[32:]) == uidSum)
	}
}

// LastHeldUnderName returns the cooling addresses whose last owner had pod's
// namespace and name, newest first.
func (c *Cooling) LastHeldUnderName(pod Pod) []netip.Addr {
	sum := uint32(digest([]byte(ident.FullName(pod))))
	return c.newestFirst(func(s rawStamp) bool { return pod.Name != "" && le.Uint32(s[36:]) == sum })
}

func (c *Cooling) newestFirst(match func(rawStamp) bool) []netip.Addr {
	var addrs []netip.Addr
	for i := c.count() - 1; i >= 0; i-- {
		if s := c.at(i); match(s) && c.counts(s) && c.isLatest(i) {
			addrs = append(addrs, s.addr())
		}
	}
	return addrs
}
