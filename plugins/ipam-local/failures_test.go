package main_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// Each test here is a way in which host-local fails its users.

func TestVanishedSandboxesAreReclaimed(t *testing.T) {
	vanished := func(n Network) Network {
		for _, ns := range fill(t, n) {
			ns.Destroy()
		}
		return n
	}
	refused(t, vanished(NewNetwork(t, small).Using(HostLocal)).Call(Add, "new", nil), 999, "no IP addresses available")
	refused(t, vanished(NewNetwork(t, small+`,"reclaim":false`)).Call(Add, "new", nil), 999, "5 used")

	n := vanished(NewNetwork(t, small))
	refused(t, n.Call(Add, "new", nil), 11, "0 used, 5 cooling")
	Equal(t, "reserved", n.Reserved(t), "")
	Equal(t, "a dead pod's successor", n.Add(t, "p4", nil), "10.0.0.4")

	Equal(t, "with no cooldown", vanished(NewNetwork(t, small+noCool)).Add(t, "new", nil), "10.0.0.2")
	Equal(t, "with bestEffort", vanished(NewNetwork(t, small+`,"cooldownPolicy":"bestEffort"`)).Add(t, "new", nil), "10.0.0.2")

	n = vanished(NewNetwork(t, small))
	NewBootID(t)
	Equal(t, "after a reboot", n.Add(t, "new", nil), "10.0.0.2")
	Equal(t, "reserved", n.Reserved(t), "10.0.0.2")
}

func TestFreedAddressCools(t *testing.T) {
	n := NewNetwork(t, small)
	fill(t, n)
	n.Del(t, "p4")
	reply := refused(t, n.Call(Add, "new", nil), 11, "4 used, 1 cooling", "the next is free in", "ipam-gc status --network net")
	Equal(t, "msg", reply.Msg, "failed to allocate for range 0: no IP addresses available in range set: 10.0.0.1-10.0.0.6")
	Equal(t, "host-local", n.Using(HostLocal).Add(t, "new", nil), "10.0.0.4")
}

func TestEmptyFilesAreCollected(t *testing.T) {
	n := NewNetwork(t, single)
	n.Write(t, "10.0.0.2", "")
	refused(t, n.Using(HostLocal).Call(Add, "a", nil), 999, "no IP addresses")
	Equal(t, "verdict", RunReport(t, n.Collector("--no-runtime")).Of("10.0.0.2"), "leaked/released")
	Equal(t, "address", n.Add(t, "a", nil), "10.0.0.2")
}

func TestSameIDAfterReboot(t *testing.T) {
	n := NewNetwork(t, small)
	n.Add(t, "other", nil)
	ns := NewNetNS(t)
	n.Add(t, "a", ns)
	ns.Destroy()
	NewBootID(t)
	refused(t, n.Using(HostLocal).Call(Add, "a", NewNetNS(t)), 999, "duplicate allocation")
	Equal(t, "address", n.Add(t, "a", NewNetNS(t)), "10.0.0.3")
	refused(t, n.Call(Add, "a", NewNetNS(t)), 999, "10.0.0.3 has been allocated to "+ID("a"))
}

func TestRequestedAddressOfADeadHolder(t *testing.T) {
	n := NewNetwork(t, small)
	namespaces := fill(t, n)
	namespaces[0].Destroy()
	request := asking(n.Call(Add, "new", nil), "10.0.0.4")
	refused(t, request, 999, "requested IP address 10.0.0.4 is not available", ID("p4"))
	Equal(t, "reserved, once it has healed", n.Reserved(t), "10.0.0.3 10.0.0.4 10.0.0.5 10.0.0.6")

	namespaces[2].Destroy()
	refused(t, asking(n.With(small+`,"reclaim":false`).Call(Add, "new", nil), "10.0.0.4"), 999, "not available")
	Equal(t, "address", request.Must(t).Addrs, "10.0.0.4")
}

func TestRemovedDirectoryIsRestored(t *testing.T) {
	n, ns := NewNetwork(t, small), NewNetNS(t)
	ns.Plug(n.Add(t, "a", ns))
	Must(t, os.RemoveAll(n.Dir()))
	runtime := NewRuntime(t, Sandbox{Pod: "a", Ready: true, Addrs: []string{"10.0.0.2"}})
	Equal(t, "verdict", RunReport(t, n.Collector(runtime.Flag())).Of("10.0.0.2"), "missing/restored")
	Equal(t, "next address", n.Add(t, "b", nil), "10.0.0.3")

	// The record describes the new file too.
	ns.Destroy()
	Equal(t, "verdict", RunReport(t, n.Collector("--no-runtime", "--grace=0s")).Of("10.0.0.2"), "leaked/released")
}

// exhaust uses up the blocks or the inodes of the filesystem that dir is on.
func exhaust(t *testing.T, dir string, content []byte) {
	t.Helper()
	for i := 0; ; i++ {
		if err := os.WriteFile(filepath.Join(dir, fmt.Sprint(".filler", i)), content, 0o600); errors.Is(err, unix.ENOSPC) {
			return
		} else {
			Must(t, err)
		}
	}
}

func TestFullDisk(t *testing.T) {
	for name, disk := range map[string]struct {
		options string
		filler  []byte
	}{"blocks": {"size=512k", make([]byte, 4096)}, "inodes": {"nr_inodes=64", nil}} {
		t.Run(name, func(t *testing.T) {
			n := Network{Binary: Plugin, Name: "net", Version: "1.1.0", DataDir: Tmpfs(t, disk.options), IPAM: dual}
			n.Add(t, "a", nil)
			n.Using(HostLocal).Add(t, "b", nil)
			n.Write(t, "10.0.0.6", "")
			Must(t, os.RemoveAll(filepath.Dir(n.SideDir()))) // or it would give way
			exhaust(t, n.DataDir, disk.filler)
			before := n.Files(t)
			refused(t, n.Call(Add, "c", nil), 5, "no space left on device")
			Equal(t, "files", fmt.Sprint(n.Files(t)), fmt.Sprint(before))

			// Room for one of the two families.
			Must(t, os.Remove(filepath.Join(n.DataDir, ".filler0")))
			refused(t, n.Call(Add, "c", nil), 5, "no space left on device")
			Equal(t, "files", fmt.Sprint(n.Files(t)), fmt.Sprint(before))

			exhaust(t, n.DataDir, disk.filler)
			other := n
			other.Name = "never-used"
			other.Del(t, "a")
			n.Del(t, "a")
			exhaust(t, n.DataDir, disk.filler)
			n.Del(t, "b")
			exhaust(t, n.DataDir, disk.filler)
			Equal(t, "verdict", RunReport(t, n.Collector("--no-runtime")).Of("10.0.0.6"), "leaked/released")
			Equal(t, "reserved", n.Reserved(t), "")
			n.Check(t)
		})
	}
}

func TestRepeatedAddKeepsTheFirstAddress(t *testing.T) {
	const v6First = `"ranges":[[{"subnet":"fd00::/64"}],[{"subnet":"10.0.0.0/29"}]]`
	n, ns := NewNetwork(t, small), NewNetNS(t)
	n.Add(t, "a", ns)
	state := func() string {
		return fmt.Sprint(n.Files(t), Fingerprint(t, n.Dir()+"/10.0.0.2"), Fingerprint(t, n.SideDir()+"/records"))
	}
	before := state()
	refused(t, n.With(v6First).Call(Add, "a", ns), 999, "failed to allocate for range 1: 10.0.0.2 has been allocated")
	refused(t, asking(n.Call(Add, "a", ns), "10.0.0.5"), 999, "duplicate allocation")
	refused(t, asking(n.Call(Add, "a", ns), "10.0.0.2"), 999, "requested IP address 10.0.0.2 is not available")
	Equal(t, "files and records", state(), before)
	n.With(v6First).Call(Check, "a", ns).Must(t)
}

func TestDelNeedsNoRanges(t *testing.T) {
	for _, ipam := range []string{`"subnet":"usePodCidr"`, `"ranges":[[{"subnet":"0.0.0.0/0"}],[{"subnet":"::/0"}]]`, ``, `"subnet":"10.9.0.0/24"`,
		`"ranges":7,"cooldown":"x","lockTimeout":"x","resolvConf":"/nowhere"`} {
		n := NewNetwork(t, dual)
		n.Add(t, "a", nil)
		del := n.With(ipam).Call(Del, "a", nil)
		del.Args = "not args"
		del.Must(t)
		del.Must(t)
		Equal(t, "reserved after a DEL with "+ipam, n.Reserved(t), "")
		Contains(t, Run(t, n.Collector("status", "--no-runtime")).Stdout, "10.0.0.1-10.0.0.6", "cooldown 30s")
	}
}

func TestHeldLockTimesOut(t *testing.T) {
	n := NewNetwork(t, small+`,"lockTimeout":"50ms","statusFailsWhenFull":true`)
	release := n.HoldLock(t)
	for _, verb := range []Verb{Add, Del, Check} {
		refused(t, n.Call(verb, "a", nil), 11, filepath.Join(n.Dir(), "lock"))
	}
	n.Call(Status, "", nil).Must(t)
	release()
	n.Add(t, "a", nil)
}

func TestExcludeIsHonoured(t *testing.T) {
	Equal(t, "address", NewNetwork(t, small+`,"exclude":["10.0.0.2/32"]`).Add(t, "a", nil), "10.0.0.3")
}
