// Command imitation is a CNI plugin that stands in for Multus or for whereabouts, by the name that it is given.
// Neither is in Debian or conda-forge. It reads and writes their objects as they do, through kubectl.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"

	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/version"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/whereabouts"
)

func main() {
	verbs := skel.CNIFuncs{Add: attach, Del: detach}
	if filepath.Base(os.Args[0]) == whereabouts.Type {
		verbs = skel.CNIFuncs{Add: allocate, Del: deallocate}
	}
	skel.PluginMainFuncs(verbs, version.All, "an imitation")
}

func kubectl(stdin []byte, args ...string) ([]byte, error) {
	var stderr bytes.Buffer
	cmd := exec.Command("kubectl", args...)
	cmd.Stdin, cmd.Stderr = bytes.NewReader(stdin), &stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, errors.New(stderr.String())
	}
	return out, nil
}

// savedConfig is where an ADD leaves its config, so that the DEL goes to the same IPAM.
func savedConfig(args *skel.CmdArgs) string { return "/run/imitation-" + args.ContainerID }

// attach gives every pod the network default/storage, as that is defined at this moment.
func attach(args *skel.CmdArgs) error {
	config, err := kubectl(nil, "get", "network-attachment-definitions", "storage", "-o=jsonpath={.spec.config}")
	if err != nil {
		return err
	}
	if err := os.WriteFile(savedConfig(args), config, 0o600); err != nil {
		return err
	}
	answer, err := invoke.DelegateAdd(context.Background(), "macvlan", config, nil)
	if err != nil {
		return err
	}
	result, err := current.GetResult(answer)
	if err != nil {
		return err
	}
	status := fmt.Sprintf(`k8s.v1.cni.cncf.io/network-status=[{"name":"default/storage","interface":%q,"ips":[%q]}]`, args.IfName, result.IPs[0].Address.IP)
	if _, err := kubectl(nil, "annotate", "--overwrite", "pod", netconf.PodInArgs(args.Args).Name, status); err != nil {
		return err
	}
	return answer.Print()
}

func detach(args *skel.CmdArgs) error {
	config, err := os.ReadFile(savedConfig(args))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err == nil {
		err = invoke.DelegateDel(context.Background(), "macvlan", config, nil)
	}
	if err != nil {
		return err
	}
	return os.Remove(savedConfig(args))
}

type allocation struct {
	ID     string `json:"id"`
	Pod    string `json:"podref"`
	IfName string `json:"ifname,omitempty"`
}

type config struct {
	IPAM struct {
		Range netip.Prefix `json:"range"`
		First netip.Addr   `json:"range_start"`
		Last  netip.Addr   `json:"range_end"`
	}
}

// changePool writes it back only if nobody else has meanwhile, and otherwise begins again.
func changePool(args *skel.CmdArgs, change func(config, map[string]allocation) error) (err error) {
	var c config
	if err := json.Unmarshal(args.StdinData, &c); err != nil {
		return err
	}
	for range 50 {
		var pool struct {
			APIVersion string          `json:"apiVersion"`
			Kind       string          `json:"kind"`
			Metadata   json.RawMessage `json:"metadata"`
			Spec       struct {
				Range       string                `json:"range"`
				Allocations map[string]allocation `json:"allocations"`
			} `json:"spec"`
		}
		text, getErr := kubectl(nil, "-n=kube-system", "get", "ippool", whereabouts.PoolName("", c.IPAM.Range.String()), "-o=json")
		if err := errors.Join(getErr, json.Unmarshal(text, &pool)); err != nil {
			return err
		}
		if err := change(c, pool.Spec.Allocations); err != nil {
			return err
		}
		text, _ = json.Marshal(pool)
		if _, err = kubectl(text, "replace", "--validate=false", "-f", "-"); err == nil {
			break
		}
	}
	return err
}

// allocate takes the lowest address that the pool has no entry for. It knows only IPv4 subnets of up to 256.
func allocate(args *skel.CmdArgs) error {
	result := &current.Result{CNIVersion: "1.0.0"}
	err := changePool(args, func(c config, allocations map[string]allocation) error {
		for addr := c.IPAM.First; addr.Compare(c.IPAM.Last) <= 0; addr = addr.Next() {
			offset := strconv.Itoa(int(addr.As4()[3] - c.IPAM.Range.Addr().As4()[3]))
			if _, isTaken := allocations[offset]; !isTaken {
				allocations[offset] = allocation{args.ContainerID, ident.FullName(netconf.PodInArgs(args.Args)), args.IfName}
				result.IPs = []*current.IPConfig{{Address: net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(c.IPAM.Range.Bits(), 32)}}}
				return nil
			}
		}
		return errors.New("the range is full")
	})
	if err != nil {
		return err
	}
	return types.PrintResult(result, result.CNIVersion)
}

func deallocate(args *skel.CmdArgs) error {
	return changePool(args, func(_ config, allocations map[string]allocation) error {
		maps.DeleteFunc(allocations, func(_ string, a allocation) bool { return a.ID == args.ContainerID && a.IfName == args.IfName })
		return nil
	})
}
