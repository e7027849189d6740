package main

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/testbed"
)

// A busy node has all this, whereas a quiet one has only its pods' namespaces.
const (
	podCount       = 110
	busyNamespaces = 250
	busyTasks      = 4000
	busyMounts     = 3000
	busyFiles      = 200_000

	// filesEach is how many files each ballast process has open.
	filesEach = 10_000
	// ballastVar makes this program a ballast process with that many threads.
	ballastVar = "BENCH_BALLAST"
)

// beBallast holds threads and files until its input ends.
func beBallast(threads int) {
	for range filesEach {
		if _, err := unix.Dup(0); err != nil {
			fmt.Fprintln(os.Stderr, "bench: open files:", err)
			os.Exit(1)
		}
	}
	var started sync.WaitGroup
	started.Add(threads)
	for range threads {
		go func() { runtime.LockOSThread(); started.Done(); select {} }()
	}
	started.Wait()
	fmt.Println("ready")
	_, _ = os.Stdin.Read(make([]byte, 1))
}

func (b *bench) addBallast(processes, threads int) {
	for range processes {
		cmd := exec.Command("/proc/self/exe")
		cmd.Env, cmd.Stderr = []string{ballastVar + "=" + strconv.Itoa(threads)}, os.Stderr
		in, err := cmd.StdinPipe()
		testbed.Must(b, err)
		out, err := cmd.StdoutPipe()
		testbed.Must(b, err)
		testbed.Must(b, cmd.Start())
		_, err = out.Read(make([]byte, 8))
		testbed.Must(b, err)
		b.ballast = append(b.ballast, func() { _, _ = in.Close(), cmd.Wait() })
	}
}

func (b *bench) endBallast() {
	for _, end := range b.ballast {
		end()
	}
	b.ballast = nil
}

// cpu runs the commands at once, and returns the CPU time that they took together.
func (b *bench) cpu(cmds ...*exec.Cmd) (total time.Duration) {
	for _, cmd := range cmds {
		testbed.Must(b, cmd.Start())
	}
	for _, cmd := range cmds {
		testbed.Must(b, cmd.Wait())
		total += cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
	}
	return total
}

func (b *bench) medianCPU(turns int, cmds func() []*exec.Cmd) time.Duration {
	times := make([]time.Duration, turns)
	for i := range times {
		times[i] = b.cpu(cmds()...)
	}
	return median(times)
}

// startPods gives each a netns and a veth first, as bridge does.
func (b *bench) startPods(n testbed.Network, count int) (sandboxes []testbed.Sandbox, namespaces []*testbed.NetNS) {
	for range count {
		name, ns := fmt.Sprint("pod-", pods.Add(1)), testbed.NewNetNS(b)
		ns.Plug()
		addr := n.Add(b, name, ns)
		testbed.Must(b, ns.TryAssign(addr))
		sandboxes = append(sandboxes, testbed.Sandbox{Pod: name, Ready: true, Addrs: []string{addr}})
		namespaces = append(namespaces, ns)
	}
	return sandboxes, namespaces
}

func (b *bench) busy() {
	n := testbed.NewNetwork(b, `"subnet":"10.1.0.0/24"`)
	sandboxes, namespaces := b.startPods(n, podCount)
	runtime := testbed.NewRuntime(b, sandboxes...)
	collect := func() time.Duration {
		return b.medianCPU(31, func() []*exec.Cmd { return []*exec.Cmd{n.Collector(runtime.Flag())} })
	}
	quiet := collect()

	for range busyNamespaces - podCount {
		ns := testbed.NewNetNS(b)
		ns.Plug(fmt.Sprint("10.2.0.", len(namespaces)))
		namespaces = append(namespaces, ns)
	}
	mounts := b.TempDir()
	testbed.Must(b, unix.Mount("tmpfs", mounts, "tmpfs", 0, ""))
	for i := range busyMounts {
		dir := fmt.Sprint(mounts, "/", i)
		testbed.Must(b, os.Mkdir(dir, 0o755))
		testbed.Must(b, unix.Mount("tmpfs", dir, "tmpfs", 0, ""))
	}

	fmt.Println("| Open files | Case | Baseline CPU ms | Busy node CPU ms | Ratio | Target |\n" +
		"|---|---|---|---|---|---|")
	b.addBallast(busyFiles/filesEach, busyTasks/(busyFiles/filesEach))
	for _, files := range []int{busyFiles, 10 * busyFiles} {
		b.addBallast(files/filesEach-len(b.ballast), 0)
		row := func(name string, base, got time.Duration, target float64) {
			fmt.Printf("| %d | %s | %.0f | %.0f | %.2f%s | %.1f |\n", files, name, ms(base), ms(got), ratio(got, base),
				b.target(ratio(got, base) <= target), target)
		}
		row("A run that finds all in use", quiet, collect(), 1.5)
		for _, callers := range []int{30, 100} {
			row(fmt.Sprint(callers, " ADDs at once that must reclaim"), b.addsAtOnce(callers, false),
				b.addsAtOnce(callers, true), 5)
		}
	}
	b.endBallast()
	testbed.Must(b, unix.Unmount(mounts, unix.MNT_DETACH))
	testbed.DestroyAll(namespaces)
}

// addsAtOnce has a range of just that many addresses, which is empty or full of dead pods.
func (b *bench) addsAtOnce(callers int, full bool) time.Duration {
	return b.medianCPU(3, func() (adds []*exec.Cmd) {
		n := testbed.NewNetwork(b, fmt.Sprintf(`"subnet":"10.3.0.0/24","rangeEnd":"10.3.0.%d","cooldown":0`, callers+1))
		if b.pair(n); full {
			_, dead := b.startPods(n, callers)
			testbed.DestroyAll(dead)
		}
		for i := range callers {
			adds = append(adds, n.Call(testbed.Add, fmt.Sprint("new-", i), b.netns).Command())
		}
		return adds
	})
}
