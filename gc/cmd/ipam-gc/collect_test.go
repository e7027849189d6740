package main_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	. "github.com/ipamlocal/ipam-local/testbed"
)

func TestMain(m *testing.M) { MainInShards(m) }

const (
	subnet = `"subnet":"10.0.0.0/24"`
	now    = "--grace=0s"
)

// running starts a pod whose netns has its addresses.
func running(t *testing.T, n Network, pod string) (*NetNS, Sandbox) {
	t.Helper()
	ns := NewNetNS(t)
	addrs := strings.Fields(n.Add(t, pod, ns))
	ns.Plug(addrs...)
	return ns, Sandbox{Pod: pod, Ready: true, Addrs: addrs}
}

// leak starts a pod and ends it with no DEL.
func leak(t *testing.T, n Network, pod string) {
	t.Helper()
	ns := NewNetNS(t)
	n.Add(t, pod, ns)
	ns.Destroy()
}

func verdicts(t *testing.T, report Report, want map[string]string) {
	t.Helper()
	for addr, verdict := range want {
		Equal(t, addr+" in "+report.String(), report.Of(addr), verdict)
	}
}

func TestWhatTheRuntimeProtects(t *testing.T) {
	n := NewNetwork(t, subnet)
	_, visible := running(t, n, "visible")
	for addr, pod := range map[string]string{"3": "half", "4": "half", "5": "stopping", "6": "unreadable", "7": "gone", "8": "gone", "9": "stopped", "10": "gone"} {
		n.Write(t, "10.0.0."+addr, Owned(pod))
	}
	n.Write(t, "10.0.0.11", "reserved for the router")
	runtime := NewRuntime(t, visible,
		Sandbox{Pod: "half", Ready: true, Addrs: []string{"10.0.0.3"}},
		Sandbox{Pod: "stopping", Running: true},
		Sandbox{Pod: "unreadable", Running: true, Unlisted: true},
		Sandbox{Pod: "host", Ready: true, HostNetwork: true, Addrs: []string{"10.0.0.7"}},
		Sandbox{Pod: "squatter", Ready: true, Addrs: []string{"10.9.9.9", "10.0.0.8"}, Padding: 20 << 20},
		Sandbox{Pod: "stopped", Addrs: []string{"10.0.0.9"}},
	)
	report := RunReport(t, n.Collector(runtime.Flag()))
	verdicts(t, report, map[string]string{
		"10.0.0.2": "live", "10.0.0.3": "live", "10.0.0.4": "live", "10.0.0.5": "live", "10.0.0.6": "live", "10.0.0.7": "leaked/released",
		"10.0.0.8": "live conflict", "10.0.0.9": "leaked/released", "10.0.0.10": "leaked/released", "10.0.0.11": "foreign",
	})
	Equal(t, "status", report.Status, 0)
	Equal(t, "reserved", n.Reserved(t), "10.0.0.2 10.0.0.3 10.0.0.4 10.0.0.5 10.0.0.6 10.0.0.8 10.0.0.11")
	Contains(t, asking(t, n, "10.0.0.7"), "it cools for", ID("gone")[:16])
}

func asking(t *testing.T, n Network, query string) string {
	t.Helper()
	return Run(t, n.Collector("list", query, "--no-runtime")).Stdout
}

func TestNothingIsFreedWithoutTheRuntime(t *testing.T) {
	n := NewNetwork(t, subnet)
	_, live := running(t, n, "live")
	leak(t, n, "dead")
	n.Write(t, "10.0.0.9", "")
	failing := func(method string, err error) string {
		return NewFaultyRuntime(t, "", func(ctx context.Context, called string) error {
			if called != method {
				return nil
			} else if err == nil {
				<-ctx.Done()
				return ctx.Err()
			}
			return err
		}, live).Flag()
	}
	before := Fingerprint(t, n.DataDir)
	for message, flags := range map[string][]string{
		"found no container runtime": nil,
		"no such file":               {"--runtime-endpoint=/run/none.sock"},
		"/run/none.sock":             {NewRuntime(t, live).Flag(), "--runtime-endpoint=/run/none.sock"},
		"no answer within --timeout": {failing("ListPodSandbox", nil), "--timeout=500ms"},
		"not initialized yet":        {failing("ListPodSandbox", status.Error(codes.Unknown, "server is not initialized yet"))},
		"not initialized":            {failing("ListContainers", status.Error(codes.Unavailable, "server is not initialized"))},
		"shim is gone":               {failing("PodSandboxStatus", status.Error(codes.Internal, "shim is gone"))},
		"does not serve CRI v1":      {failing("ListPodSandbox", status.Error(codes.Unimplemented, "unknown service"))},
	} {
		Contains(t, Run(t, n.Collector(append(flags, now, "--network=net")...)).String(), "exit 1", message, "freed nothing")
		Equal(t, "data directory", Fingerprint(t, n.DataDir), before)
	}
	vanishing := failing("PodSandboxStatus", status.Error(codes.NotFound, "removed just now"))
	verdicts(t, RunReport(t, n.Collector(vanishing, now)), map[string]string{"10.0.0.2": "held", "10.0.0.3": "leaked/released"})
}

func TestWrongSocket(t *testing.T) {
	n := NewNetwork(t, subnet).Using(HostLocal)
	running(t, n, "live")
	hidden, _ := running(t, n, "no-path-no-process")
	hidden.KeepBySocket()
	hidden.Unpin()
	stripped := NewNetNS(t) // as gVisor leaves it
	stripped.Plug()
	cache := t.TempDir()
	CacheEntry{Network: "another-name", ID: ID("stripped"), NetNS: stripped.Path}.Write(t, cache)
	n.Write(t, "10.0.0.4", Owned("stripped"))
	n.Write(t, "10.0.0.5", Owned("dead"))

	other := NewRuntime(t)
	want := map[string]string{"10.0.0.2": "held", "10.0.0.3": "held", "10.0.0.4": "held", "10.0.0.5": "unverified"}
	verdicts(t, RunReport(t, n.Collector(other.Flag(), now, "--cni-cache-dir", cache)), want)
	want["10.0.0.5"] = "leaked/released"
	verdicts(t, RunReport(t, n.Collector(other.Flag(), now, "--cni-cache-dir", cache+"/results", "--network=net")), want)
}

// runWithPause runs cmd against a runtime that has the sandboxes, and calls meanwhile while
// the collector is asking it for their list for the nth time.
func runWithPause(t *testing.T, cmd *exec.Cmd, nth int32, meanwhile func(), sandboxes ...Sandbox) (report Report) {
	t.Helper()
	var lists atomic.Int32
	paused, resume, done := make(chan struct{}), make(chan struct{}), make(chan error, 1)
	cmd.Args = append(cmd.Args, NewFaultyRuntime(t, "", func(_ context.Context, method string) error {
		if method == "ListPodSandbox" && lists.Add(1) == nth {
			close(paused)
			<-resume
		}
		return nil
	}, sandboxes...).Flag())
	go func() {
		var err error
		report, err = TryReport(cmd)
		done <- err
	}()
	select {
	case <-paused:
		func() { defer close(resume); meanwhile() }()
	case err := <-done:
		t.Fatal("the run asked the runtime too few times: ", err, report)
	}
	Must(t, <-done)
	return report
}

func TestMadeOrRemadeDuringARun(t *testing.T) {
	n := NewNetwork(t, subnet+`,"cooldown":0`)
	leak(t, n, "restarts")
	n.Write(t, "10.0.0.3", Owned("same-owner"))
	n.Write(t, "10.0.0.4", Owned("old-owner"))
	n.Write(t, "10.0.0.5", Owned("dead"))
	meanwhile := func() {
		n.Add(t, "restarts", nil)
		for _, pod := range []string{"same-owner", "old-owner"} {
			n.Del(t, pod)
		}
		for _, pod := range []string{"same-owner", "new-owner", "brand-new"} {
			n.Using(HostLocal).Add(t, pod, nil)
		}
	}
	verdicts(t, runWithPause(t, n.Collector(now, "--network=net"), 1, meanwhile), map[string]string{
		"10.0.0.2": "leaked/changed", "10.0.0.3": "leaked/changed", "10.0.0.4": "leaked/changed", "10.0.0.5": "leaked/released",
	})
	Equal(t, "reserved", n.Reserved(t), "10.0.0.2 10.0.0.3 10.0.0.4 10.0.0.6")
}

func TestGraceSparesAllButEarlierBoots(t *testing.T) {
	n := NewNetwork(t, subnet)
	leak(t, n, "before")
	NewBootID(t)
	leak(t, n, "after")
	verdicts(t, RunReport(t, n.Collector("--no-runtime")), map[string]string{"10.0.0.2": "leaked/released", "10.0.0.3": "young"})
	Equal(t, "does not cool", asking(t, n, "10.0.0.2"), "no reservation matches 10.0.0.2 by address, subnet, verdict, ID or pod\n")
}

func TestLookingWritesNothing(t *testing.T) {
	n := NewNetwork(t, subnet)
	_, live := running(t, n, "live")
	leak(t, n, "dead")
	Must(t, os.Remove(n.Dir()+"/10.0.0.2"))
	stock := n
	stock.Name = "stock" // has no lock file and no side state
	stock.Junk(t, "10.1.0.")
	runtime, before := NewRuntime(t, live), Fingerprint(t, n.DataDir)

	report := RunReport(t, n.Collector(runtime.Flag(), now, "--dry-run", "--teardown-orphans"))
	verdicts(t, report, map[string]string{"10.0.0.2": "missing/would-restore", "10.0.0.3": "leaked/would-release", "10.1.0.2": "leaked/would-release"})
	for _, args := range [][]string{{"status"}, {"list"}, {"release", "10.0.0.3", "--dry-run"}} {
		Equal(t, args[0], Run(t, n.Collector(append(args, runtime.Flag())...)).Status, 0)
	}
	Equal(t, "data directory", Fingerprint(t, n.DataDir), before)

	verdicts(t, RunReport(t, n.Collector(runtime.Flag(), now)), map[string]string{
		"10.1.0.2": "leaked/released", "10.1.0.3": "leaked/released", "10.1.0.4": "unverified", "10.1.0.5": "unverified", "10.1.0.6": "unverified", "10.1.0.7": "unverified",
	})
	stock.Check(t)
}

func TestOneBadNetworkStopsNoOther(t *testing.T) {
	n := NewNetwork(t, subnet)
	locked := n
	locked.Name = "locked"
	leak(t, n, "a")
	leak(t, locked.With(`"subnet":"10.1.0.0/24"`), "b")
	locked.HoldLock(t)
	report := RunReport(t, n.Collector("--no-runtime", now, "--timeout=50ms"))
	verdicts(t, report, map[string]string{"10.0.0.2": "leaked/released", "10.1.0.2": "leaked/failed"})
	Contains(t, report.String(), "exit 1", "locked/lock")
}

func TestRecordsOfEndedSandboxesAreDropped(t *testing.T) {
	n := NewNetwork(t, subnet)
	running(t, n, "live")
	leak(t, n, "leaked")
	leak(t, n, "deleted-by-host-local")
	n.Using(HostLocal).Del(t, "deleted-by-host-local")
	Equal(t, "status", Run(t, n.Collector("--no-runtime", now)).Status, 0)
	records, _ := filepath.Glob(n.SideDir() + "/records/*")
	Equal(t, "records", len(records), 1)
}

func manyLeaks(t *testing.T, count int) Network {
	t.Helper()
	n := NewNetwork(t, `"subnet":"10.0.0.0/16"`)
	running(t, n, "live")
	for i := range count {
		n.Write(t, fmt.Sprintf("10.0.%d.%d", 1+i/256, i%256), "")
	}
	return n
}

func TestOverlappingRunsFreeEachLeakOnce(t *testing.T) {
	n, metrics := manyLeaks(t, 3000), filepath.Join(t.TempDir(), "gc.prom")
	var runs sync.WaitGroup
	for range 3 {
		runs.Go(func() {
			if out, err := n.Collector("--no-runtime", "--metrics-file", metrics).CombinedOutput(); err != nil {
				t.Errorf("%v: %s", err, out)
			}
		})
	}
	runs.Wait()
	Equal(t, "reserved", n.Reserved(t), "10.0.0.2")
	Contains(t, read(t, metrics), "ipam_gc_releases_total 3000\n")
}

func TestSIGTERMEndsTheRunBetweenBatches(t *testing.T) {
	n := manyLeaks(t, 3000)
	var once sync.Once
	out := Trace(t, n.Collector("--no-runtime"), n.Dir(), func(s Step) Fault {
		if s.Call == "unlinkat" {
			once.Do(func() { Must(t, unix.Kill(s.PID, unix.SIGTERM)) })
		}
		return Fault{}
	})
	Contains(t, out.String(), "exit 1", "stopped by a signal")
	left := len(n.Reservations(t))
	Equal(t, "stopped early", left > 1, true)
	Contains(t, out.Stdout, fmt.Sprintf("released %d,", 3001-left))
	Equal(t, "the next run", Run(t, n.Collector("--no-runtime")).Status, 0)
	Equal(t, "reserved", n.Reserved(t), "10.0.0.2")
}

func TestCachedPIDThatAnotherPodHasNow(t *testing.T) {
	n, cache := NewNetwork(t, subnet).Using(HostLocal), t.TempDir()
	ns, live := running(t, n, "live")
	for addr, path := range map[string]string{"10.0.0.8": NewNetNS(t).Start().NetNS(), "10.0.0.9": ns.Start().NetNS()} {
		n.Write(t, addr, Owned(addr))
		n.Cache(t, cache, addr, path, addr)
	}
	report := RunReport(t, n.Collector(NewRuntime(t, live).Flag(), "--cni-cache-dir", cache))
	verdicts(t, report, map[string]string{"10.0.0.2": "live", "10.0.0.8": "held", "10.0.0.9": "leaked/released"})
}
