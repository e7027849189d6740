package main_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// podNetwork makes n the runtime's own, and returns the flags that lead to it and to a directory with host-local.
func podNetwork(t *testing.T, n Network) (plugins string, flags []string) {
	t.Helper()
	configs, plugins := t.TempDir(), t.TempDir()
	WriteFile(t, configs+"/10-net.conf", n.Config())
	copyBinary(t, HostLocal, plugins+"/host-local")
	return plugins, []string{"--cni-conf-dir", configs, "--cni-bin-dir", plugins, NewRuntime(t).Flag()}
}

func TestCountsStayFreshBetweenRuns(t *testing.T) {
	n := NewNetwork(t, `"subnet":"10.0.0.0/30","cooldown":"1h"`).WithTop(`"type":"ptp"`)
	_, flags := podNetwork(t, n)
	a := startAgent(t, n, append(flags, "--interval=1h")...)
	supply := func(want string) string { return a.await("/node", `},"supply":"`+want+`"`) }
	supply("available")

	ns, _ := running(t, n, "secret-name")
	Equal(t, "a pod's name", strings.Contains(supply("none"), "secret-name"), false)
	a.await("/metrics", `state="free"} 0`)

	// ADD would heal this, so the range is not full.
	n.Del(t, "secret-name")
	ns.Destroy()
	supply("cooling")
	Must(t, os.Remove(n.SideDir()+"/cooling"))
	supply("available")
	leak(t, n, "dead")
	a.await("/node", `"used":1`, `},"supply":"available"`)
}

func TestAgentKeepsTheDefaultsFile(t *testing.T) {
	const admins, agents = `{"sticky":"1h"}`, `{"cooldownPolicy":"bestEffort"}`
	path, n := NodeDefaults(t, admins), NewNetwork(t, subnet).Using(HostLocal).WithTop(`"type":"bridge"`)
	_, flags := podNetwork(t, n)
	for _, step := range [][2]string{{"--mode=collect", admins}, {"--mode=replace", agents}, {"--mode=observe", admins}} {
		a := startAgent(t, n, append(flags, step[0], "--plugin-defaults", agents)...)
		a.await("/readyz", "ok\n")
		a.stop()
		Equal(t, step[0], read(t, path), step[1])
	}
	Equal(t, "files", strings.Count(listing(t, filepath.Dir(path)), "\n"), 1)
}

func TestAgentSwapsOnlyAfterATrial(t *testing.T) {
	n := NewNetwork(t, subnet+`,"cooldown":"soon"`).Using(HostLocal).WithTop(`"type":"bridge"`)
	plugins, flags := podNetwork(t, n)
	before := listing(t, plugins)
	a := startAgent(t, n, append(flags, "--mode=replace")...)
	a.await("/node", `"name":"host-local"`, `"failure":"the new binary does not work`, "10-net.conf", "ipam.cooldown")
	a.await("/readyz", "could not set the plugin up")
	a.stop()
	Equal(t, "the plugins", strings.Contains(listing(t, plugins), before) && !strings.Contains(listing(t, plugins), "stock"), true)
}

func TestLeavingKeepsOursWhereTheConfigNeedsIt(t *testing.T) {
	for ipam, want := range map[string]string{subnet: `"name":"host-local"`, subnet + `,"exclude":["10.0.0.9"]`: `has exclude, which host-local`} {
		n := NewNetwork(t, ipam).Using(HostLocal).WithTop(`"type":"bridge"`)
		_, flags := podNetwork(t, n)
		a := startAgent(t, n, append(flags, "--mode=replace")...)
		a.await("/node", `"name":"ipam-local"`)
		a.stop()
		a = startAgent(t, n, append(flags, "--mode=replace", "--mode=leave")...)
		a.await("/node", want)
		a.stop()
	}
}

// The warning rests on the range alone, so a restart of the agent cannot erase it.
func TestCooldownIsForeseenUnderStock(t *testing.T) {
	for _, c := range []struct {
		ipam  string
		pods  int
		warns bool
	}{
		{`"subnet":"10.0.0.0/29"`, 1, true}, {`"subnet":"10.0.0.0/26"`, 30, false}, {`"subnet":"10.0.0.0/26"`, 32, true},
		{`"subnet":"10.0.0.0/25"`, 62, false}, {`"subnet":"10.0.0.0/25"`, 63, true},
		{`"subnet":"10.0.0.0/29","cooldownPolicy":"bestEffort"`, 1, false},
	} {
		n := NewNetwork(t, c.ipam).Using(HostLocal).WithTop(`"type":"ptp"`)
		for i := range c.pods {
			n.Write(t, fmt.Sprint("10.0.0.", 2+i), "kept by hand")
		}
		_, flags := podNetwork(t, n)
		out := Run(t, n.Collector(append(flags, "check")...)).Stdout
		Equal(t, fmt.Sprint(c, " warns in ", out), strings.Contains(out, "its cooldown of 30s could make pods wait"), c.warns)
	}
}
