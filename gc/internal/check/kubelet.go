package check

import (
	"fmt"
	"net/netip"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/textfile"
)

const (
	// kubeletConfig is where kubeadm and most others put it.
	kubeletConfig  = "/var/lib/kubelet/config.yaml"
	defaultMaxPods = 110
)

// Kubelet is what its config says. It is empty if there is an Err.
type Kubelet struct {
	MaxPods    int      `yaml:"maxPods"`
	ClusterDNS []string `yaml:"clusterDNS"`
	Err        error    `yaml:"-"`
}

// ReadKubelet looks only in the usual place.
func ReadKubelet() Kubelet {
	config := Kubelet{MaxPods: defaultMaxPods}
	data, err := textfile.Read(kubeletConfig, 1<<20)
	if err != nil {
		return Kubelet{Err: err}
	}
	if err := yaml.Unmarshal(data, &config); err != nil {
		return Kubelet{Err: fmt.Errorf("%s: %w", kubeletConfig, err)}
	}
	return config
}

// kubelet reports a pod network that can hand out the address at which pods seek the cluster's DNS.
func (r *Result) kubelet() {
	if err := r.facts.Kubelet.Err; err != nil && !r.facts.NoRuntime {
		r.skip("max-pods and clusterDNS, which need kubelet's config: " + oneLine(err))
	}
	for _, text := range r.facts.Kubelet.ClusterDNS {
		dns, _ := netip.ParseAddr(text) // kubelet passes over one that is no address
		for _, n := range r.networks {
			if n.chosen && slices.ContainsFunc(n.sets, func(set iprange.Set) bool { return set.Usable(dns) }) {
				r.fail(n.problem(AddressTaken, "ipam",
					fmt.Sprintf("network %s can give a pod %s, which is kubelet's clusterDNS", n.Network, dns),
					"give pods and Services ranges that do not overlap\n"+keepOutOfRange))
			}
		}
	}
}
