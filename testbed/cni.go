package testbed

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"path/filepath"
	"strings"
)

// ID returns the 64 hex digits that a CRI runtime might give the named sandbox.
func ID(name string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(name))) }

// PodArgs returns the CNI_ARGS that containerd passes for a pod.
func PodArgs(name string) string {
	return "IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=" + name + ";K8S_POD_INFRA_CONTAINER_ID=" + ID(name) + ";K8S_POD_UID=uid-" + name
}

// Network is a network config. Its methods return changed copies.
type Network struct {
	Binary        Binary
	Name, Version string
	DataDir       string
	// IPAM and Top are JSON members for the ipam object and for the top level.
	IPAM, Top string
}

// NewNetwork returns a network for our plugin with a new data directory. The
// store's invariants are checked when the test ends.
func NewNetwork(t T, ipam string) Network {
	n := Network{Binary: Plugin, Name: "net", Version: "1.1.0", DataDir: t.TempDir(), IPAM: ipam}
	t.Cleanup(func() { n.Check(t) })
	return n
}

// Using has another binary serve the network.
func (n Network) Using(b Binary) Network { n.Binary = b; return n }

// With replaces the members of the ipam object.
func (n Network) With(ipam string) Network { n.IPAM = ipam; return n }

// WithTop replaces the extra members of the top level.
func (n Network) WithTop(top string) Network { n.Top = top; return n }

// Dir returns the network's directory.
func (n Network) Dir() string { return filepath.Join(n.DataDir, n.Name) }

// SideDir returns the directory of its side state.
func (n Network) SideDir() string { return filepath.Join(n.DataDir, ".ipam-local", n.Name) }

// Config returns the JSON.
func (n Network) Config() string {
	members := func(m string) string {
		if m == "" {
			return ""
		}
		return "," + m
	}
	kind := Plugin
	if n.Binary == HostLocal {
		kind = HostLocal
	}
	return fmt.Sprintf(`{"cniVersion":%q,"name":%q%s,"ipam":{"type":%q,"dataDir":%q%s}}`, n.Version, n.Name, members(n.Top), kind, n.DataDir, members(n.IPAM))
}

// Verb is a CNI command.
type Verb string

// The verbs.
const (
	Add    Verb = "ADD"
	Del    Verb = "DEL"
	Check  Verb = "CHECK"
	GC     Verb = "GC"
	Status Verb = "STATUS"
)

// Call is one run of a plugin. IfName defaults to eth0, and NetNS to a dummy.
type Call struct {
	Binary                  Binary
	Verb                    Verb
	ID, IfName, NetNS, Args string
	Config                  string
}

// Call returns the call that containerd would make for the named pod. The netns
// may be nil.
func (n Network) Call(verb Verb, pod string, ns *NetNS) Call {
	c := Call{Binary: n.Binary, Verb: verb, ID: ID(pod), Args: PodArgs(pod), Config: n.Config()}
	if ns != nil {
		c.NetNS = ns.Path
	}
	return c
}

// Add makes an ADD that must succeed, and returns its addresses joined by spaces.
func (n Network) Add(t T, pod string, ns *NetNS) string {
	t.Helper()
	return n.Call(Add, pod, ns).Must(t).Addrs
}

// Del makes a DEL that must succeed.
func (n Network) Del(t T, pod string) { t.Helper(); n.Call(Del, pod, nil).Must(t) }

// Command returns the process, ready to start.
func (c Call) Command() *exec.Cmd {
	cmd := exec.Command(c.Binary.Path())
	cmd.Env = []string{
		"CNI_COMMAND=" + string(c.Verb), "CNI_CONTAINERID=" + c.ID, "CNI_IFNAME=" + cmp.Or(c.IfName, "eth0"),
		"CNI_NETNS=" + cmp.Or(c.NetNS, "/dummy"), "CNI_ARGS=" + c.Args, "CNI_PATH=" + BinDir(), "PATH=/usr/sbin:/usr/bin:/sbin:/bin",
	}
	cmd.Stdin = strings.NewReader(c.Config)
	return cmd
}

// Reply is what a plugin answered. Code is 0 for success.
type Reply struct {
	Code         uint
	Msg, Details string
	// Addrs is the result's addresses, joined by spaces.
	Addrs  string `json:"-"`
	Stdout string `json:"-"`
}

// Run makes the call. A plugin that fails without a CNI error ends the test.
func (c Call) Run(t T) Reply {
	t.Helper()
	reply, err := ParseReply(c.Command().Output())
	Must(t, err)
	return reply
}

// Must makes a call that must succeed.
func (c Call) Must(t T) Reply {
	t.Helper()
	reply := c.Run(t)
	if reply.Code != 0 {
		t.Fatal(c.Verb, " failed: ", reply.Stdout)
	}
	return reply
}

// ParseReply reads the outcome of a plugin's process.
func ParseReply(stdout []byte, exit error) (Reply, error) {
	reply := Reply{Stdout: string(stdout)}
	if exit != nil {
		if json.Unmarshal(stdout, &reply) != nil || reply.Code == 0 {
			var stderr []byte
			if e, ok := errors.AsType[*exec.ExitError](exit); ok {
				stderr = e.Stderr
			}
			return reply, fmt.Errorf("no CNI error: %w: %s%s", exit, stdout, stderr)
		}
		return reply, nil
	}
	if len(bytes.TrimSpace(stdout)) == 0 {
		return reply, nil
	}
	var result struct {
		IPs      []struct{ Address netip.Prefix }
		IP4, IP6 struct{ IP netip.Prefix }
	}
	err := json.Unmarshal(stdout, &result)
	prefixes := []netip.Prefix{result.IP4.IP, result.IP6.IP}
	for _, ip := range result.IPs {
		prefixes = append(prefixes, ip.Address)
	}
	for _, p := range prefixes {
		if p.IsValid() {
			reply.Addrs = strings.TrimSpace(reply.Addrs + " " + p.Addr().String())
		}
	}
	return reply, err
}
