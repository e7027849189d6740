package kernel

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/errlist"
)

// This file finds the netns behind each of the host's veths, on a node with too many for the kernel's list of IDs.
// The kernel searches all IDs to describe one veth, so describing them all takes quadratic time.
// ADD therefore keeps what it has learnt, and asks only about the interfaces that are new.

// Notebook keeps a note for the next ADD of this boot. It may lose it.
type Notebook interface {
	ReadPeers() []byte
	SavePeers([]byte)
}

// firstLastingIndex is the least interface index that is noted. The host gives no index twice, but a
// veth that was made in a sandbox keeps the low one that it had there, as the last pod's did.
const firstLastingIndex = 64

// peers has the ID of the netns behind each interface of the host, by its index.
type peers map[int32]nsid

func parsePeer(m message) nsid { return nsid(m.number(unix.IFLA_LINK_NETNSID)) }

// peerIDs takes a notebook that may be nil.
func peerIDs(conn *rtnlConn, notebook Notebook) ([]nsid, error) {
	cookie := cookieOf(conn.fd)
	if cookie == 0 { // nothing would tell this netns from the next one of a node that is a container
		notebook = nil
	}
	var noted peers
	if notebook != nil {
		noted = decodePeers(notebook.ReadPeers(), cookie)
	}
	all, err := conn.updatePeers(noted)
	if err != nil {
		err = fmt.Errorf("list the host's interfaces: %w", err)
	}
	if notebook != nil && err == nil {
		notebook.SavePeers(all.encode(cookie))
	}
	return slices.Collect(maps.Values(all)), err
}

func (c *rtnlConn) updatePeers(noted peers) (peers, error) {
	if len(noted) == 0 {
		return listInterfaces(c, interfaceList(), parsePeer)
	}
	// The statistics that we ask for are empty for a veth, so each reply has little more than the index.
	indexes := interfaceRequest(unix.RTM_GETSTATS, unix.NLM_F_DUMP, 0)
	indexes.header = native.AppendUint32(indexes.header[:8], 1<<(unix.IFLA_STATS_LINK_XSTATS-1))
	all, listErr := listInterfaces(c, indexes, func(message) nsid { return noNSID })
	var errs errlist.List
	errs.Add(listErr)
	for index := range all {
		if id, isNoted := noted[index]; isNoted {
			all[index] = id
			continue
		}
		d, err := c.device(index, "")
		if err == nil {
			all[index] = d.peer
		} else if !errors.Is(err, unix.ENODEV) {
			errs.Add(err)
		}
	}
	return all, errs.Err()
}

// encode leaves out an interface with no netns behind it, since its other end may be about to move.
func (p peers) encode(cookie uint64) []byte {
	data := native.AppendUint64(nil, cookie)
	for index, id := range p {
		if index >= firstLastingIndex && id != noNSID {
			data = native.AppendUint32(native.AppendUint32(data, uint32(index)), uint32(id))
		}
	}
	return data
}

func decodePeers(data []byte, cookie uint64) peers {
	const size = 8
	if len(data) < size || native.Uint64(data) != cookie {
		return nil
	}
	p := make(peers, len(data)/size)
	for data = data[size:]; len(data) >= size; data = data[size:] {
		p[int32(native.Uint32(data))] = nsid(native.Uint32(data[4:]))
	}
	return p
}
