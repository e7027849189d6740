package main_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	. "github.com/ipamlocal/ipam-local/testbed"
)

func podman(n Network, verb Verb, name string, ns *NetNS) Call {
	c := n.Call(verb, name, ns)
	c.Args = "IgnoreUnknown=1;K8S_POD_NAME=" + name
	return c
}

// Each job's DEL comes while later ones wait, so a waiter that has slept once may find the address taken again.
func TestJobsWaitTheirTurn(t *testing.T) {
	n := NewNetwork(t, small+`,"cooldown":"500ms"`)
	var jobs errgroup.Group
	for i := range 15 {
		if i >= 5 {
			time.Sleep(20 * time.Millisecond)
		}
		job := func() error {
			for _, verb := range []Verb{Add, Del} {
				if out, err := podman(n, verb, fmt.Sprint("job", i), nil).Command().Output(); err != nil {
					return fmt.Errorf("job %d: %w: %s", i, err, out)
				}
			}
			return nil
		}
		if i < 5 {
			Must(t, job())
		} else {
			jobs.Go(job)
		}
	}
	Must(t, jobs.Wait())
}

func TestStickyOutlastsNamesThatNeverReturn(t *testing.T) {
	n := NewNetwork(t, small+noCool+`,"sticky":"1h"`)
	addr := n.Add(t, "db-0", nil)
	n.Del(t, "db-0")
	for _, letter := range "bcdfghjklmnp" {
		name := "backup-2x9q" + string(letter)
		n.Add(t, name, nil)
		n.Del(t, name)
	}
	again := n.Call(Add, "db-0", nil)
	again.ID = ID("its next sandbox")
	Equal(t, "address", again.Must(t).Addrs, addr)
}

func historySize(t *testing.T, n Network) (size int64) {
	t.Helper()
	files, err := filepath.Glob(n.SideDir() + "/history*")
	Must(t, err)
	for _, file := range files {
		info, err := os.Stat(file)
		Must(t, err)
		size += info.Size()
	}
	return size
}

// With one address, the ADD that brings the newer config is refused.
func TestOldPodsDELKeepsWhatANewerConfigSet(t *testing.T) {
	for _, addresses := range []string{small, single} {
		old := NewNetwork(t, addresses+noCool+`,"history":"64KiB"`)
		old.Add(t, "old-0", nil)
		old.With(addresses+noCool+`,"history":"1GiB","sticky":"1h"`).Call(Add, "new", nil).Run(t)
		log, err := os.ReadFile(old.SideDir() + "/history")
		Must(t, errors.Join(err, os.WriteFile(old.SideDir()+"/history", bytes.Repeat(log, 5000), 0o600)))
		before := historySize(t, old)
		old.Del(t, "old-0")
		Equal(t, "the history has grown", historySize(t, old) > before, true)
		Contains(t, Run(t, old.Collector("list", "--no-runtime")).Stdout, "set-aside")
	}
}

func TestRefusalsAtOnceRotateOnce(t *testing.T) {
	const size, oneFile = 64 << 10, 8 << 10
	n := NewNetwork(t, single+`,"history":"64KiB"`)
	n.Add(t, "holder", nil)
	for range 25 {
		for _, name := range strings.Fields("history history.1 history.2 history.3 history.4 history.5 history.6 history.7") {
			WriteFile(t, filepath.Join(n.SideDir(), name), strings.Repeat("x", oneFile-50))
		}
		var calls sync.WaitGroup
		for i := range 8 {
			calls.Go(func() { _ = n.Call(Add, fmt.Sprint("refused", i), nil).Command().Run() })
		}
		calls.Wait()
		Equal(t, "seven eighths are left", historySize(t, n) > size-oneFile-400, true)
		Equal(t, "refusals", strings.Count(Run(t, n.Collector("history")).Stdout, "default/refused"), 8)
	}
}

func TestNodeDefaults(t *testing.T) {
	const text = "{\n\"cooldown\": \"1h\", \"cooldownPolicy\": \"bestEffort\",\n\"networks\": {\"net\": {\"cooldown\": \"2h\", \"sticky\": \"3h\"}}\n}\n"
	path := NodeDefaults(t, "")
	for _, saved := range []string{text, "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n")} {
		WriteFile(t, path, saved)
		n := NewNetwork(t, single+`,"sticky":"4h"`)
		n.Add(t, "a", nil)
		n.Del(t, "a")
		n.Add(t, "b", nil)
		status := func() string { return Run(t, n.Collector("status", "--no-runtime")).String() }
		Contains(t, status(), "settings: sticky 4h0m0s from the CNI config; cooldown 2h0m0s from the network's entry in "+path+
			"; cooldownPolicy bestEffort from "+path+"; history 16777216, reclaim true, lockTimeout 30s built in")
		n.Del(t, "b")
		refused(t, n.With(single+`,"cooldownPolicy":"strict"`).Call(Add, "c", nil), 11)

		// A file with one wrong value is ignored whole, and status need not wait for an ADD to say so.
		WriteFile(t, path, strings.Replace(saved, `"3h"`, `"soon"`, 1))
		Contains(t, status(), "cooldown 30s (strict)", "is ignored: line 3: networks.net.sticky")
		refused(t, n.Call(Add, "d", nil), 11)
		metrics := t.TempDir() + "/gc.prom"
		Run(t, n.Collector("--no-runtime", "--metrics-file", metrics))
		Contains(t, Run(t, exec.Command("cat", metrics)).Stdout, "ipam_gc_defaults_file_broken 1")
	}
}

func TestRequestOnly(t *testing.T) {
	n := NewNetwork(t, `"subnet":"10.0.0.0/24","rangeStart":"10.0.0.2","rangeEnd":"10.0.0.4","exclude":["10.0.0.250"],
		"requestOnly":["10.0.0.3","10.0.0.248/29","10.0.0.0/31"]`+noCool)
	ns := NewNetNS(t)
	Contains(t, asking(n.Call(Add, "outside", ns), "10.0.0.249").Must(t).Stdout, `"10.0.0.249/24"`, `"gateway": "10.0.0.1"`)
	ns.Plug("10.0.0.249")
	Equal(t, "in turn", n.Add(t, "a", nil)+" "+n.Add(t, "b", nil), "10.0.0.2 10.0.0.4")
	refused(t, n.Call(Add, "c", nil), 999, "no IP addresses available")
	Equal(t, "inside the range", asking(n.Call(Add, "c", nil), "10.0.0.3").Must(t).Addrs, "10.0.0.3")
	n.Del(t, "b")
	for _, addr := range []string{"10.0.0.0", "10.0.0.1", "10.0.0.9", "10.0.0.249", "10.0.0.250", "10.0.0.255"} {
		refused(t, asking(n.Call(Add, "d", nil), addr), 999, addr)
	}
	Contains(t, Run(t, n.Collector("status", "--no-runtime")).Stdout, "on request only    -         2")

	Must(t, os.RemoveAll(n.DataDir))
	refused(t, asking(n.Call(Add, "d", NewNetNS(t)), "10.0.0.249"), 999, "is not available")
	refused(t, n.With(small+`,"requestOnly":["10.0.0.3","10.0.0.0/28"]`).Call(Add, "e", nil), 7, `ipam.requestOnly[1] "10.0.0.0/28"`)
}

func TestTwoIPAMObjectsOfOneNetwork(t *testing.T) {
	n, ns := NewNetwork(t, small), NewNetNS(t)
	n.Add(t, "a", ns)
	n.With(`"subnet":"10.1.0.0/29"`).Add(t, "a", ns)
	status := Run(t, n.Collector("status", "--no-runtime")).Stdout
	Contains(t, status, "10.0.0.1-10.0.0.6  5         1", "10.1.0.1-10.1.0.6  5         1")
	n.Del(t, "a")
	Equal(t, "reserved", n.Reserved(t), "")
}
