package main_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// mappedNode has one address, and a stand-in for portmap, since the real one needs iptables. The end-to-end tests run that.
type mappedNode struct {
	Network
	t      *testing.T
	binDir string
}

// newMappedNode's portmap runs script on a DEL, and then logs the files that are still there.
func newMappedNode(t *testing.T, script string) mappedNode {
	t.Helper()
	UseDefaultPaths(t)
	m := mappedNode{NewNetwork(t, `"subnet":"10.0.0.0/30","cooldown":0`), t, t.TempDir()}
	for _, other := range []string{"bridge", "firewall", "multus"} {
		Must(t, os.WriteFile(m.binDir+"/"+other, []byte("#!/bin/sh\necho "+other+" was run >>"+m.binDir+"/log\n"), 0o755))
	}
	script = fmt.Sprintf("#!/bin/sh\ncd %s\ncat >stdin\n%s\necho \"$CNI_COMMAND [$CNI_NETNS]\" $(ls %s | grep ^10) >>log\n", m.binDir, script, m.Dir())
	Must(t, os.WriteFile(m.binDir+"/portmap", []byte(script), 0o755))
	WriteFile(t, m.binDir+"/log", "")
	return m
}

func (m mappedNode) start(pod string) *NetNS {
	ns := NewNetNS(m.t)
	addr := m.Add(m.t, pod, ns)
	ns.Plug(addr)
	m.cache(pod, ns, addr)
	return ns
}

func (m mappedNode) cache(pod string, ns *NetNS, addr string) {
	list := `{"cniVersion":"1.0.0","name":"` + m.Name + `","plugins":[` +
		m.WithTop(`"type":"bridge","capabilities":{"portMappings":true}`).Config() + `,` + portmap + `,{"type":"firewall"}]}`
	CacheEntry{Network: m.Name, ID: ID(pod), Pod: pod, NetNS: ns.Path, Config: list, Addrs: []string{addr}, HostPort: 8080}.Write(m.t, "/var/lib/cni")
}

func (m mappedNode) collect(args ...string) Report {
	return RunReport(m.t, m.Collector(append(args, "--no-runtime", "--cni-bin-dir", m.binDir)...))
}

// call is a call of the plugin by a runtime that has the node's portmap.
func (m mappedNode) call(c Call) Reply {
	cmd := c.Command()
	cmd.Env = append(cmd.Env, "CNI_PATH="+m.binDir)
	reply, err := ParseReply(cmd.Output())
	Must(m.t, err)
	return reply
}

func (m mappedNode) log() string { return strings.TrimSpace(read(m.t, m.binDir+"/log")) }

func TestRuleGoesBeforeTheAddress(t *testing.T) {
	for name, args := range map[string][]string{"a run": {now}, "release": {"release", "10.0.0.2"}} {
		t.Run(name, func(t *testing.T) {
			m := newMappedNode(t, "")
			m.start("web").Destroy()
			Equal(t, "a dry run", m.collect(append(args, "--dry-run")...).Of("10.0.0.2")+m.log(), "leaked/would-release")

			Equal(t, "verdict", m.collect(args...).Of("10.0.0.2"), "leaked/released")
			Equal(t, "what portmap met", m.log(), "DEL [] 10.0.0.2")
			Equal(t, "the next pod's address", m.Add(t, "next", nil), "10.0.0.2")
		})
	}
}

func TestPluginRemovesTheRuleItself(t *testing.T) {
	for _, verb := range []Verb{Add, GC} {
		t.Run(string(verb), func(t *testing.T) {
			m := newMappedNode(t, "")
			m.start("web").Destroy()
			Equal(t, "the code", m.call(m.Call(verb, "next", nil)).Code, 0)
			Equal(t, "what portmap met", m.log(), "DEL [] 10.0.0.2")
			Equal(t, "the dead pod has its file", m.Files(t)["10.0.0.2"] == Owned("web"), false)
			Contains(t, Run(t, m.Collector("history")).Stdout, "its host ports were removed first")
		})
	}
}

func TestADDRemovesOnlyTheRuleThatIsInItsWay(t *testing.T) {
	m := newMappedNode(t, "")
	m.IPAM = `"subnet":"10.0.0.0/29","rangeEnd":"10.0.0.4","cooldown":0`
	first, second := m.start("first"), m.start("second")
	leak(t, m.Network, "plain")
	first.Destroy()
	second.Destroy()
	Equal(t, "a plain leak goes first", m.call(m.Call(Add, "a", nil)).Addrs+m.log(), "10.0.0.4")
	requests := m.Call(Add, "b", nil)
	requests.Args += ";IP=10.0.0.3"
	Equal(t, "a request", m.call(requests).Addrs, "10.0.0.3")
	Equal(t, "the other's file", m.Files(t)["10.0.0.2"], Owned("first"))
}

func TestADDRemovesARuleThoughAnotherAddressCools(t *testing.T) {
	m := newMappedNode(t, "")
	m.IPAM = `"subnet":"10.0.0.0/29","rangeEnd":"10.0.0.3"`
	web := m.start("web")
	m.Add(t, "job", nil)
	m.Del(t, "job")
	web.Destroy()
	m.call(m.Call(Add, "next", nil))
	Equal(t, "reserved, and what portmap met", m.Reserved(t)+m.log(), "DEL [] 10.0.0.2")
}

func TestRuleGoesThoughOnlyOneFamilysFileWasRemoved(t *testing.T) {
	m, ns := newMappedNode(t, ""), NewNetNS(t)
	m.IPAM = `"ranges":[[{"subnet":"10.0.0.0/24"}],[{"subnet":"fd00::/64"}]]`
	m.Add(t, "web", ns)
	m.cache("web", ns, "10.0.0.2")
	ns.Destroy()
	Must(t, os.Remove(m.Dir()+"/10.0.0.2"))
	requests := m.Call(Add, "replacement", nil)
	requests.Args += ";IP=10.0.0.2"
	Contains(t, m.call(requests).Addrs, "10.0.0.2")
	Equal(t, "what portmap met", m.log(), "DEL []")
}

func TestReplaysThatHangHoldUpNoOtherNetwork(t *testing.T) {
	m := newMappedNode(t, `if grep -q '"name":"net"' stdin; then exec sleep 60; fi`)
	m.IPAM = subnet
	for i := range 3 {
		m.start(fmt.Sprint("web", i)).Destroy()
	}
	other := m
	other.Name, other.IPAM = "other", `"subnet":"10.0.1.0/30"`
	other.start("sound").Destroy()
	Equal(t, "verdict", m.collect(now, "--timeout=1s").Of("10.0.1.2"), "leaked/released")
}

func TestADDKeepsAnAddressWhoseRuleStays(t *testing.T) {
	m := newMappedNode(t, `echo '{"code":999,"msg":"no iptables"}'; exit 1`)
	m.start("web").Destroy()
	Contains(t, m.call(m.Call(Add, "next", nil)).Details, "1 have leaked with host ports", "portmap: no iptables")
	Equal(t, "its file", m.Files(t)["10.0.0.2"], Owned("web"))
}

func TestRuleOfAPodWhoseFileWasRemoved(t *testing.T) {
	m := newMappedNode(t, "")
	m.IPAM = subnet
	m.start("web").Destroy()
	Must(t, os.RemoveAll(m.Dir()))
	Equal(t, "the next pod's address", m.Add(t, "next", nil), "10.0.0.3")
	run := func(args ...string) string {
		return Run(t, m.Collector(append(args, now, "--no-runtime", "--cni-bin-dir", m.binDir)...)).Stdout
	}
	Contains(t, run("--dry-run"), "would remove the host ports of "+ID("web")[:13], "to 10.0.0.2 on network net")
	Contains(t, run("--dry-run", "-o", "json"), `"replays":[{"network":"net"`, `"addresses":["10.0.0.2"]`, `"action":"would-replay"`)
	Contains(t, run(), "removed the host ports of 1 container")
	Contains(t, run(), "nothing to do")
	Equal(t, "what portmap met", m.log(), "DEL [] 10.0.0.3")
}

// The outer entry is Multus's, and its delegate's lies where its config says.
func TestBehindMultusOnlyTheDelegatesPortmapRuns(t *testing.T) {
	m, own := newMappedNode(t, ""), t.TempDir()
	ns := m.start("web")
	Must(t, os.Rename("/var/lib/cni/results", "/var/lib/cni/moved"))
	Must(t, exec.Command("cp", "-a", "/var/lib/cni/moved", own+"/results").Run())
	multus := `{"cniVersion":"1.0.0","name":"multus","type":"multus","cniDir":"` + own + `","capabilities":{"portMappings":true}}`
	CacheEntry{Network: "multus", ID: ID("web"), NetNS: ns.Path, Config: multus, Addrs: []string{"10.0.0.2"}, HostPort: 8080}.Write(t, "/var/lib/cni")
	ns.Destroy()
	Equal(t, "address", m.call(m.Call(Add, "next", nil)).Addrs, "10.0.0.2")
	Equal(t, "what was run", m.log(), "DEL [] 10.0.0.2")
}

func TestPortmapGetsTheVersionOfTheResult(t *testing.T) {
	m, confDir := newMappedNode(t, ""), t.TempDir()
	ns := m.start("web")
	// libcni 1.3 has added portmap from a file beside the list, and has not cached it.
	WriteFile(t, confDir+"/net/portmap.conf", portmap)
	list := `{"cniVersion":"0.4.0","cniVersions":["1.0.0","1.1.0"],"name":"net","plugins":[{"type":"bridge"}]}`
	CacheEntry{Network: "net", ID: ID("web"), NetNS: ns.Path, Config: list, Addrs: []string{"10.0.0.2"}, HostPort: 8080}.Write(t, "/var/lib/cni")
	ns.Destroy()
	Equal(t, "verdict", m.collect(now, "--cni-conf-dir", confDir).Of("10.0.0.2"), "leaked/released")
	Contains(t, read(t, m.binDir+"/stdin"), `"cniVersion":"1.0.0","name":"net","prevResult":{`, `"portMappings":[{"hostPort":8080`)
}

func TestPlainLeaksGoBeforeReplaysThatHang(t *testing.T) {
	m := newMappedNode(t, "ls $DIR | grep -c ^10 >>left; sleep 87654 >/dev/null 2>&1")
	m.IPAM = subnet
	for i := range 5 {
		m.start(fmt.Sprint("web", i)).Destroy()
	}
	leak(t, m.Network, "plain")
	t.Setenv("DIR", m.Dir())
	report := m.collect(now, "--timeout=1s")
	Equal(t, report.String(), fmt.Sprint(report.Status, report.Of("10.0.0.2"), " ", report.Of("10.0.0.7")), "1leaked/failed leaked/released")
	Equal(t, "the files that each replay met", read(t, m.binDir+"/left"), "5\n5\n5\n")
	Equal(t, "the wrapper's child runs", hasProcess("sleep\x0087654"), false)
}

func TestSandboxThatStartsAndDiesDuringARun(t *testing.T) {
	m := newMappedNode(t, "")
	m.Del(t, "nobody") // this makes the directory
	var once sync.Once
	out := Trace(t, m.Collector(now, "--no-runtime", "--cni-bin-dir", m.binDir), m.SideDir(), func(s Step) Fault {
		if s.Path == "/records" { // the cache has been read by now, and the files have not
			once.Do(func() { m.start("web").Destroy() })
		}
		return Fault{}
	})
	Equal(t, "reserved, and what portmap met, after "+out.String(), m.Reserved(t)+m.log(), "DEL [] 10.0.0.2")
}

func TestLeakStaysWhileTheCacheCannotBeRead(t *testing.T) {
	m := newMappedNode(t, "")
	m.start("web").Destroy()
	out := Trace(t, m.Call(Add, "next", nil).Command(), "/var/lib/cni/results", func(Step) Fault { return Fault{Errno: unix.EIO} })
	Contains(t, out.String(), "exit 1", "cache, which shows whether it has any, cannot be read")
	Equal(t, "its file", m.Files(t)["10.0.0.2"], Owned("web"))
}

func TestNoRuleOutlivesABoot(t *testing.T) {
	m := newMappedNode(t, "")
	m.start("web").Destroy()
	NewBootID(t)
	Equal(t, "the next pod's address", m.Add(t, "next", nil), "10.0.0.2")
}

func TestAddressStaysWhileItsDELFails(t *testing.T) {
	m := newMappedNode(t, "exit 1")
	m.start("web").Destroy()
	report := m.collect(now)
	Equal(t, report.String(), fmt.Sprint(report.Status, report.Of("10.0.0.2")), "1leaked/failed")
	Contains(t, suggested(t, report.Findings[0].Reason).String(), "exit 0", "their rules are left")
	Equal(t, "reserved", m.Reserved(t), "")
}

// podman has started the container again, in another subnet.
func TestNoDELForAnIDThatRunsAgain(t *testing.T) {
	m := newMappedNode(t, "")
	m.start("web").Destroy()
	m.IPAM = `"subnet":"10.0.1.0/30"`
	m.start("web")
	m.collect(now, "--network=net")
	Run(t, m.Collector("release", "10.0.0.2", "--no-runtime", "--cni-bin-dir", m.binDir))
	Equal(t, "reserved, and what portmap met", m.Reserved(t)+m.log(), "10.0.0.2 10.0.1.2")
}

func TestRestartDuringTheReplayKeepsItsAddress(t *testing.T) {
	m := newMappedNode(t, "touch replaying; while [ ! -e go-on ]; do sleep 0.01; done")
	m.start("web").Destroy()
	collector := m.Collector(now, "--no-runtime", "--cni-bin-dir", m.binDir)
	Must(t, collector.Start())
	Equal(t, "the DEL was replayed", AwaitFile(m.binDir+"/replaying", time.Minute), true)
	restart := m.Call(Add, "web", NewNetNS(t)).Command()
	Must(t, restart.Start())
	ended := make(chan error, 1)
	go func() { ended <- restart.Wait() }()
	time.Sleep(time.Second) // an ADD that does not wait is done by then
	Equal(t, "the ADD has ended during the replay", len(ended) > 0, false)
	Equal(t, "the ADD has written during the replay", strings.Count(Run(t, m.Collector("history")).Stdout, "default/web"), 1)
	WriteFile(t, m.binDir+"/go-on", "")
	Must(t, errors.Join(collector.Wait(), <-ended))
	Equal(t, "the file of the new sandbox", m.Files(t)["10.0.0.2"], Owned("web"))
}

func TestRestartJustBeforeTheReplayStopsIt(t *testing.T) {
	m := newMappedNode(t, "")
	m.start("web").Destroy()
	restart := sync.OnceFunc(func() { m.Add(t, "web", NewNetNS(t)) })
	out := Trace(t, m.Collector(now, "--no-runtime", "--cni-bin-dir", m.binDir), m.SideDir(), func(s Step) Fault {
		if strings.HasPrefix(s.Path, "/replaying-") {
			restart()
		}
		return Fault{}
	})
	Equal(t, "the file, and what portmap met, after "+out.String(), m.Files(t)["10.0.0.2"]+m.log(), Owned("web"))
}

func TestRestartOnAnotherInterfaceStopsTheReplay(t *testing.T) {
	m := newMappedNode(t, "")
	m.IPAM = subnet
	m.start("web").Destroy()
	add := m.Call(Add, "web", NewNetNS(t))
	add.IfName = "eth1"
	restart := sync.OnceFunc(func() { add.Must(t) })
	out := Trace(t, m.Collector(now, "--no-runtime", "--cni-bin-dir", m.binDir), m.SideDir(), func(s Step) Fault {
		if strings.HasPrefix(s.Path, "/replaying-") {
			restart()
		}
		return Fault{}
	})
	Equal(t, "what portmap met, after "+out.String(), m.log(), "")
}

func TestNoDELOnANetworkThatTheRunLeavesOut(t *testing.T) {
	m := newMappedNode(t, "")
	m.start("web").Destroy()
	list := `{"cniVersion":"1.0.0","name":"other","plugins":[{"type":"bridge"},` + portmap + `]}`
	CacheEntry{Network: "other", ID: ID("web"), Config: list, Addrs: []string{"10.9.0.2"}, HostPort: 8081}.Write(t, "/var/lib/cni")
	m.collect(now, "--network=net")
	Equal(t, "what portmap met", m.log(), "DEL [] 10.0.0.2")
}

// A crash leaves the file that marks a replay, and a damaged disk may keep it for good.
func TestMarkOfAReplayThatHasEndedStopsNoPod(t *testing.T) {
	m := newMappedNode(t, "touch replaying; while [ ! -e go-on ]; do sleep 0.01; done")
	m.start("web").Destroy()
	collector := m.Collector(now, "--no-runtime", "--cni-bin-dir", m.binDir)
	Must(t, collector.Start())
	Equal(t, "the DEL was replayed", AwaitFile(m.binDir+"/replaying", time.Minute), true)
	Must(t, collector.Process.Kill())
	WriteFile(t, m.binDir+"/go-on", "")
	_ = collector.Wait() // it was killed
	out := Trace(t, m.Call(Add, "web", NewNetNS(t)).Command(), m.SideDir(), func(s Step) Fault {
		if strings.HasPrefix(s.Path, "/replaying-") && s.Call == "unlinkat" {
			t.Fatal("the ADD waited for a replay that had ended")
		}
		return Fault{}
	})
	Contains(t, out.String(), "exit 0", "10.0.0.2/")
}

// Nothing in this network's directory shows the new sandbox, so only the kernel can.
func TestNoDELForAnIDThatRunsOnAnotherNetwork(t *testing.T) {
	m := newMappedNode(t, "")
	m.start("web").Destroy()
	other := m
	other.Name, other.IPAM = "other", `"subnet":"10.0.1.0/30"`
	other.start("web")
	Contains(t, m.collect(now, "--network=net").String(), "a DEL would also end")
	Equal(t, "reserved, and what portmap met", m.Reserved(t)+m.log(), "10.0.0.2")
}
