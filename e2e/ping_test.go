//go:build e2e

package e2e

import (
	"fmt"
	"regexp"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// hostNetns stands for the node itself where a pod's netns could.
const hostNetns = "/proc/self/ns/net"

// ping waits for each of to's addresses to answer from, or the node if that is nil.
func (n *node) ping(from, to *pod) {
	n.t.Helper()
	netns := hostNetns
	if from != nil {
		netns = from.netns
	}
	for _, addr := range to.addrs {
		n.await("nsenter --net=" + netns + " busybox ping -c1 -W1 " + addr)
	}
}

// keepPinging returns after the first reply, and goes on until the node halts.
func (n *node) keepPinging(netns, addr string) {
	n.t.Helper()
	n.daemon("ping", "nsenter --net="+netns+" busybox ping -i 0.2 "+addr)
	n.await("tee /dev/stderr <$NODE/ping.log | grep seq=")
}

// lostNoPing checks the replies that keepPinging has had, which are numbered from 0.
func (n *node) lostNoPing(moreThan int) {
	n.t.Helper()
	replies := regexp.MustCompile(`seq=(\d+)`).FindAllStringSubmatch(readFile(n.t, n.dir+"/ping.log"), -1)
	if len(replies) <= moreThan {
		n.t.Fatal("got ", len(replies), " replies to ping, want more than ", moreThan)
	}
	for i, reply := range replies {
		Equal(n.t, "the number of the next reply to ping", reply[1], fmt.Sprint(i))
	}
}

// netnsWith returns the path of the netns that has an address.
func (n *node) netnsWith(addr string) string {
	n.t.Helper()
	return n.sh(`for ns in /run/netns/*; do
		if [ -n "$(nsenter --net=$ns ip -o addr show to ` + addr + `)" ]; then echo $ns; fi; done | grep .`)
}
