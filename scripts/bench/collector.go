package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/testbed"
)

func (b *bench) collector() {
	runtime := testbed.NewRuntime(b)
	leaks := func(binary testbed.Binary, count int) testbed.Network {
		return b.network(binary, contents{subnet: "10.0.0.0/12", held: count})
	}
	collect := func(n testbed.Network) *exec.Cmd { return n.Collector(runtime.Flag(), "--network=net", "--grace=0s") }

	fmt.Println("| Leaks | Written by | cat + rm s | ipam-gc s | Ratio (target 4) | Peak MiB |\n|---|---|---|---|---|---|")
	for _, binary := range []testbed.Binary{testbed.HostLocal, testbed.Plugin} {
		for _, size := range []struct{ count, turns int }{{25_000, 3}, {250_000, 1}} {
			var shells, runs []time.Duration
			var peak float64
			for range size.turns {
				// The baseline has only the reservation files to remove, and no records.
				shell := exec.Command("sh", "-ec", "find . -name '10.*' -print0 | xargs -0 cat >/dev/null; find . -name '10.*' -print0 | xargs -0 rm")
				shell.Dir = leaks(testbed.HostLocal, size.count).Dir()
				start := time.Now()
				testbed.Must(b, shell.Run())
				shells = append(shells, time.Since(start))

				n := leaks(binary, size.count)
				start = time.Now()
				peak = max(peak, b.peakMiB(collect(n), 0))
				runs = append(runs, time.Since(start))
				testbed.Equal(b, "reservations left", len(n.Reservations(b)), 0)
			}
			r := ratio(median(runs), median(shells))
			fmt.Printf("| %d | %s | %.2f | %.2f | %.2f%s | %.0f%s |\n", size.count, binary, median(shells).Seconds(), median(runs).Seconds(),
				r, b.target(r <= 4), peak, b.target(peak < 64*float64(size.count)/25_000))
		}
	}

	n := leaks(testbed.Plugin, 25_000)
	waits := b.during(collect(n), func() time.Duration { return b.lockWait(n) })
	fmt.Printf("\nWait for the lock while 25,000 are freed: median %.1f ms, 95th percentile %.1f ms%s, longest %.1f ms (%d waits)\n",
		ms(median(waits)), ms(quantile(waits, 0.95)), b.target(quantile(waits, 0.95) < 15*time.Millisecond), ms(quantile(waits, 1)), len(waits))
	n = leaks(testbed.Plugin, 25_000)
	pairs := b.during(collect(n), func() time.Duration { return b.pair(n) })
	fmt.Printf("ADD plus DEL meanwhile: median %.1f ms, longest %.1f ms (%d pairs)\n", ms(median(pairs)), ms(quantile(pairs, 1)), len(pairs))
}

// during repeats probe while cmd runs, and leaves out results that show no wait.
func (b *bench) during(cmd *exec.Cmd, probe func() time.Duration) (times []time.Duration) {
	done := make(chan error, 1)
	go func() { done <- cmd.Run() }()
	for len(done) == 0 {
		if took := probe(); took > 100*time.Microsecond {
			times = append(times, took)
		}
	}
	testbed.Must(b, <-done)
	return times
}

// lockWait asks for the lock almost at once, so a wait is close to a whole hold.
func (b *bench) lockWait(n testbed.Network) time.Duration {
	time.Sleep(200 * time.Microsecond)
	lock, err := os.Open(filepath.Join(n.Dir(), "lock"))
	testbed.Must(b, err)
	defer lock.Close()
	start := time.Now()
	testbed.Must(b, unix.Flock(int(lock.Fd()), unix.LOCK_EX))
	return time.Since(start)
}
