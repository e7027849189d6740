//go:build e2e

package e2e

import (
	"net/netip"
	"strings"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// The containerd setting and its template are those of the docs.
func TestControllerToPod(t *testing.T) {
	const page = "docs/controller.md"
	n := bareNode(t, "")
	n.copyOurs()
	n.write("/etc/containerd/config.toml", containerdConfig+CodeBlocks(t, page, "toml")[0])
	n.write("/etc/containerd/cni.template", CodeBlocks(t, page, "gotemplate")[0])
	n.startRuntime()
	n.startKubernetes()
	n.sh(`kubectl apply -f "$TESTBED_ROOT"/deploy/ipam-controller.yaml
		cp $KUBECONFIG $NODE/account
		kubectl --kubeconfig $NODE/account config set-credentials e2e --token $(kubectl -n kube-system create token ipam-controller)`)
	n.daemon("controller", `"$TESTBED_ROOT"/bin/ipam-controller --kubeconfig $NODE/account --cluster-cidrs 10.244.0.0/16,fd00:244::/48 --service-cidrs 10.244.0.0/22`)
	cidrs := n.await(`kubectl get node node -o jsonpath='{.spec.podCIDRs[*]}' | grep .`)
	Equal(t, "podCIDRs", cidrs, "10.244.4.0/24 fd00:244::/64")

	n.createPod("a")
	p := n.runningPods(1)[0]
	Equal(t, "addresses", len(p.addrs), 2)
	for i, cidr := range strings.Fields(cidrs) {
		Equal(t, p.addrs[i]+" in "+cidr, netip.MustParsePrefix(cidr).Contains(netip.MustParseAddr(p.addrs[i])), true)
	}
	n.ownOnly(p)
	n.ping(nil, p)
	Contains(t, n.sh("ipam-gc status; kubectl describe node node"), "ranges from the last ADD", "CIDRsAssigned")
}
