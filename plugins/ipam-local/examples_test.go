package main_test

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"
	current "github.com/containernetworking/cni/pkg/types/100"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// The examples use the default data directory, which is the tests' own.
func TestExamplesInTheDocs(t *testing.T) {
	examples := CodeBlocks(t, "docs/configuration.md", "json")
	Equal(t, "examples", len(examples), 4)
	parse := func(example string) (*libcni.NetworkConfigList, Network) {
		list, err := libcni.NetworkConfFromBytes([]byte(example))
		Must(t, err)
		return list, Network{Binary: Plugin, Name: list.Name, Version: list.CNIVersion, DataDir: "/var/lib/cni/networks"}
	}

	cni := libcni.NewCNIConfigWithCacheDir([]string{BinDir()}, t.TempDir(), nil)
	for i, want := range []string{"10.88.0.16 fd00:88::2", "192.168.50.100"} {
		list, n := parse(examples[i])
		call := &libcni.RuntimeConf{ContainerID: ID("a"), IfName: "eth0", NetNS: NewNetNS(t).Path}
		answer, err := cni.AddNetworkList(t.Context(), list, call)
		Must(t, err)
		result, err := current.GetResult(answer)
		Must(t, err)
		Equal(t, "first address", result.IPs[0].Address.IP.String(), strings.Fields(want)[0])
		Equal(t, "reserved", n.Reserved(t), want)
		Must(t, cni.DelNetworkList(t.Context(), list, call))
		Equal(t, "after DEL", n.Reserved(t), "")
	}

	// flannel adds ranges to the ipam object, and Calico replaces its subnet.
	for i, fill := range []struct{ key, onAdd, onDel string }{
		{"ranges", `[[{"subnet":"10.244.1.0/24"}]]`, `[[{"subnet":"10.244.1.0/24"}]]`},
		{"subnet", `"10.244.1.0/24"`, `"0.0.0.0/0"`},
	} {
		list, n := parse(examples[2+i])
		var conf struct{ IPAM map[string]json.RawMessage }
		Must(t, json.Unmarshal(list.Plugins[0].Bytes, &conf))
		call := func(verb Verb, value string) Reply {
			conf.IPAM[fill.key] = json.RawMessage(value)
			ipam, err := json.Marshal(conf.IPAM)
			Must(t, err)
			c := n.Call(verb, "a", nil)
			c.Config = `{"cniVersion":"` + n.Version + `","name":"` + n.Name + `","ipam":` + string(ipam) + `}`
			return c.Must(t)
		}
		Equal(t, list.Name, call(Add, fill.onAdd).Addrs+" "+n.Reserved(t), "10.244.1.2 10.244.1.2")
		call(Del, fill.onDel)
		Equal(t, "after DEL", n.Reserved(t), "")
	}
}
