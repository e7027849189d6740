package main_test

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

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
	copyBinary(t, Plugin, m.binDir+"/ipam-local")
	portmap := fmt.Sprintf("#!/bin/sh\ncd %s\n%s\necho \"$CNI_COMMAND [$CNI_NETNS]\" $(ls %s | grep ^10) >>log\n", m.binDir, script, m.Dir())
	Must(t, os.WriteFile(m.binDir+"/portmap", []byte(portmap), 0o755))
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
	list := `{"cniVersion":"1.0.0","name":"` + m.Name + `","plugins":[` + m.WithTop(`"type":"ipam-local"`).Config() + `,{"type":"portmap"}]}`
	CacheEntry{Network: m.Name, ID: ID(pod), Pod: pod, NetNS: ns.Path, Config: list, Addrs: []string{addr}, HostPort: 8080}.Write(m.t, "/var/lib/cni")
}

func (m mappedNode) collect(args ...string) Report {
	return RunReport(m.t, m.Collector(append(args, "--no-runtime", "--cni-bin-dir", m.binDir)...))
}

func (m mappedNode) log() string { return strings.TrimSpace(read(m.t, m.binDir+"/log")) }

func TestRuleGoesBeforeTheAddress(t *testing.T) {
	for name, args := range map[string][]string{"a run": {now}, "release": {"release", "10.0.0.2"}} {
		t.Run(name, func(t *testing.T) {
			m := newMappedNode(t, "")
			m.start("web").Destroy()
			Contains(t, m.Call(Add, "next", nil).Run(t).Details, "1 have leaked with their host ports")
			m.Call(GC, "", nil).Must(t)
			Equal(t, "a dry run", m.collect(append(args, "--dry-run")...).Of("10.0.0.2")+m.log(), "leaked/would-release")

			Equal(t, "verdict", m.collect(args...).Of("10.0.0.2"), "leaked/released")
			Equal(t, "what portmap met", m.log(), "DEL [] 10.0.0.2")
			Equal(t, "the next pod's address", m.Add(t, "next", nil), "10.0.0.2")
		})
	}
}

func TestRuleOfAPodWhoseFileWasRemoved(t *testing.T) {
	m := newMappedNode(t, "")
	m.IPAM = subnet
	m.start("web").Destroy()
	Must(t, os.RemoveAll(m.Dir()))
	Equal(t, "the next pod's address", m.Add(t, "next", nil), "10.0.0.3")
	m.collect(now)
	Equal(t, "what portmap met", m.log(), "DEL [] 10.0.0.3")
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
	Contains(t, suggested(t, report.Findings[0].Reason).String(), "exit 0", "its port mappings are left")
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
	time.Sleep(time.Second) // an ADD that does not wait is done by then
	WriteFile(t, m.binDir+"/go-on", "")
	Must(t, errors.Join(collector.Wait(), restart.Wait()))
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
	list := `{"cniVersion":"1.0.0","name":"other","plugins":[{"type":"portmap"}]}`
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
