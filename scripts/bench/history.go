package main

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/holdings"
	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/store"
	"github.com/ipamlocal/ipam-local/testbed"
)

func (b *bench) fillLog(n testbed.Network) {
	s, err := store.Open(n.DataDir, store.Network(n.Name), store.SystemClock())
	testbed.Must(b, err)
	s = s.With(store.Options{HistorySize: eventlog.DefaultSize})
	// The pods go round one /24, so each address has hundreds of holdings.
	const batches, each = 600, 100
	for batch := range batches {
		testbed.Must(b, s.Update(context.Background(), time.Minute, func(tx *store.Tx) error {
			for i := batch * each; i < (batch+1)*each; i++ {
				pod := store.Pod{Namespace: "production", Name: fmt.Sprintf("checkout-5d8f7c9b6d-%05d", i)}
				e := eventlog.Event{Kind: eventlog.Granted, By: eventlog.ByAdd,
					Addr: netip.AddrFrom4([4]byte{10, 0, 9, byte(i)}), Pod: pod}
				e.Owner = store.Owner{ID: store.ContainerID(testbed.ID(pod.Name)), IfName: "eth0"}
				tx.Log(e)
				e.Kind, e.By = eventlog.Released, eventlog.ByDel
				tx.Log(e)
			}
			return nil
		}))
	}
}

func (b *bench) history() {
	n := b.network(testbed.Plugin, contents{subnet: "10.0.0.0/16", held: podCount})
	b.fillLog(n)
	b.settle(n)
	files, _ := filepath.Glob(n.SideDir() + "/history*")
	var size int64
	for _, file := range files {
		info, err := os.Stat(file)
		testbed.Must(b, err)
		size += info.Size()
	}
	floor, ours := b.againstFloor(n, func() {})
	fmt.Printf("With a full log of %.1f MiB%s, ADD plus DEL is %.2f times the floor\n\n",
		float64(size)/(1<<20), b.target(size <= eventlog.DefaultSize),
		ratio(ours, floor))

	fmt.Println("| Query | `cat` ms | `history` ms | Ratio (target 10) | Peak MiB (target 64) |\n|---|---|---|---|---|")
	took := func(cmd *exec.Cmd) time.Duration {
		start := time.Now()
		testbed.Must(b, cmd.Run())
		return time.Since(start)
	}
	for _, query := range [][]string{{"10.0.9.17"}, {"10.0.9.17", "--at", "0s"},
		{"production/checkout-5d8f7c9b6d-50000"}, {"--at", "0s"}} {
		command := func() *exec.Cmd { return n.Collector(append([]string{"history"}, query...)...) }
		var cats, queries []time.Duration
		for range 21 {
			cats, queries = append(cats, took(exec.Command("cat", files...))), append(queries, took(command()))
		}
		r, peak := ratio(median(queries), median(cats)), b.peakMiB(command(), 0)
		fmt.Printf("| %v | %.1f | %.1f | %.1f%s | %.0f%s |\n", query, ms(median(cats)), ms(median(queries)), r,
			b.target(r <= 10), peak, b.target(peak < 64))
	}
	b.longListings(n)
}

// longListings measures the commands that read more than fits in memory.
func (b *bench) longListings(n testbed.Network) {
	const networks, savedSize = 10, 1 << 30
	other := n
	for i := range networks - 1 {
		other.Name = fmt.Sprint("other", i)
		other.Add(b, "a", b.netns)
		b.fillLog(other)
	}
	saved, err := os.Create(b.TempDir() + "/saved.log")
	testbed.Must(b, err)
	defer saved.Close()
	lines := bufio.NewWriter(saved)
	for i, size := 0, 0; size < savedSize; i++ {
		e := eventlog.Event{Kind: []eventlog.Kind{eventlog.Granted, eventlog.Released}[i%2], By: eventlog.ByAdd}
		e.Wall = time.Unix(1_700_000_000+int64(i), 0)
		e.Addr = netip.AddrFrom4([4]byte{10, 0, byte(i >> 9), byte(i >> 1)})
		e.Owner = store.Owner{ID: store.ContainerID(fmt.Sprintf("%064d", i/2)), IfName: "eth0"}
		line, err := json.Marshal(holdings.LineOf(output.Source{Node: "n1", Network: "net"}, e))
		testbed.Must(b, err)
		written, _ := fmt.Fprintf(lines, "%s\n", line) // Flush tells
		size += written
	}
	testbed.Must(b, lines.Flush())

	fmt.Println("\n| `history`, over ten full logs or 1 GiB of saved lines | s | Peak MiB (target 64) |\n|---|---|---|")
	for _, query := range [][]string{nil, {"-o", "json"}, {"10.0.9.17", "--from", saved.Name()}} {
		start := time.Now()
		peak := b.peakMiB(n.Collector(append([]string{"history"}, query...)...), 0)
		fmt.Printf("| %v | %.1f | %.0f%s |\n", query[:min(len(query), 2)], time.Since(start).Seconds(), peak,
			b.target(peak < 64))
	}
}
