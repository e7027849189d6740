package node

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ipamlocal/ipam-local/gc/cri"
	"github.com/ipamlocal/ipam-local/store"
)

// discover searches only a new directory, which has these files. DIR in them stands for it.
func discover(t *testing.T, files map[string]string) *Node {
	t.Helper()
	dir := t.TempDir()
	for name, text := range files {
		path := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(strings.ReplaceAll(text, "DIR", dir)), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	n, err := Discover(Search{
		DataDirs: []string{dir + "/data"}, BinDirs: []string{dir + "/bin"}, ConfDir: dir + "/net.d", CacheDir: dir + "/cache",
		Runtime: cri.Info{Name: "containerd"}, Clock: store.SystemClock(),
	})
	if err != nil {
		t.Fatal(err)
	}
	return n
}

func config(keys string) string {
	return `{"cniVersion":"1.0.0","name":"net",` + keys + `}`
}

func TestWhereRangesComeFrom(t *testing.T) {
	const ipam = `"ipam":{"type":"host-local","dataDir":"DIR/data"`
	for want, files := range map[string]map[string]string{
		"[10.1.0.1-10.1.0.254] from 10-net.conf": {
			"net.d/10-net.conf":  config(`"type":"bridge",` + ipam + `,"subnet":"10.1.0.0/24"}`),
			"net.d/20-copy.conf": config(`"type":"bridge",` + ipam + `,"subnet":"10.9.0.0/24"}`),
		},
		"[10.2.0.1-10.2.0.254] from subnet.env": {
			"net.d/10-net.conf": config(`"type":"flannel","subnetFile":"DIR/subnet.env",` + ipam + `}`),
			"subnet.env":        "FLANNEL_SUBNET=10.2.0.1/24\n",
		},
		"[] from .": {"net.d/10-net.conf": config(`"type":"ptp","capabilities":{"ipRanges":true},` + ipam + `}`)},
	} {
		found := discover(t, files).Networks[0]
		if got := fmt.Sprint(found.Sets, " from ", filepath.Base(found.Source)); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestDaemonsSettingsAreNoNetwork(t *testing.T) {
	n := discover(t, map[string]string{
		"net.d/whereabouts.d/whereabouts.conf": "{}", "net.d/multus.d/daemon-config.json": "{}",
		"net.d/of-nerdctl/net.conf": config(`"type":"bridge"`), "data/.keep": "",
	})
	if len(n.ConfFiles) != 1 {
		t.Errorf("got the configs %v, want only nerdctl's", n.ConfFiles)
	}
}
