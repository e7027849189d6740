package store

import (
	"net/netip"
	"strconv"
	"strings"
	"time"
	"unique"

	"github.com/ipamlocal/ipam-local/internal/ident"
)

// NetNS is what ADD saw of a sandbox's network namespace.
type NetNS struct {
	// Path is CNI_NETNS.
	Path string
	// Inode is 0 if Path was not a network namespace. The kernel reuses it.
	Inode uint64
	// Cookie is never reused within a boot. It is 0 before Linux 5.14.
	Cookie uint64
	// ParentDev and ParentInode identify the directory that held Path.
	ParentDev, ParentInode uint64
	// ProcessStart is the start time of PID, in ticks, for /proc/PID/ns/net.
	ProcessStart uint64
	// SeenFrom is the namespaces that the plugin ran in.
	SeenFrom Vantage
	// Machine is the one that the plugin ran on.
	Machine Machine

	// NSID is the number by which the netns SeenFrom.Net knows this one, if
	// HasNSID is set. The kernel drops it only when it destroys this netns.
	NSID    int32
	HasNSID bool
	// HostCookie is the cookie of the netns SeenFrom.Net, or 0.
	HostCookie uint64
	// HostLink is the index of the host's end of the attachment's veth, or 0. The
	// kernel reuses an NSID that it chose itself at once, but not this index.
	HostLink int32
}

// Identified reports whether Path was a network namespace. If not, there is no sandbox to ask about.
func (ns NetNS) Identified() bool { return ns.Inode != 0 || ns.HasNSID }

// Vantage is the inodes of a process's own namespaces.
type Vantage struct{ Mount, PID, Net uint64 }

// Record is what is known of an attachment beyond its reservation files.
type Record struct {
	Owner  Owner
	Boot   BootID
	Uptime time.Duration
	NetNS  NetNS
	Pod    Pod
	// Adopted is whether a collector wrote the record, for a file that had none.
	Adopted bool

	bindings []binding
}

// binding ties a record to one reservation file.
type binding struct {
	addr  netip.Addr
	mtime int64
}

// Addresses returns what the attachment was given.
func (r *Record) Addresses() []netip.Addr {
	addrs := make([]netip.Addr, len(r.bindings))
	for i, b := range r.bindings {
		addrs[i] = b.addr
	}
	return addrs
}

// Written returns when the newest of its reservations was made, by the clock of the machine that made it.
func (r *Record) Written() time.Time {
	var newest int64
	for _, b := range r.bindings {
		newest = max(newest, b.mtime)
	}
	return time.Unix(0, newest)
}

// A record's file is named by the digest of "ID\r\nIFNAME", in hex. Its first line is its kind and the digest of the rest.
// Then come lines of "key value": the texts, quoted as in Go, the numbers, and for each address that and its file's mtime.
// Times are nanoseconds, but for process-start, which is in ticks.

// The fields of a record in file order, one to a line, for encode and decode alike.
type (
	textField struct {
		key   string
		value *string
	}
	numberField struct {
		key   string
		value *uint64
	}
)

// recordNumbers holds the values that a Record keeps in other types than uint64.
type recordNumbers struct{ uptime, nsid, hasNSID, hostLink, adopted uint64 }

// recordFormats has each version of the file, with how many of the text and number fields it has.
var recordFormats = [...]struct {
	kind           textKind
	texts, numbers int
}{{recordKind, 9, 14}, {"ipam-local record 2", 7, 14}, {"ipam-local record 1", 7, 9}}

func (r *Record) fields(n *recordNumbers) ([9]textField, [14]numberField) {
	ns := &r.NetNS
	texts := [...]textField{
		{"id", (*string)(&r.Owner.ID)}, {"ifname", (*string)(&r.Owner.IfName)}, {"boot", (*string)(&r.Boot)},
		{"pod-namespace", &r.Pod.Namespace}, {"pod-name", &r.Pod.Name}, {"pod-uid", (*string)(&r.Pod.UID)},
		{"netns", &ns.Path}, {"machine-id", &ns.Machine.ID}, {"hostname", &ns.Machine.Hostname},
	}
	return texts, [...]numberField{
		{"uptime", &n.uptime}, {"netns-inode", &ns.Inode}, {"netns-cookie", &ns.Cookie},
		{"parent-dev", &ns.ParentDev}, {"parent-inode", &ns.ParentInode}, {"process-start", &ns.ProcessStart},
		{"from-mnt", &ns.SeenFrom.Mount}, {"from-pid", &ns.SeenFrom.PID}, {"from-net", &ns.SeenFrom.Net},
		{"from-cookie", &ns.HostCookie}, {"has-nsid", &n.hasNSID}, {"nsid", &n.nsid},
		{"host-link", &n.hostLink}, {"adopted", &n.adopted},
	}
}

func bit(set bool) uint64 {
	if set {
		return 1
	}
	return 0
}

func (r *Record) encode() []byte {
	texts, numbers := r.fields(&recordNumbers{
		uptime: uint64(r.Uptime), nsid: uint64(r.NetNS.NSID), hasNSID: bit(r.NetNS.HasNSID),
		hostLink: uint64(r.NetNS.HostLink), adopted: bit(r.Adopted),
	})
	b := make([]byte, 0, 768)
	for _, f := range texts {
		b = append(strconv.AppendQuote(append(b, f.key+" "...), *f.value), '\n')
	}
	for _, f := range numbers {
		b = append(strconv.AppendUint(append(b, f.key+" "...), *f.value, 10), '\n')
	}
	for _, bound := range r.bindings {
		b = append(bound.addr.AppendTo(append(b, "address "...)), ' ')
		b = append(strconv.AppendInt(b, bound.mtime, 10), '\n')
	}
	return b
}

// decodeRecord returns nil unless file is a whole record, of any format.
func decodeRecord(file []byte) *Record {
	for _, format := range recordFormats {
		if body := format.kind.unseal(file); body != nil {
			return decodeFields(body, format.texts, format.numbers)
		}
	}
	return nil
}

func decodeFields(body []byte, textCount, numberCount int) *Record {
	r, rest, whole := new(Record), string(body), true
	next := func(key string) string {
		var line string
		line, rest, _ = strings.Cut(rest, "\n")
		found, value, _ := strings.Cut(line, " ")
		whole = whole && found == key
		return value
	}
	var n recordNumbers
	texts, numbers := r.fields(&n)
	for _, f := range texts[:textCount] {
		text, err := strconv.Unquote(next(f.key))
		// Without the clone, each record would keep its whole file in memory.
		*f.value, whole = strings.Clone(text), whole && err == nil
	}
	for _, f := range numbers[:numberCount] {
		number, err := strconv.ParseUint(next(f.key), 10, 64)
		*f.value, whole = number, whole && err == nil
	}
	for whole && rest != "" {
		addrText, mtimeText, _ := strings.Cut(next("address"), " ")
		addr, badAddr := netip.ParseAddr(addrText)
		mtime, badTime := strconv.ParseInt(mtimeText, 10, 64)
		r.bindings = append(r.bindings, binding{addr, mtime})
		whole = whole && badAddr == nil && badTime == nil
	}
	if !whole {
		return nil
	}
	// Every record of a machine has the same texts here, so they share one copy.
	for _, text := range [...]*string{(*string)(&r.Boot), &r.NetNS.Machine.ID, &r.NetNS.Machine.Hostname} {
		*text = unique.Make(*text).Value()
	}
	r.Pod = ident.WithoutFalseNamespace(r.Pod) // store format 4 has it as podman 3 gave it
	r.Uptime = time.Duration(n.uptime)
	r.Adopted = n.adopted != 0
	r.NetNS.NSID = int32(n.nsid)
	r.NetNS.HasNSID = n.hasNSID != 0
	r.NetNS.HostLink = int32(n.hostLink)
	return r
}
