// Command floor is the least that a CNI IPAM plugin can cost: skel, one fixed
// result, and no store.
package main

import (
	"net"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/version"
)

func main() {
	add := func(*skel.CmdArgs) error {
		ip := &current.IPConfig{Address: net.IPNet{IP: net.IP{10, 0, 0, 2}, Mask: net.CIDRMask(24, 32)}, Gateway: net.IP{10, 0, 0, 1}}
		return types.PrintResult(&current.Result{CNIVersion: current.ImplementedSpecVersion, IPs: []*current.IPConfig{ip}}, "1.0.0")
	}
	skel.PluginMainFuncs(skel.CNIFuncs{Add: add, Del: func(*skel.CmdArgs) error { return nil }}, version.All, "floor")
}
