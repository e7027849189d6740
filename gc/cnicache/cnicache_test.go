package cnicache

import (
	"fmt"
	"strings"
	"testing"

	"github.com/ipamlocal/ipam-local/internal/cachefile"
)

const head = `{"kind":"cniCacheV1","containerId":"id","ifName":"eth0","networkName":"net",`

var samples = map[string]string{
	head + `"netns":"/a","cniArgs":[["K8S_POD_NAME","p"]],"result":{"ips":[{"address":"10.0.0.2/24"},{"address":"fd00::2/64"}]}}`: "/a p [10.0.0.2 fd00::2]",
	head + `"result":{"interfaces":[{"name":"cni0"},{"sandbox":"/b"}],"ips":[{"version":"4","address":"10.0.0.2/24"}]}}`:          "/b  [10.0.0.2]",
	head + `"result":{"ip4":{"ip":"10.0.0.2/24"}}}`: "  [10.0.0.2]",
	head: "",
	strings.Replace(head, `"id"`, `"../id"`, 1) + `"netns":"/a"}`: "",
}

func TestEntriesOfEveryAge(t *testing.T) {
	for text, want := range samples {
		got := ""
		if f, err := cachefile.Parse("net-id-eth0", []byte(text)); err == nil {
			e := entryOf(f, "", ipam{})
			got = fmt.Sprint(e.NetNS, " ", e.Pod.Name, " ", e.Addrs)
		}
		if got != want {
			t.Errorf("%s:\n got %q\nwant %q", text, got, want)
		}
	}
}

func FuzzEntry(f *testing.F) {
	for text := range samples {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		file, err := cachefile.Parse("net-id-eth0", data)
		if err != nil {
			return
		}

		if e := entryOf(file, "", ipamOf(file)); strings.Contains(fmt.Sprint(e.Network, e.Owner), "/") {
			t.Fatalf("%+v could leave the cache directory", e)
		}
	})
}
