package main_test

import (
	"archive/tar"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/ipamlocal/ipam-local/store"
	. "github.com/ipamlocal/ipam-local/testbed"
)

// unpack fills a new data directory from a sample. The samples are archives because
// git keeps no mtimes, and those bind the records.
func unpack(t *testing.T, sample string) Network {
	t.Helper()
	n := NewNetwork(t, `"ranges":[[{"subnet":"10.0.0.0/24"}],[{"subnet":"fd00::/64"}]]`)
	f, err := os.Open(filepath.Join(Root(), "testdata", sample))
	Must(t, err)
	defer f.Close()
	plain, err := gzip.NewReader(f)
	Must(t, err)
	for archive := tar.NewReader(plain); ; {
		entry, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return n
		}
		Must(t, err)
		if path := filepath.Join(n.DataDir, entry.Name); entry.Typeflag == tar.TypeReg {
			data, err := io.ReadAll(archive)
			Must(t, errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, data, 0o600), os.Chtimes(path, time.Time{}, entry.ModTime)))
		}
	}
}

// The sample has one pod of host-local's (.2), two of ours (.3 and .4), one that has
// ended (.5), and a file with a bare ID (.9). It must never be made again.
func TestStoreV1(t *testing.T) {
	const sample = "store-v1.tar.gz"
	pods := []string{"stock", "pinned", "process", "old"}

	t.Run("in the boot that wrote it", func(t *testing.T) {
		now := store.Instant{Boot: "e53dcfb8-4bb8-48b4-9175-ed66ef401ff4", Uptime: 228175354632 + time.Minute, Wall: time.Now()}
		s, err := store.Open(unpack(t, sample).DataDir, "net", func() store.Instant { return now })
		Must(t, err)
		snap, err := s.Snapshot(t.Context())
		Must(t, err)
		var got string
		for _, r := range snap.Reservations {
			got += fmt.Sprintf("%s %.6s/%s %t, ", r.Addr, r.Owner.ID, r.Owner.IfName, r.Record != nil)
		}
		Equal(t, "reservations", got, fmt.Sprintf("10.0.0.2 %.6[1]s/eth0 false, 10.0.0.3 %.6[2]s/eth0 true, 10.0.0.4 %.6[3]s/eth0 true, 10.0.0.9 %.6[4]s/ false, "+
			"fd00::2 %.6[1]s/eth0 false, fd00::3 %.6[2]s/eth0 true, fd00::4 %.6[3]s/eth0 true, ", ID(pods[0]), ID(pods[1]), ID(pods[2]), ID(pods[3])))

		pinned, process := snap.Reservations[1].Record, snap.Reservations[2].Record
		from := store.Vantage{Mount: 4026532172, PID: 4026532173, Net: 4026532174}
		Equal(t, "netns", pinned.NetNS, store.NetNS{Path: "/run/netns/cni-1", Inode: 4026532237, Cookie: 18, ParentDev: 45, ParentInode: 2, SeenFrom: from})
		Equal(t, "netns", process.NetNS, store.NetNS{Path: "/proc/21/ns/net", Inode: 4026532300, Cookie: 19, ProcessStart: 22814, SeenFrom: from})
		Equal(t, "pod", pinned.Pod, store.Pod{Namespace: "default", Name: "pinned", UID: "uid-pinned"})
		Equal(t, "age", snap.Reservations[1].Age(now), now.Uptime-228144859882)

		cooling := s.Cooling(time.Hour)
		Equal(t, "stamps", fmt.Sprint(cooling.Stamps()), fmt.Sprintf("[{10.0.0.5 59m0s %.16[1]s} {fd00::5 59m0s %.16[1]s}]", ID("ended")))
		Equal(t, "by pod UID", fmt.Sprint(cooling.LastHeldBy("", "uid-ended")), "[fd00::5 10.0.0.5]")
	})

	t.Run("ipam-gc", func(t *testing.T) {
		n := unpack(t, sample)
		for _, addr := range []string{"10.0.0.2", "10.0.0.9", "fd00::2"} { // host-local's, as if from this boot
			n.Write(t, addr, n.Files(t)[addr])
		}
		Contains(t, Run(t, n.Collector("status", "--no-runtime")).Stdout, "cooldown 1h0m0s (bestEffort), ranges from the last ADD", "10.0.0.1-10.0.0.254", " 126 ", "fd00::1-")
		Equal(t, "from an earlier boot", RunReport(t, n.Collector("--no-runtime")).Of("fd00::4"), "leaked/released")
		Equal(t, "kept", n.Reserved(t), "10.0.0.2 10.0.0.9 fd00::2")
	})

	for _, plugin := range []Binary{Plugin, HostLocal} {
		t.Run(string(plugin), func(t *testing.T) {
			n := unpack(t, sample).Using(plugin)
			Equal(t, "after the cursor", n.Add(t, "new", nil), "10.0.0.6 fd00::6")
			for _, pod := range pods {
				n.Call(Check, pod, nil).Must(t)
				n.Del(t, pod)
			}
			Equal(t, "left", n.Reserved(t), "10.0.0.6 fd00::6")
		})
	}
}

// The sample has a pod on a veth (.2), one of host-local's that a collector has adopted
// (.3), one that has ended and is set aside (.4), an address that is in use with no file
// (.9), and a refused ADD. It must never be made again.
func TestStoreV2(t *testing.T) {
	const sample = "store-v2.tar.gz"
	n := unpack(t, sample)
	s, err := store.Open(n.DataDir, "net", store.SystemClock())
	Must(t, err)
	snap, err := s.Snapshot(t.Context())
	Must(t, err)
	var got string
	for _, r := range snap.Reservations {
		got += fmt.Sprintln(r.Addr, r.Record.Pod.Name, r.Record.Adopted, r.Record.NetNS.HasNSID, r.Record.NetNS.NSID, r.Record.NetNS.HostLink)
	}
	Equal(t, "records", got, "10.0.0.2 veth false true 1 3\n10.0.0.3 stock true true 3 4\n")

	record := snap.Reservations[0].Record
	then := store.Instant{Boot: record.Boot, Uptime: record.Uptime + time.Minute, Wall: time.Now()}
	s, err = store.Open(n.DataDir, "net", func() store.Instant { return then })
	Must(t, err)
	s = s.With(store.Options{Sticky: time.Hour})
	Equal(t, "cooling", fmt.Sprint(s.Cooling(time.Hour).LastHeldUnderName(store.Pod{Namespace: "default", Name: "ended"})), "[10.0.0.4]")
	Equal(t, "set aside", s.StickyAddresses()[1].Pod, "default/ended")

	Contains(t, Run(t, n.Collector("status", "--no-runtime")).Stdout, "cooldown 1h0m0s (wait), sticky 2h0m0s", "refused ADDs so far: 1 repeated", "2 leaked")
	Contains(t, Run(t, n.Collector("history")).Stdout, "default/veth", "default/stock", "default/ended", "DEL", "repeated")
	stock := n.Using(HostLocal)
	stock.Del(t, "veth")
	stock.Del(t, "stock")
	Equal(t, "after host-local's DELs", n.Reserved(t), "")
}

// The sample has a pod on a veth (.2), one of host-local's that a collector has adopted (.3), one that has
// ended and is set aside (.4), and an ADD that was refused because the kernel did not answer. Its last ADD
// (.5) could not ask the kernel. It must never be made again.
func TestStoreV3(t *testing.T) {
	n := unpack(t, "store-v3.tar.gz")
	s, err := store.Open(n.DataDir, "net", store.SystemClock())
	Must(t, err)
	snap, err := s.Snapshot(t.Context())
	Must(t, err)
	var got string
	for _, r := range snap.Reservations {
		got += fmt.Sprintln(r.Addr, r.Record.Pod.Name, r.Record.Adopted, r.Record.NetNS.HasNSID, r.Record.NetNS.Machine.Known())
	}
	Equal(t, "records", got, "10.0.0.2 veth false true false\n10.0.0.3  true true false\n10.0.0.5 blind false false false\n")

	Contains(t, Run(t, n.Collector("status", "--no-runtime")).Stdout, "cooldown 1h0m0s (strict), sticky 2h0m0s", "refused ADDs so far: 1 no-answer", "3 leaked")
	Contains(t, Run(t, n.Collector("history")).Stdout, "default/veth", "default/ended", "DEL", "no-answer")
	Equal(t, "a pod that comes back", n.With(`"subnet":"10.0.0.0/24","sticky":"1000000h"`).Add(t, "ended", nil), "10.0.0.4")
	Equal(t, "the address of a dead pod", asking(n.With(`"subnet":"10.0.0.0/24"`).Call(Add, "new", nil), "10.0.0.2").Must(t).Addrs, "10.0.0.2")
	stock := n.Using(HostLocal)
	stock.Del(t, "ended")
	stock.Del(t, "new")
	Equal(t, "after host-local's DELs", n.Reserved(t), "")
}

// The sample has a pod on a veth (.2), a container of podman 3 (.3), one that has ended and is set aside (.4), and a pod
// on a shared range in the network "storage". Its machine was named "sample". It must never be made again.
func TestStoreV4(t *testing.T) {
	n := unpack(t, "store-v4.tar.gz")
	s, err := store.Open(n.DataDir, "net", store.SystemClock())
	Must(t, err)
	snap, err := s.Snapshot(t.Context())
	Must(t, err)
	var got string
	for _, r := range snap.Reservations {
		got += fmt.Sprintln(r.Addr, r.Record.Pod, r.Record.NetNS.HasNSID, r.Record.NetNS.Machine)
	}
	Equal(t, "records", got, "10.0.0.2 {default veth uid-veth} true {4444 sample}\n10.0.0.3 { job } true {4444 sample}\n")
	Contains(t, Run(t, n.Collector("history")).Stdout, "default/veth", "default/ended", "DEL")
	Contains(t, Run(t, n.Collector("status", "--no-runtime")).Stdout, "sticky 2h0m0s", "kubectl get ipamrange storage", "release --machine sample")

	// That machine has been renamed since, and heals its own leaks.
	Shadow(t, "/etc", "machine-id")
	WriteFile(t, "/etc/machine-id", "4444\n")
	n = n.With(`"subnet":"10.0.0.0/24","sticky":"1000000h"`)
	Equal(t, "a pod that comes back", n.Add(t, "ended", nil), "10.0.0.4")
	Equal(t, "the address of a dead pod", asking(n.Call(Add, "new", nil), "10.0.0.2").Must(t).Addrs, "10.0.0.2")
	Equal(t, "the leak on the shared range", RunReport(t, n.Collector("--no-runtime")).Of("10.50.0.2"), "leaked/released")
	stock := n.Using(HostLocal)
	stock.Del(t, "ended")
	stock.Del(t, "new")
	Equal(t, "after host-local's DELs", n.Reserved(t), "")
}
