package kernel

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

var native = binary.NativeEndian

// errInterrupted means that a list changed while the kernel was sending it, so it may lack an entry.
var errInterrupted = errors.New("the list kept changing")

// errTruncated means that a datagram did not fit the buffer. One interface's message can pass any
// fixed size: a user can give it hundreds of other names, and a bridge port thousands of VLANs.
var errTruncated = errors.New("a netlink reply is too large")

// errCutShort means that a list was left unread beyond the socket's limit. The socket is then of no more use.
var errCutShort = errors.New("the list is long")

// rtnlConn is a routing netlink socket. It stays in the netns where it was made. An ADD
// sends a request for every sandbox, so the replies are read in place. docs/performance.md
// has what a netlink library would cost.
type rtnlConn struct {
	fd       int
	sequence uint32
	out, in  []byte
	// mostReplies, if set, is how many entries of a list are read.
	mostReplies int
}

// The kernel makes each datagram of a list as large as the socket's largest read, within these bounds.
// A large one takes it longer to make, even when it stays nearly empty.
const largestReply = 32 << 10

// largestMessage is far above what the kernel says of one interface.
const largestMessage = 1 << 20

var addressReply = min(os.Getpagesize(), 8<<10)

func dial() (*rtnlConn, error) { return dialWith(largestReply) }

func dialWith(buffer int) (*rtnlConn, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("open a netlink socket: %w", err)
	}
	return &rtnlConn{fd: fd, in: make([]byte, 2*buffer)}, nil
}

func (c *rtnlConn) close() { unix.Close(c.fd) }

// attributes is a run of netlink attributes.
type attributes []byte

const attrHeader, attrTypeMask = unix.SizeofRtAttr, 0x3fff

func padded(size int) int { return (size + 3) &^ 3 }

func (a attributes) with(kind uint16, value []byte) attributes {
	a = native.AppendUint16(native.AppendUint16(a, uint16(attrHeader+len(value))), kind)
	return append(append(a, value...), make([]byte, padded(len(value))-len(value))...)
}

func (a attributes) withNumber(kind uint16, n int32) attributes {
	return native.AppendUint32(native.AppendUint16(native.AppendUint16(a, attrHeader+4), kind), uint32(n))
}

// find returns the first attribute of a kind, or nil, and those that follow it.
func (a attributes) find(kind uint16) (value, rest attributes) {
	for len(a) >= attrHeader {
		size := int(native.Uint16(a))
		if size < attrHeader || size > len(a) {
			break
		}
		rest = a[min(padded(size), len(a)):]
		if native.Uint16(a[2:])&attrTypeMask == kind {
			return a[attrHeader:size], rest
		}
		a = rest
	}
	return nil, nil
}

func (a attributes) value(kind uint16) attributes {
	value, _ := a.find(kind)
	return value
}

func (a attributes) text(kind uint16) string { return unix.ByteSliceToString(a.value(kind)) }

// number returns an attribute of one, two or four bytes, or -1.
func (a attributes) number(kind uint16) int32 {
	switch value := a.value(kind); len(value) {
	case 1:
		return int32(value[0])
	case 2:
		return int32(native.Uint16(value))
	case 4:
		return int32(native.Uint32(value))
	}
	return -1
}

// message is a fixed header and then attributes. A reply is valid only during the call that receives it.
type message struct {
	header []byte
	attributes
}

// index is the interface's, in a message about an interface or an address.
func (m message) index() int32 { return int32(native.Uint32(m.header[4:])) }

// request is a question. Its replies have a header of the same size.
type request struct {
	kind, flags uint16
	message
}

// ask sends a request and passes each reply to receive, if that is set. If a reply is too large, ask
// starts again with a larger buffer, so receive may see a reply twice.
func (c *rtnlConn) ask(r request, receive func(message)) error {
	for {
		if err := c.send(r); err != nil {
			return err
		}
		err := c.readReplies(r, receive)
		if !errors.Is(err, errTruncated) || c.readSize() >= largestMessage {
			return err
		}
		c.setReadSize(4 * c.readSize())
	}
}

// readSize is the largest datagram that fits the buffer.
func (c *rtnlConn) readSize() int { return len(c.in) / 2 }

func (c *rtnlConn) setReadSize(size int) { c.in = make([]byte, 2*size) }

func (c *rtnlConn) send(r request) error {
	c.sequence++
	out := native.AppendUint32(c.out[:0], uint32(unix.SizeofNlMsghdr+len(r.header)+len(r.attributes)))
	out = native.AppendUint16(native.AppendUint16(out, r.kind), r.flags|unix.NLM_F_REQUEST)
	out = native.AppendUint32(native.AppendUint32(out, c.sequence), 0)
	c.out = append(append(out, r.header...), r.attributes...)
	_, err := unix.Write(c.fd, c.out)
	return err
}

// read takes one datagram, and the next too if it is there. The end of a list comes in one of its own.
// It never waits: the kernel makes a reply during the request, and each part of a list during the read before.
func (c *rtnlConn) read() ([]byte, error) {
	var (
		halves  [2]unix.Iovec
		headers [2]struct {
			unix.Msghdr
			size uint32
		}
		half = c.readSize()
	)
	for i := range headers {
		halves[i].Base, headers[i].Iov, headers[i].Iovlen = &c.in[i*half], &halves[i], 1
		halves[i].SetLen(half)
	}
	_, _, errno := unix.Syscall6(unix.SYS_RECVMMSG,
		uintptr(c.fd), uintptr(unsafe.Pointer(&headers)), uintptr(len(headers)), unix.MSG_DONTWAIT, 0, 0)
	if errno != 0 {
		return nil, errno
	}
	if (headers[0].Flags|headers[1].Flags)&unix.MSG_TRUNC != 0 {
		return nil, errTruncated
	}
	return append(c.in[:headers[0].size], c.in[half:][:headers[1].size]...), nil
}

// readReplies leaves the socket ready for the next request, even if it fails.
func (c *rtnlConn) readReplies(r request, receive func(message)) error {
	err := c.readToEnd(r, receive)
	if err != nil && !errors.Is(err, errCutShort) {
		c.discardReplies()
	}
	return err
}

// discardReplies ends a list that is half read, since the kernel sends no other meanwhile.
func (c *rtnlConn) discardReplies() {
	for {
		if _, err := c.read(); err != nil && !errors.Is(err, errTruncated) {
			return
		}
	}
}

func (c *rtnlConn) readToEnd(r request, receive func(message)) error {
	var interrupted error
	for replies := 0; ; {
		if c.mostReplies > 0 && replies > c.mostReplies {
			return errCutShort
		}
		data, err := c.read()
		if err != nil {
			return err
		}
		// The kernel walks a list from its start for each datagram, so a long list needs large ones.
		if len(data) > c.readSize() && c.readSize() < largestReply {
			c.setReadSize(largestReply)
		}
		for len(data) >= unix.SizeofNlMsghdr {
			size := int(native.Uint32(data))
			kind := native.Uint16(data[4:])
			flags := native.Uint16(data[6:])
			if size < unix.SizeofNlMsghdr || size > len(data) {
				return errors.New("a netlink reply has a wrong length")
			}
			body := data[unix.SizeofNlMsghdr:size]
			sequence := native.Uint32(data[8:])
			data = data[min(padded(size), len(data)):]
			if sequence != c.sequence {
				continue // left over from a request that failed
			}
			if flags&unix.NLM_F_DUMP_INTR != 0 {
				interrupted = errInterrupted
			}
			switch ends := kind == unix.NLMSG_DONE || kind == unix.NLMSG_ERROR; {
			case ends && len(body) >= 4 && native.Uint32(body) != 0:
				return unix.Errno(-int32(native.Uint32(body)))
			case ends:
				return interrupted
			case len(body) < len(r.header):
				return errors.New("short netlink reply")
			case receive != nil:
				receive(message{body[:len(r.header)], body[len(r.header):]})
			}
			if flags&unix.NLM_F_MULTI == 0 {
				return nil
			}
			replies++
		}
	}
}

// administered reports whether we have CAP_NET_ADMIN over the socket's own netns.
// The capability alone could be that of a user namespace beneath its owner's.
func (c *rtnlConn) administered() bool {
	return capable(unix.CAP_NET_ADMIN) && unix.SetsockoptInt(c.fd, unix.SOL_SOCKET, unix.SO_MARK, 0) == nil
}

// dialIn opens a socket inside a netns, which it keeps alive until it is closed.
func dialIn(opened handle) (conn *rtnlConn, err error) {
	err = opened.enter(func() (err error) { conn, err = dial(); return err })
	return conn, err
}
