package store

import (
	"bytes"
	"cmp"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/iprange"
)

// The owner index is a hash table from container ID to addresses, plus the
// longest runs of taken addresses. It is a hint, and is believed only if
//
//   - its header names this boot and the directory's present inode, mtime and
//     ctime, which any other writer or any crash of ours changes; and
//   - the header matches its checksum, and each bucket the checksum that the
//     header has for it, which a torn, zeroed or stale page does not.
//
// Even then its callers read a file before they rely on it, and make a
// reservation only with a call that cannot replace one.
const (
	indexName  = "index"
	indexMagic = "ipam-local index 2\n\x00\x00\x00\x00\x00"

	bucketSize = 4096
	entrySize  = 8 + 16 // digest of the ID, address
	maxEntries = (bucketSize - 8) / entrySize
	// fillTarget lets a new table double its entries before a bucket overflows.
	fillTarget = 64
	maxBuckets = 1 << 16
	// maxPerID keeps one ID on thousands of files, such as an admin's
	// placeholder, from filling a bucket. Looking it up then takes a scan.
	maxPerID = 16
	// maxRuns leaves no unlisted run in a /16 longer than about 512 addresses.
	maxRuns = 128

	// The header: magic, checksum of the rest, state (5 words), the counts of
	// buckets and runs, the outside change, the counts of IPv4 and IPv6 files,
	// each bucket's checksum, the runs.
	sumAt, stateAt, countsAt, changeAt, filesAt, tableAt = 24, 32, 72, 80, 88, 96
)

// crowded stands in an entry for "more addresses than are listed".
var crowded [16]byte

type index struct {
	tx      *Tx
	fd      int // -1 if the file is not open
	valid   bool
	dirty   bool
	fresh   bool // built from a scan, so the file is written anew
	sums    []uint64
	buckets map[int][]byte // the entries of those read or built so far
	runs    iprange.Spans
	// outsideChange is as [Tx.OutsideChange] describes it.
	outsideChange  uint64
	files4, files6 uint32
}

func (x *index) countOf(addr netip.Addr) *uint32 {
	if addr.Is4() {
		return &x.files4
	}
	return &x.files6
}

// dirState is what the header must say for the index to be believed.
func (x *index) dirState() []byte {
	var st unix.Stat_t
	if unix.Fstat(x.tx.dir.fd, &st) != nil {
		return nil
	}
	var b []byte
	for _, word := range [...]uint64{digest([]byte(x.tx.now.Boot)), st.Dev, st.Ino, uint64(st.Mtim.Nano()), uint64(st.Ctim.Nano())} {
		b = le.AppendUint64(b, word)
	}
	return b
}

func readIndex(tx *Tx) *index {
	// Unless the header shows otherwise, someone else has changed the directory.
	x := &index{tx: tx, fd: -1, buckets: map[int][]byte{}, outsideChange: uint64(tx.now.Wall.UnixNano()) | 1}
	d := tx.side.top(false)
	if d == nil {
		return x
	}
	var err error
	if x.fd, _, err = d.open(indexName, unix.O_RDWR); err != nil {
		return x
	}
	h, _ := readAt(x.fd, make([]byte, bucketSize), 0)
	if len(h) < tableAt || string(h[:sumAt]) != indexMagic || !bytes.Equal(h[stateAt:countsAt], x.dirState()) {
		return x
	}
	buckets, runs := int(le.Uint32(h[countsAt:])), int(le.Uint32(h[countsAt+4:]))
	if buckets < 1 || buckets > maxBuckets || runs < 0 || runs > maxRuns {
		return x
	}
	size := tableAt + 8*buckets + 32*runs
	if size > len(h) {
		h, _ = readAt(x.fd, make([]byte, size), 0)
	}
	if size > len(h) || le.Uint64(h[sumAt:]) != digest(h[stateAt:size]) {
		return x
	}
	x.sums = make([]uint64, buckets)
	for i := range x.sums {
		x.sums[i] = le.Uint64(h[tableAt+8*i:])
	}
	for run := range slices.Chunk(h[tableAt+8*buckets:size], 32) {
		x.runs = append(x.runs, iprange.Span{First: addrIn(run), Last: addrIn(run[16:])})
	}
	x.outsideChange, x.files4, x.files6 = le.Uint64(h[changeAt:]), le.Uint32(h[filesAt:]), le.Uint32(h[filesAt+4:])
	x.valid = true
	return x
}

func addrIn(b []byte) netip.Addr { return netip.AddrFrom16([16]byte(b)).Unmap() }

func entryFor(id ContainerID, addr [16]byte) []byte {
	return append(le.AppendUint64(make([]byte, 0, entrySize), digest([]byte(id))), addr[:]...)
}

func (x *index) offset(bucket int) int64 {
	headerPages := (tableAt+8*len(x.sums)+32*maxRuns)/bucketSize + 1
	return int64(headerPages+bucket) * bucketSize
}

// slot mixes the digest once more, as FNV's bits are uneven for similar IDs.
func (x *index) slot(entry []byte) int {
	return int(le.Uint64(entry) * golden >> 40 % uint64(len(x.sums)))
}

// loadBucket loads the bucket that entry belongs in. Damage invalidates the index.
func (x *index) loadBucket(entry []byte) (slot int, ok bool) {
	if !x.valid {
		return 0, false
	}
	slot = x.slot(entry)
	if _, loaded := x.buckets[slot]; loaded {
		return slot, true
	}
	page, _ := readAt(x.fd, make([]byte, bucketSize), x.offset(slot))
	x.valid = len(page) >= 8 && le.Uint64(page) <= uint64(len(page)-8)/entrySize
	if x.valid {
		x.buckets[slot] = page[8:][:le.Uint64(page)*entrySize]
		x.valid = digest(x.buckets[slot]) == x.sums[slot]
	}
	return slot, x.valid
}

// lookup returns the addresses listed for id, or false if only a scan can tell.
func (x *index) lookup(id ContainerID) ([]netip.Addr, bool) {
	key := entryFor(id, crowded)
	slot, ok := x.loadBucket(key)
	if !ok {
		return nil, false
	}
	var addrs []netip.Addr
	for e := range slices.Chunk(x.buckets[slot], entrySize) {
		if bytes.Equal(e, key) {
			return nil, false
		}
		if bytes.Equal(e[:8], key[:8]) {
			addrs = append(addrs, addrIn(e[8:]))
		}
	}
	return addrs, true
}

// markDirty must be called for every change to the directory, before it is made.
func (x *index) markDirty() { x.dirty = true }

func (x *index) add(id ContainerID, addr netip.Addr) {
	x.markTaken(addr)
	e := entryFor(id, addr.As16())
	if slot, ok := x.loadBucket(e); ok {
		x.buckets[slot] = append(x.buckets[slot], e...)
		x.valid = len(x.buckets[slot]) <= maxEntries*entrySize // else the next scan builds a larger table
	}
}

func (x *index) drop(id ContainerID, addr netip.Addr) {
	x.runs = x.runs.Without(addr)
	e := entryFor(id, addr.As16())
	if slot, ok := x.loadBucket(e); ok {
		b := x.buckets[slot]
		for i := 0; i < len(b); i += entrySize {
			if bytes.Equal(b[i:i+entrySize], e) {
				x.buckets[slot] = slices.Delete(b, i, i+entrySize)
				return
			}
		}
	}
}

func (x *index) markTaken(addr netip.Addr) { x.runs = x.runs.With(addr) }

// setRuns replaces the runs by those of a directory listing.
func (x *index) setRuns(sorted []netip.Addr) {
	x.runs = nil
	for _, a := range sorted {
		x.markTaken(a)
	}
}

// rebuild replaces the index by that of a whole scan.
func (x *index) rebuild(all []Reservation) {
	x.valid, x.dirty, x.fresh, x.runs, x.files4, x.files6 = true, true, true, nil, 0, 0
	x.sums = make([]uint64, min(len(all)/fillTarget+1, maxBuckets))
	x.buckets = make(map[int][]byte, len(x.sums))
	for slot := range x.sums {
		x.buckets[slot] = nil
	}
	perID := make(map[ContainerID]int, len(all))
	for _, r := range all {
		x.markTaken(r.Addr)
		*x.countOf(r.Addr)++
		perID[r.Owner.ID]++
		switch n := perID[r.Owner.ID]; {
		case r.Owner.ID == "" || n > maxPerID+1:
		case n <= maxPerID:
			x.add(r.Owner.ID, r.Addr)
		default:
			e := entryFor(r.Owner.ID, crowded)
			x.buckets[x.slot(e)] = append(x.buckets[x.slot(e)], e...)
		}
	}
}

// longestRuns returns at most maxRuns of the runs, in address order.
func (x *index) longestRuns() iprange.Spans {
	if len(x.runs) <= maxRuns {
		return x.runs
	}
	length := func(s iprange.Span) uint32 {
		first, last := s.First.As16(), s.Last.As16()
		return be.Uint32(last[12:]) - be.Uint32(first[12:])
	}
	runs := slices.Clone(x.runs)
	slices.SortFunc(runs, func(a, b iprange.Span) int { return cmp.Compare(length(b), length(a)) })
	// Leave room, so that a run that is still growing is not the next to go.
	return iprange.Merge(runs[:maxRuns*3/4])
}

// save writes the index if it is valid. The header goes last, and names a state
// of the directory that exists only once all else is done.
func (x *index) save() {
	if !x.valid || !x.dirty || (x.fresh && !x.recreate()) {
		return
	}
	for slot, entries := range x.buckets {
		sum := digest(entries)
		if sum == x.sums[slot] && !x.fresh {
			continue
		}
		x.sums[slot] = sum
		page := append(le.AppendUint64(make([]byte, 0, 8+len(entries)), uint64(len(entries)/entrySize)), entries...)
		if len(page) > bucketSize || writeAt(x.fd, page, x.offset(slot)) != nil {
			return
		}
	}
	// Any later change sets the mtime to the present, so a value in the past
	// gives it away even on a filesystem whose clock ticks in whole seconds.
	if x.tx.dir.touch(".", x.tx.now.Wall.Add(-2*time.Second).UnixNano()) != nil {
		return
	}
	state, runs := x.dirState(), x.longestRuns()
	if state == nil {
		return
	}
	h := append(make([]byte, 0, tableAt+8*len(x.sums)+32*len(runs)), indexMagic...)
	h = append(le.AppendUint64(h, 0), state...)
	h = le.AppendUint32(le.AppendUint32(h, uint32(len(x.sums))), uint32(len(runs)))
	h = le.AppendUint32(le.AppendUint32(le.AppendUint64(h, x.outsideChange), x.files4), x.files6)
	for _, sum := range x.sums {
		h = le.AppendUint64(h, sum)
	}
	for _, run := range runs {
		first, last := run.First.As16(), run.Last.As16()
		h = append(append(h, first[:]...), last[:]...)
	}
	le.PutUint64(h[sumAt:], digest(h[stateAt:]))
	_ = writeAt(x.fd, h, 0)
}

func (x *index) recreate() bool {
	x.close()
	d := x.tx.side.top(true)
	if d == nil {
		return false
	}
	_ = d.remove(indexName)
	var err error
	x.fd, _, err = d.open(indexName, unix.O_RDWR|unix.O_CREAT|unix.O_EXCL)
	return err == nil
}

func (x *index) close() {
	if x.fd >= 0 {
		unix.Close(x.fd)
		x.fd = -1
	}
}
