package store

import (
	"bytes"
	"context"
	"net/netip"
	"slices"
	"sort"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/iprange"
)

// The index is a hash table from a container ID to its addresses, and from an address
// to the records that name it, plus the longest runs of taken addresses. It is believed only if
//
//   - its header names this boot, and the present inode and times of the network's directory
//     and of the records', which any other writer or any crash of ours changes; and
//   - the header matches its checksum, and each bucket the checksum that the
//     header has for it, which a torn, zeroed or stale page does not.
//
// Even then its callers read a file before they rely on it, and make a
// reservation only with a call that cannot replace one.
const (
	indexName  = "index"
	indexMagic = "ipam-local index 3\n\x00\x00\x00\x00\x00"

	bucketSize = 4096
	entrySize  = 8 + 16 // key, value
	maxEntries = (bucketSize - 8) / entrySize
	// fillTarget lets a new table double its entries before a bucket overflows.
	fillTarget = 64
	maxBuckets = 1 << 16
	// maxPerKey keeps one ID on thousands of files, such as an admin's
	// placeholder, from filling a bucket. Looking it up then takes a scan.
	maxPerKey = 16
	// maxRuns leaves no unlisted run in a /16 longer than about 512 addresses.
	maxRuns = 128

	// The header: magic, checksum of the rest, state (7 words), the counts of
	// buckets and runs, the time of the scan, the counts of IPv4 and IPv6 files,
	// each bucket's checksum, the runs.
	sumAt, stateAt, countsAt, scannedAt, filesAt, tableAt = 24, 32, 88, 96, 104, 112
)

// entry is an owner's key and an address, or an address's key and a [recordID].
type entry struct {
	key   uint64
	value [16]byte
}

// crowded is the value that stands for "more than are listed".
var crowded [16]byte

func ownerKey(id ContainerID) uint64    { return digest([]byte(id)) }
func addressKey(addr netip.Addr) uint64 { return digest(addr.AppendTo([]byte("\n"))) } // no ID has a newline

func fileEntry(r Reservation) entry { return entry{ownerKey(r.Owner.ID), r.Addr.As16()} }

func forEachEntry(record *Record, visit func(entry)) {
	var value [16]byte
	le.PutUint64(value[:], uint64(recordIDOf(record.Owner)))
	for _, b := range record.bindings {
		visit(entry{addressKey(b.addr), value})
	}
}

func (e entry) encode() []byte {
	return append(le.AppendUint64(make([]byte, 0, entrySize), e.key), e.value[:]...)
}

type index struct {
	tx      *Tx
	fd      int // -1 if the file is not open
	valid   bool
	dirty   bool
	fresh   bool // built from a scan, so the file is written anew
	sums    []uint64
	buckets map[int][]byte // the entries of those read or built so far
	runs    iprange.Spans
	// scanned is the time of the scan that the index began with, in nanoseconds.
	scanned        uint64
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
	var st, records unix.Stat_t
	if d := x.tx.side.recordsDir(false); unix.Fstat(x.tx.dir.fd, &st) != nil ||
		(d != nil && unix.Fstat(d.fd, &records) != nil) {
		return nil
	}
	var b []byte
	for _, word := range [...]uint64{
		digest([]byte(x.tx.now.Boot)), st.Dev, st.Ino, uint64(st.Mtim.Nano()), uint64(st.Ctim.Nano()),
		records.Ino, uint64(records.Ctim.Nano()),
	} {
		b = le.AppendUint64(b, word)
	}
	return b
}

func readIndex(tx *Tx) *index {
	x := &index{tx: tx, fd: -1, buckets: map[int][]byte{}, scanned: uint64(tx.now.Wall.UnixNano())}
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
	buckets := int(le.Uint32(h[countsAt:]))
	runs := int(le.Uint32(h[countsAt+4:]))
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
	x.scanned = le.Uint64(h[scannedAt:])
	x.files4 = le.Uint32(h[filesAt:])
	x.files6 = le.Uint32(h[filesAt+4:])
	x.valid = true
	return x
}

func addrIn(b []byte) netip.Addr { return netip.AddrFrom16([16]byte(b)).Unmap() }

func (x *index) offset(bucket int) int64 {
	headerPages := (tableAt+8*len(x.sums)+32*maxRuns)/bucketSize + 1
	return int64(headerPages+bucket) * bucketSize
}

// slot mixes the key once more, as FNV's bits are uneven for similar IDs.
func (x *index) slot(key uint64) int { return int(key * golden >> 40 % uint64(len(x.sums))) }

// loadBucket loads the bucket that key belongs in. Damage invalidates the index.
func (x *index) loadBucket(key uint64) (slot int, ok bool) {
	if !x.valid {
		return 0, false
	}
	slot = x.slot(key)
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

// lookup returns the values listed for key, or false if only a scan can tell.
func (x *index) lookup(key uint64) (values [][16]byte, ok bool) {
	slot, ok := x.loadBucket(key)
	if !ok {
		return nil, false
	}
	for e := range slices.Chunk(x.buckets[slot], entrySize) {
		if le.Uint64(e) == key {
			values = append(values, [16]byte(e[8:]))
		}
	}
	if slices.Contains(values, crowded) {
		return nil, false
	}
	return values, true
}

// markDirty must be called for every change to the directory, before it is made.
func (x *index) markDirty() { x.dirty = true }

func (x *index) add(e entry) {
	if slot, ok := x.loadBucket(e.key); ok {
		x.buckets[slot] = append(x.buckets[slot], e.encode()...)
		x.valid = len(x.buckets[slot]) <= maxEntries*entrySize // else the next scan builds a larger table
	}
}

func (x *index) drop(e entry) {
	slot, ok := x.loadBucket(e.key)
	b, encoded := x.buckets[slot], e.encode()
	for i := 0; ok && i < len(b); i += entrySize {
		if bytes.Equal(b[i:i+entrySize], encoded) {
			x.buckets[slot] = slices.Delete(b, i, i+entrySize)
			return
		}
	}
}

func (x *index) markTaken(addr netip.Addr) { x.runs = x.runs.With(addr) }

// rebuild replaces the index by that of all the files and records. If a record cannot
// be read, the index stays invalid, since it would say that no record names the address.
func (x *index) rebuild(all []Reservation) {
	var entries []entry
	keep := func(e entry) { entries = append(entries, e) }
	x.runs, x.files4, x.files6 = nil, 0, 0
	for _, r := range all {
		x.markTaken(r.Addr)
		*x.countOf(r.Addr)++
		if r.Owner.ID != "" {
			keep(fileEntry(r))
		}
	}
	err := x.tx.side.eachRecord(context.Background(), func(r *Record) { forEachEntry(r, keep) })
	x.valid, x.dirty, x.fresh = err == nil, true, true
	x.sums = make([]uint64, min(len(entries)/fillTarget+1, maxBuckets))
	x.buckets = make(map[int][]byte, len(x.sums))
	for slot := range x.sums {
		x.buckets[slot] = nil
	}
	perKey := make(map[uint64]int, len(entries))
	for _, e := range entries {
		switch perKey[e.key]++; {
		case perKey[e.key] <= maxPerKey:
			x.add(e)
		case perKey[e.key] == maxPerKey+1:
			x.add(entry{e.key, crowded})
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
	sort.Slice(runs, func(i, j int) bool { return length(runs[i]) > length(runs[j]) })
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
	h = le.AppendUint32(le.AppendUint32(le.AppendUint64(h, x.scanned), x.files4), x.files6)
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
