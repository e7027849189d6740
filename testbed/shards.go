package testbed

import (
	"bytes"
	"flag"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
)

// MainInShards is [Main] with a process and namespaces for each test, so that tests which mostly
// wait for the kernel can run side by side. The longest start first, so that none ends long after the rest.
func MainInShards(m *testing.M, longest ...string) {
	flag.Parse()
	option := func(name string) string { return flag.Lookup("test." + name).Value.String() }
	isPlainRun := option("fuzz")+option("bench")+option("list") == "" && !strings.Contains(option("run"), "/")
	if os.Getenv(roleVar) != "" || !isPlainRun {
		Main(m.Run)
	}
	failures, err := runShards("(?:"+option("run")+")", longest)
	if err != nil {
		fmt.Fprintln(os.Stderr, "testbed:", err)
	}
	if err != nil || failures > 0 {
		os.Exit(1)
	}
	os.Exit(0)
}

func runShards(pattern string, longest []string) (int32, error) {
	if err := build(); err != nil {
		return 0, err
	}
	var listed bytes.Buffer
	if status, err := isolate(&listed, os.Stderr, "-test.list="+pattern); err != nil || status != 0 {
		return 1, err
	}
	var (
		failures atomic.Int32
		all      sync.WaitGroup
		printing sync.Mutex
		turns    = make(chan struct{}, 2*runtime.NumCPU())
	)
	names := strings.Fields(listed.String())
	slices.SortStableFunc(names, func(a, b string) int { return slices.Index(longest, b) - slices.Index(longest, a) })
	for _, name := range names {
		if strings.HasPrefix(name, "Benchmark") {
			continue
		}
		turns <- struct{}{}
		all.Go(func() {
			defer func() { <-turns }()
			var out bytes.Buffer
			status, err := isolate(&out, &out, "-test.run=^"+name+"$")
			if err != nil || status != 0 {
				failures.Add(1)
				fmt.Fprintf(&out, "%s ended with status %d: %v\n", name, status, err)
			}
			printing.Lock()
			defer printing.Unlock()
			fmt.Print(out.String())
		})
	}
	all.Wait()
	return failures.Load(), nil
}
