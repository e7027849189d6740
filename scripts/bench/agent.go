package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/ipamlocal/ipam-local/internal/nodestate"
	"github.com/ipamlocal/ipam-local/testbed"
)

// agent has the runs follow each other at once, and works out what one a minute would cost.
func (b *bench) agent() {
	const runs, warmUp, address = 1000, 100, "127.0.0.1:10382"
	n, plugins := testbed.NewNetwork(b, `"subnet":"10.1.0.0/24"`), b.TempDir()
	sandboxes, namespaces := b.startPods(n, podCount)
	flags := []string{testbed.NewRuntime(b, sandboxes...).Flag(), "--cni-bin-dir", plugins}
	cmd := n.Collector(append([]string{"agent", "--mode=replace", "--interval=1ms", "--listen=" + address},
		flags...)...)
	log, err := cmd.StderrPipe()
	testbed.Must(b, err)
	testbed.Must(b, cmd.Start())

	var early, late, files []float64
	for lines, done := bufio.NewScanner(log), 0; done < runs && lines.Scan(); {
		if !strings.Contains(lines.Text(), "110 live; nothing to do") {
			continue
		}
		reply, err := http.Get("http://" + address + "/metrics") // one scrape for each run
		testbed.Must(b, err)
		_, err = io.Copy(io.Discard, reply.Body)
		testbed.Must(b, errors.Join(err, reply.Body.Close()))
		open, _ := os.ReadDir(fmt.Sprint("/proc/", cmd.Process.Pid, "/fd"))
		switch done++; {
		case done > runs-warmUp:
			late, files = append(late, b.statusMiB(cmd.Process.Pid, "VmRSS:")), append(files, float64(len(open)))
		case done > warmUp && done <= 2*warmUp:
			early = append(early, b.statusMiB(cmd.Process.Pid, "VmRSS:"))
		}
	}
	testbed.Must(b, cmd.Process.Signal(syscall.SIGTERM))
	_, _ = io.Copy(io.Discard, log)
	testbed.Must(b, cmd.Wait())
	testbed.Equal(b, "samples", len(late), warmUp)

	// The times of a process include those of the children that it has waited for.
	perRun := (cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()) / runs
	share, before, after := 100*ratio(perRun, time.Minute), slices.Max(early), slices.Max(late)
	child := b.peakMiB(n.Collector(flags...), 0)
	fmt.Printf("The agent on 110 pods: %.0f ms of CPU for a run and a scrape, "+
		"or %.2f%% of a core at one a minute (target 1)%s\n",
		ms(perRun), share, b.target(share < 1))
	fmt.Printf("It has %.1f MiB by run 200 and %.1f MiB by run 1,000%s, and at most %.0f open files. "+
		"A run adds up to %.1f MiB (target 48 together)%s\n",
		before, after, b.target(after < before+1), slices.Max(files), child, b.target(after+child < 48))
	b.polledAgent(n, flags)
	testbed.DestroyAll(namespaces)
}

// polledAgent runs one for a minute as the chart would, and polls it as the monitor does. A pod comes and goes
// before each poll, so no count can be reused.
func (b *bench) polledAgent(n testbed.Network, flags []string) {
	const polls, every, address = 20, 3 * time.Second, "127.0.0.1:10383"
	cmd := n.Collector(append([]string{"agent", "--mode=replace", "--listen=" + address}, flags...)...)
	testbed.Must(b, cmd.Start())
	for range polls {
		time.Sleep(every)
		b.pair(n)
		reply, err := http.Get("http://" + address + nodestate.Path)
		testbed.Must(b, err)
		_, err = io.Copy(io.Discard, reply.Body)
		testbed.Must(b, errors.Join(err, reply.Body.Close()))
		testbed.Equal(b, "the agent's status", reply.StatusCode, http.StatusOK)
	}
	size := b.statusMiB(cmd.Process.Pid, "VmHWM:")
	testbed.Must(b, errors.Join(cmd.Process.Signal(syscall.SIGTERM), cmd.Wait()))
	share := 100 * ratio(cmd.ProcessState.UserTime()+cmd.ProcessState.SystemTime(), polls*every)
	fmt.Printf("Polled for a minute, with its start: %.2f%% of a core (target 1)%s, and %.1f MiB (target 48)%s\n",
		share, b.target(share < 1), size, b.target(size < 48))
}
