package kernel

import (
	"encoding/binary"
	"errors"
	"fmt"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// rtnlConn is a routing netlink socket. It stays in the netns where it was made. The
// netlink package builds and parses the messages, but its own socket would cost every
// ADD the start of Go's poller and a buffer of 64 KiB.
type rtnlConn struct {
	fd  int
	buf []byte
}

func dial() (*rtnlConn, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("open a netlink socket: %w", err)
	}
	return &rtnlConn{fd: fd}, nil
}

func (c *rtnlConn) close() { unix.Close(c.fd) }

// checkStrictly makes the kernel honour the target netns of an address dump.
func (c *rtnlConn) checkStrictly() error {
	if err := unix.SetsockoptInt(c.fd, unix.SOL_NETLINK, unix.NETLINK_GET_STRICT_CHK, 1); err != nil {
		return fmt.Errorf("asking for a netns by its ID takes Linux 5.0: %w", err)
	}
	return nil
}

// message is a reply: a fixed header, then attributes. It is valid only during the
// call that receives it.
type message struct {
	header     []byte
	attributes []syscall.NetlinkRouteAttr
}

func (m message) value(kind uint16) []byte {
	for _, a := range m.attributes {
		if a.Attr.Type == kind {
			return a.Value
		}
	}
	return nil
}

// number returns a 32-bit attribute, or -1.
func (m message) number(kind uint16) int32 {
	if value := m.value(kind); len(value) == 4 {
		return int32(binary.NativeEndian.Uint32(value))
	}
	return -1
}

// index is the interface's, in a message about a link or an address.
func (m message) index() int32 { return int32(binary.NativeEndian.Uint32(m.header[4:])) }

func numberAttr(kind int, n int32) *nl.RtAttr { return nl.NewRtAttr(kind, nl.Uint32Attr(uint32(n))) }

// request is a question. Its replies have a header of the same size.
type request struct {
	kind, flags int
	header      []byte
	attributes  []*nl.RtAttr
}

// ask sends a request and passes each reply to receive, if that is set. It returns
// nl.ErrDumpInterrupted if the list changed while the kernel was sending it.
func (c *rtnlConn) ask(r request, receive func(message)) error {
	req := nl.NewNetlinkRequest(r.kind, r.flags)
	req.AddRawData(r.header)
	for _, a := range r.attributes {
		req.AddRawData(a.Serialize())
	}
	size := 4 << 10
	if r.flags&unix.NLM_F_DUMP == unix.NLM_F_DUMP {
		size = 64 << 10
	}
	if len(c.buf) < size {
		c.buf = make([]byte, size)
	}
	if _, err := unix.Write(c.fd, req.Serialize()); err != nil {
		return err
	}
	for interrupted := error(nil); ; {
		n, _, err := unix.Recvfrom(c.fd, c.buf, unix.MSG_TRUNC)
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return err
		} else if n > len(c.buf) {
			return errors.New("a netlink reply is too large")
		}
		replies, err := syscall.ParseNetlinkMessage(c.buf[:n])
		if err != nil {
			return err
		}
		for _, reply := range replies {
			if reply.Header.Seq != req.Seq {
				continue // left over from a request that failed
			}
			if reply.Header.Flags&unix.NLM_F_DUMP_INTR != 0 {
				interrupted = nl.ErrDumpInterrupted
			}
			if last, err := deliver(reply, len(r.header), receive); err != nil {
				return err
			} else if last {
				return interrupted
			}
		}
	}
}

func deliver(reply syscall.NetlinkMessage, headerSize int, receive func(message)) (last bool, err error) {
	if reply.Header.Type == unix.NLMSG_DONE || reply.Header.Type == unix.NLMSG_ERROR {
		if len(reply.Data) >= 4 && binary.NativeEndian.Uint32(reply.Data) != 0 {
			err = unix.Errno(-int32(binary.NativeEndian.Uint32(reply.Data)))
		}
		return true, err
	}
	if len(reply.Data) < headerSize {
		return true, errors.New("short netlink reply")
	}
	attributes, err := nl.ParseRouteAttr(reply.Data[headerSize:])
	if err == nil && receive != nil {
		receive(message{reply.Data[:headerSize], attributes})
	}
	return reply.Header.Flags&unix.NLM_F_MULTI == 0, err
}

// administered reports whether we have CAP_NET_ADMIN over the socket's own netns.
// The capability alone could be that of a user namespace beneath its owner's.
func (c *rtnlConn) administered() bool {
	return capable(unix.CAP_NET_ADMIN) && unix.SetsockoptInt(c.fd, unix.SOL_SOCKET, unix.SO_MARK, 0) == nil
}
