//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// The tests' own netns stands in for kube-proxy, and passes on what comes to the API server's ClusterIP.
const apiAddress, clusterIP = "10.77.0.1", "10.96.0.1"

// cluster is a machine with a whole control plane, and nodes that are machines of their
// own. A bridge in the tests' private netns joins them. Commands run on the first.
type cluster struct {
	*machine
	lan   netlink.Link
	nodes map[string]*node
	// delay is how late, in nanoseconds, each answer comes through the ClusterIP.
	delay *atomic.Int64
}

func newCluster(t testing.TB) *cluster {
	t.Helper()
	c := newAPIServer(t)
	c.sh(`"$TESTBED_ROOT"/e2e/kube.sh managers`)
	return c
}

// newSwitch returns a bridge in the tests' own netns.
func newSwitch(t testing.TB, name string) netlink.Link {
	bridge := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: name, TxQLen: -1}}
	// A bridge would otherwise take the lowest MAC of its ports, and change it as machines come and go.
	bridge.HardwareAddr = net.HardwareAddr{2, 0, 0, 0, 0, 1}
	Must(t, errors.Join(netlink.LinkAdd(bridge), netlink.LinkSetUp(bridge)))
	t.Cleanup(func() { Must(t, netlink.LinkDel(bridge)) })
	return bridge
}

// newAPIServer returns a cluster that has no scheduler and no controllers.
func newAPIServer(t testing.TB) *cluster {
	t.Helper()
	c := &cluster{machine: newMachine(t), lan: newSwitch(t, "lan"), nodes: map[string]*node{}, delay: new(atomic.Int64)}
	c.connect(c.machine, apiAddress)
	c.sh(`"$TESTBED_ROOT"/e2e/kube.sh api-server ` + apiAddress)
	for _, cidr := range []string{"10.77.0.254/24", clusterIP + "/32"} {
		addr, err := netlink.ParseAddr(cidr)
		Must(t, errors.Join(err, netlink.AddrAdd(c.lan, addr)))
	}
	listener, err := net.Listen("tcp", clusterIP+":443")
	Must(t, err)
	c.passToAPIServer(listener)
	return c
}

func (c *cluster) passToAPIServer(listener net.Listener) {
	c.t.Cleanup(func() { listener.Close() })
	pass := func(to, from net.Conn) { _, _ = io.Copy(to, from); to.Close(); from.Close() }
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			if server, err := net.Dial("tcp", apiAddress+":6443"); err != nil {
				client.Close()
			} else {
				go pass(server, client)
				go c.passLate(client, server)
			}
		}
	}()
}

// passLate delays what the API server sends, and keeps its order.
func (c *cluster) passLate(to, from net.Conn) {
	type chunk struct {
		data []byte
		due  time.Time
	}
	queue := make(chan chunk, 1024)
	go func() {
		defer close(queue)
		buffer := make([]byte, 32<<10)
		for n, err := from.Read(buffer); err == nil; n, err = from.Read(buffer) {
			queue <- chunk{slices.Clone(buffer[:n]), time.Now().Add(time.Duration(c.delay.Load()))}
		}
	}()
	for next := range queue {
		time.Sleep(time.Until(next.due))
		_, _ = to.Write(next.data) // the other direction closes both if the client has gone
	}
	to.Close()
}

// addNode starts one with stock host-local, and the images in the archives that the pattern matches.
func (c *cluster) addNode(name, subnet, archives string) *node {
	c.t.Helper()
	n := bareNode(c.t, conflist(bridge, HostLocal, `"subnet":"`+subnet+`"`))
	n.startRuntime()
	n.load(archives)
	c.join(name, n)
	return n
}

func (n *node) load(archives string) {
	n.t.Helper()
	n.sh(`for archive in ` + archives + `; do ctr -n k8s.io images import $archive; done`)
}

func (c *cluster) connect(m *machine, address string) {
	c.t.Helper()
	plug(m, "uplink", c.lan)
	m.sh("ip addr add " + address + "/24 dev uplink; ip link set uplink up; ip route add " + clusterIP + " dev uplink")
}

// plug gives a machine an interface on a switch.
func plug(m *machine, name string, into netlink.Link) {
	m.t.Helper()
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.MasterIndex = fmt.Sprint(name, "-", m.anchorPID), into.Attrs().Index
	veth.PeerName, veth.PeerNamespace = name, netlink.NsPid(m.anchorPID)
	Must(m.t, errors.Join(netlink.LinkAdd(veth), netlink.LinkSetUp(veth)))
}

// join starts the kubelet of a node whose runtime is up, or starts it again after a
// reboot. The name ends in a digit.
func (c *cluster) join(name string, n *node, flags ...string) {
	c.t.Helper()
	address := "10.77.0.1" + name[len(name)-1:]
	c.nodes[name] = n
	c.connect(n.machine, address)
	n.sh(fmt.Sprintf(`cp %s/kubeconfig $KUBECONFIG; "$TESTBED_ROOT"/e2e/kube.sh kubelet %s %s %s`,
		c.dir, name, address, strings.Join(flags, " ")))
}

// createPod leaves it to the scheduler to put the pod on the node.
func (c *cluster) createPod(name, node string) {
	c.t.Helper()
	c.await(fmt.Sprintf(`kubectl run %s --image %s --image-pull-policy Never --overrides \
		'{"spec":{"nodeSelector":{"kubernetes.io/hostname":%q},"terminationGracePeriodSeconds":1,"automountServiceAccountToken":false}}'`, name, image, node))
}

// addressOf waits until the pod runs.
func (c *cluster) addressOf(name string) string {
	c.t.Helper()
	return strings.TrimPrefix(c.await(`kubectl get pod `+name+` -o jsonpath='{.status.phase} {.status.podIP}' | grep '^Running 1'`), "Running ")
}

// secondNetwork gives every pod an eth1 on the nodes' common link, with no Multus.
const (
	secondFile    = "/etc/cni/net.d/20-storage.conflist"
	secondNetwork = `{"cniVersion":"1.0.0","name":"storage","plugins":[
		{"type":"macvlan","master":"uplink","ipam":{"type":"ipam-local","sharedRange":"storage"}}]}`
	twoNetworks = `[plugins."io.containerd.grpc.v1.cri".cni]
  max_conf_num = 2
`
)

// addNodeForSharing starts one that loads a second config, with the images that make image has built under a tag.
func (c *cluster) addNodeForSharing(name, subnet, tag string) *node {
	c.t.Helper()
	n := bareNode(c.t, conflist(bridge, HostLocal, `"subnet":"`+subnet+`"`))
	n.sh(`cp "$TESTBED_ROOT"/.tools/test/macvlan /opt/cni/bin/`)
	n.write("/etc/containerd/config.toml", containerdConfig+twoNetworks)
	n.startRuntime()
	n.load(`"$TESTBED_ROOT"/dist/*.oci.tar`)
	n.sh(`for image in localhost/ipam-{agent,controller}; do ctr -n k8s.io images tag --force $image:` + tag + ` $image:$(cat "$TESTBED_ROOT"/VERSION); done`)
	c.join(name, n)
	return n
}
