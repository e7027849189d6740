package rehearsal

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/ipamlocal/ipam-local/internal/netconf"
)

func scriptOf(t *testing.T, plugins string) Script {
	t.Helper()
	dir := t.TempDir()
	text := `{"cniVersion":"1.0.0","name":"net","plugins":[` + plugins + `]}`
	for _, name := range []string{"net.conflist", "bridge", "portmap", "firewall", "calico", "flannel", "dhcp", "host-local"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	script, err := Stage{BinDirs: []string{dir}}.Script(dir+"/net.conflist", []byte(text), netconf.Usage.OwnRanges)
	if err != nil {
		t.Fatal(err)
	}
	return script
}

func TestOnlyKnownPluginsRun(t *testing.T) {
	const ipam = `"ipam":{"type":"host-local","subnet":"10.0.0.0/24"}`
	for plugins, want := range map[string]string{
		`{"type":"bridge",` + ipam + `},{"type":"firewall"},{"type":"portmap"}`: "[bridge host-local portmap] [firewall]",
		`{"type":"calico",` + ipam + `},{"type":"portmap"}`:                     "[host-local] [calico portmap]",
		`{"type":"flannel"},{"type":"portmap"}`:                                 "[bridge host-local portmap] [flannel]",
		`{"type":"flannel","delegate":{"type":"ipvlan"}}`:                       "[host-local] [flannel ipvlan]",
		`{"type":"bridge","ipam":{"type":"dhcp"}}`:                              "[] [bridge]",
		`{"type":"ptp",` + ipam + `}`:                                           "[host-local] [ptp]",
	} {
		script := scriptOf(t, plugins)
		if got := fmt.Sprint(script.Types(), script.LeftOut); got != want {
			t.Errorf("%s: got %s, want %s", plugins, got, want)
		}
	}
}

func TestNoSpellingLeadsToTheRealDataDir(t *testing.T) {
	list, err := scriptOf(t, `{"type":"bridge","IPAM":{"DATADIR":"/real"},
		"ipam":{"type":"host-local","subnet":"10.0.0.0/24","datadir":"/real","dataDir":"/real"}}`).list()
	if err != nil {
		t.Fatal(err)
	}
	if got := string(list.Plugins[0].Bytes); strings.Contains(got, "/real") || !strings.Contains(got, dataDir) {
		t.Errorf("got %s, want only %s", got, dataDir)
	}
}

func TestFailuresAreForgottenSooner(t *testing.T) {
	now := time.Now()
	memory := Memory{
		"worked": {At: now.Add(-30 * time.Minute)}, "failed": {At: now.Add(-30 * time.Minute), Failure: "no"},
		"old": {At: now.Add(-2 * time.Hour)},
	}
	memory.Forget(now)
	if _, kept := memory["worked"]; !kept || len(memory) != 1 {
		t.Errorf("got %v, want only the one that worked", memory)
	}
}
