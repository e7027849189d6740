// Command bench runs our binaries, a plugin that stores nothing and the real
// host-local in turn, and prints ratios. It exits with 1 if a target is missed.
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/testbed"
)

// bench is a testbed.T whose namespaces do the cleaning up.
type bench struct {
	*log.Logger
	netns  *testbed.NetNS
	rounds int
	missed bool
	// ballast ends the processes that make the node busy.
	ballast []func()
}

func (*bench) Helper()        {}
func (*bench) Cleanup(func()) {}

func (b *bench) TempDir() string {
	dir, err := os.MkdirTemp("", "")
	testbed.Must(b, err)
	return dir
}

// target marks a figure that misses its target.
func (b *bench) target(met bool) string {
	if met {
		return ""
	}
	b.missed = true
	return " MISSED"
}

// reinstall replaces each binary by a copy, as an install would make it. The page cache
// holds a file that the linker has just written in smaller pieces than a copied one,
// and the same program then takes about 6% longer.
func (b *bench) reinstall(binaries ...testbed.Binary) {
	for _, binary := range binaries {
		data, err := os.ReadFile(binary.Path())
		testbed.Must(b, err)
		testbed.Must(b, os.WriteFile(binary.Path()+".copy", data, 0o755))
		testbed.Must(b, os.Rename(binary.Path()+".copy", binary.Path()))
	}
}

func main() {
	if threads, err := strconv.Atoi(os.Getenv(ballastVar)); err == nil {
		beBallast(threads)
		return
	}
	testbed.Main(func() int {
		b := &bench{Logger: log.New(os.Stderr, "bench: ", 0)}
		flag.IntVar(&b.rounds, "rounds", 400, "ADD and DEL pairs for each figure")
		only := flag.String("only", "sizes,live,addresses,crowded,cache,cliffs,concurrent,history,scaling,rehearsal,agent,busy,collector",
			"the parts to run")
		flag.Parse()
		b.reinstall(testbed.Floor, testbed.Plugin, testbed.HostLocal, testbed.LastRelease)
		b.netns = testbed.NewNetNS(b)
		b.netns.Plug() // as under bridge, where ADD also looks up the veth
		fmt.Printf("%d cores, %s\n", runtime.NumCPU(), runtime.Version())
		parts := map[string]func(){
			"sizes": b.sizes, "live": b.live, "addresses": b.addresses, "crowded": b.crowded,
			"cache": b.staleCache, "cliffs": b.cliffs, "concurrent": b.concurrent, "history": b.history,
			"scaling": b.scaling, "rehearsal": b.rehearsal, "agent": b.agent, "busy": b.busy, "collector": b.collector,
		}
		for name := range strings.SplitSeq(*only, ",") {
			if parts[name] == nil {
				b.Fatal("there is no part called ", name)
			}
			fmt.Println()
			parts[name]()
		}
		if b.missed {
			return 1
		}
		return 0
	})
}

func quantile(times []time.Duration, q float64) time.Duration {
	slices.Sort(times)
	return times[int(q*float64(len(times)-1))]
}

func median(times []time.Duration) time.Duration { return quantile(times, 0.5) }
func ms(d time.Duration) float64                 { return d.Seconds() * 1000 }
func ratio(a, b time.Duration) float64           { return a.Seconds() / b.Seconds() }
