//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	. "github.com/ipamlocal/ipam-local/internal/testbed"
)

const apiAddress = "10.77.0.1"

// cluster is a machine with a whole control plane, and nodes that are machines of their
// own. A bridge in the tests' private netns joins them. Commands run on the first.
type cluster struct {
	*machine
	lan   netlink.Link
	nodes map[string]*node
}

func newCluster(t *testing.T) *cluster {
	t.Helper()
	c := &cluster{machine: newMachine(t), lan: &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "lan", TxQLen: -1}}, nodes: map[string]*node{}}
	Must(t, errors.Join(netlink.LinkAdd(c.lan), netlink.LinkSetUp(c.lan)))
	t.Cleanup(func() { Must(t, netlink.LinkDel(c.lan)) })
	c.connect(c.machine, apiAddress)
	c.sh(`"$TESTBED_ROOT"/e2e/kube.sh api-server ` + apiAddress + `; "$TESTBED_ROOT"/e2e/kube.sh managers`)
	return c
}

func (c *cluster) connect(m *machine, address string) {
	c.t.Helper()
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.MasterIndex, veth.PeerName, veth.PeerNamespace = fmt.Sprint("to", m.anchorPID), c.lan.Attrs().Index, "uplink", netlink.NsPid(m.anchorPID)
	Must(c.t, errors.Join(netlink.LinkAdd(veth), netlink.LinkSetUp(veth)))
	m.sh("ip addr add " + address + "/24 dev uplink; ip link set uplink up")
}

// join starts the kubelet of a node whose runtime is up, or starts it again after a
// reboot. The name ends in a digit.
func (c *cluster) join(name string, n *node) {
	c.t.Helper()
	address := "10.77.0.1" + name[len(name)-1:]
	c.nodes[name] = n
	c.connect(n.machine, address)
	n.sh(fmt.Sprintf(`cp %s/kubeconfig $KUBECONFIG; "$TESTBED_ROOT"/e2e/kube.sh kubelet %s %s`, c.dir, name, address))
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
