// Package flannel reads the file in which flanneld tells its CNI plugin about the node.
package flannel

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/ipamlocal/ipam-local/internal/textfile"
)

// Env is that file. What it lacks is zero.
type Env struct {
	// Subnets are the node's, IPv4 first.
	Subnets []netip.Prefix
	MTU     int
	// LeavesMasquerading is whether the plugin must masquerade the pods, since flanneld does not.
	LeavesMasquerading bool
}

// Read returns an empty Env for a file that cannot be read.
func Read(file string) (env Env) {
	data, _ := textfile.Read(file, 1<<16)
	for line := range strings.Lines(string(data)) {
		switch key, value, _ := strings.Cut(strings.TrimSpace(line), "="); key {
		case "FLANNEL_SUBNET", "FLANNEL_IPV6_SUBNET":
			if subnet, err := netip.ParsePrefix(value); err == nil {
				env.Subnets = append(env.Subnets, subnet.Masked())
			}
		case "FLANNEL_MTU":
			env.MTU, _ = strconv.Atoi(value)
		case "FLANNEL_IPMASQ":
			env.LeavesMasquerading = value == "false"
		}
	}
	slices.SortStableFunc(env.Subnets, func(a, b netip.Prefix) int { return a.Addr().BitLen() - b.Addr().BitLen() })
	return env
}
