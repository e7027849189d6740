package store

import (
	"bytes"
	"encoding/binary"
	"math/bits"
	"net/netip"
	"slices"
	"sort"
	"time"

	"golang.org/x/sys/unix"
)

// The cooling file is a header and then stamps in the order of release, all of
// one size, so DEL appends and ADD reads only the end.
const (
	coolingName  = "cooling"
	coolingMagic = "ipam-local cooling 1\n"
	stampSize    = 64
	// maxStamps bounds the file at 32 MiB however long the cooldown is. Beyond
	// it the older half stops cooling early.
	maxStamps = 1 << 19
	// minExpired is how many stamps must have expired to be worth a rewrite.
	minExpired = 256
	// directLookups is how many searches of the file cost less than a table of it.
	directLookups = 8
)

// rawStamp is a stamp as stored: the address in 16 bytes, then 8 each for the
// uptime and the digests of container ID and pod UID, 16 for the start of the
// ID, and 8 for the checksum.
type rawStamp []byte

var (
	le = binary.LittleEndian
	be = binary.BigEndian
)

func newStamp(addr netip.Addr, now Instant, id ContainerID, uid PodUID) rawStamp {
	s, a := make(rawStamp, stampSize), addr.As16()
	copy(s, a[:])
	le.PutUint64(s[16:], uint64(now.Uptime))
	le.PutUint64(s[24:], digest([]byte(id)))
	le.PutUint64(s[32:], digest([]byte(uid)))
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
func coolingHeader(boot BootID) []byte {
	h := make([]byte, stampSize)
	copy(h, coolingMagic+string(boot))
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
	lookups       int
	// latest is a hash table of stamp positions plus one. A map of 10,000
	// addresses takes longer to build than all the rest of an ADD.
	latest []int32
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

// find returns the position of the latest stamp for addr, or -1.
func (c *Cooling) find(addr netip.Addr) int {
	key := addr.As16()
	if c.lookups++; c.lookups <= directLookups {
		for i := c.count() - 1; i >= 0; i-- {
			if [16]byte(c.at(i)) == key {
				return i
			}
		}
		return -1
	}
	if c.latest == nil {
		c.latest = make([]int32, 2<<bits.Len(uint(c.count())))
		for i := range c.count() {
			*c.slot([16]byte(c.at(i))) = int32(i + 1)
		}
	}
	return int(*c.slot(key)) - 1
}

// slot returns where latest has key, or the empty place for it.
func (c *Cooling) slot(key [16]byte) *int32 {
	mask := uint64(len(c.latest) - 1)
	for i := (be.Uint64(key[:])*golden + be.Uint64(key[8:])) * golden >> 32; ; i++ {
		if at := &c.latest[i&mask]; *at == 0 || [16]byte(c.at(int(*at-1))) == key {
			return at
		}
	}
}

// Through returns the zero Addr if addr is not cooling. Otherwise it returns an
// address, addr or a later one, up to which all are.
func (c *Cooling) Through(addr netip.Addr) netip.Addr {
	key := addr.As16()
	if c.block == nil && c.find(addr) < 0 { // the usual case needs no bitmap
		return netip.Addr{}
	}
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
		if s := c.at(i); c.counts(s) && c.find(s.addr()) == i {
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
	idSum, uidSum := digest([]byte(id)), digest([]byte(uid))
	var addrs []netip.Addr
	for i := c.count() - 1; i >= 0; i-- {
		s := c.at(i)
		own := le.Uint64(s[24:]) == idSum || (uid != "" && le.Uint64(s[32:]) == uidSum)
		if own && c.counts(s) && !slices.Contains(addrs, s.addr()) && c.find(s.addr()) == i {
			addrs = append(addrs, s.addr())
		}
	}
	return addrs
}

// stampLog is the open cooling file.
type stampLog struct{ fd, count int }

// openLog fails unless the file is of this version and this boot.
func (s *side) openLog(boot BootID, flags int) (stampLog, bool) {
	d := s.top(false)
	if d == nil {
		return stampLog{}, false
	}
	fd, st, err := d.open(coolingName, flags)
	if err != nil {
		return stampLog{}, false
	}
	header, _ := readAt(fd, make([]byte, stampSize), 0)
	// Rounding down leaves a torn last stamp to be overwritten.
	count := st.Size/stampSize - 1
	if !bytes.Equal(header, coolingHeader(boot)) || count > 2*maxStamps {
		unix.Close(fd)
		return stampLog{}, false
	}
	return stampLog{fd, int(count)}, true
}

func (l stampLog) read(from, count int) []byte {
	raw, _ := readAt(l.fd, make([]byte, count*stampSize), int64(from+1)*stampSize)
	return raw[:len(raw)/stampSize*stampSize]
}

// readCooling also returns how many expired stamps come before those it read.
func (s *side) readCooling(now Instant, cooldown time.Duration) (c *Cooling, expired int) {
	c = &Cooling{now: now.Uptime, cooldown: cooldown}
	log, ok := s.openLog(now.Boot, unix.O_RDONLY)
	if !ok {
		return c, 0
	}
	defer unix.Close(log.fd)
	// Bisect by the page, and take a damaged stamp for a fresh one: both can
	// only make us read more than we need.
	const page = 4096 / stampSize
	expired = page * sort.Search(log.count/page, func(p int) bool {
		last := rawStamp(log.read((p+1)*page-1, 1))
		return len(last) == 0 || !last.whole() || now.Uptime-last.uptime() < cooldown
	})
	c.raw = log.read(expired, log.count-expired)
	return c, expired
}

// replaceLog renames, so that a crash or a reader without the lock never loses
// the stamps that are kept.
func (s *side) replaceLog(boot BootID, stamps []byte) {
	if d := s.top(true); d != nil && d.recreate(stagedName, append(coolingHeader(boot), stamps...)) == nil {
		_ = unix.Renameat(d.fd, stagedName, d.fd, coolingName)
	}
}

func (s *side) appendStamps(boot BootID, stamps []byte) {
	log, ok := s.openLog(boot, unix.O_RDWR)
	if !ok {
		s.replaceLog(boot, stamps)
		return
	}
	defer unix.Close(log.fd)
	if log.count >= maxStamps {
		s.replaceLog(boot, append(log.read(log.count-maxStamps/2, maxStamps/2), stamps...))
		return
	}
	_ = writeAt(log.fd, stamps, int64(log.count+1)*stampSize)
}

// Cooling returns the stamps that are newer than cooldown, those of this
// transaction included, and drops older ones from the file once they dominate it.
func (tx *Tx) Cooling(cooldown time.Duration) *Cooling {
	c, expired := tx.side.readCooling(tx.now, cooldown)
	if expired >= max(minExpired, c.count()) {
		tx.side.replaceLog(tx.now.Boot, c.raw)
	}
	c.raw = append(c.raw, tx.stamps...)
	return c
}
