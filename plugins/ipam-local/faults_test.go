package main_test

import (
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// scenario is an operation on a network that has the live pod "live" on .2 and ::2.
type scenario struct {
	name string
	// arrange returns the operation. It may use the pods "a" and "dead".
	arrange func(t *testing.T, n Network, alive *NetNS) *exec.Cmd
	// before and after are the addresses of "a" if the operation fails or succeeds.
	before, after int
	// lacks is what the filesystem cannot do.
	lacks func(Step) bool
}

func addDead(t *testing.T, n Network, pod string) {
	t.Helper()
	ns := NewNetNS(t)
	n.Add(t, pod, ns)
	ns.Destroy()
}

func plainAdd(_ *testing.T, n Network, alive *NetNS) *exec.Cmd {
	return n.Call(Add, "a", alive).Command()
}

func noTmpfile(s Step) bool { return s.Call == "openat" && s.Flags&unix.O_TMPFILE == unix.O_TMPFILE }

// pair has two usable addresses in each family.
const pair = `"ranges":[[{"subnet":"10.0.0.0/29","rangeEnd":"10.0.0.3"}],[{"subnet":"fd00::/126"}]]` + noCool

var scenarios = []scenario{
	{name: "ADD", after: 2, arrange: plainAdd},
	{name: "ADD without O_TMPFILE", after: 2, arrange: plainAdd, lacks: noTmpfile},
	{name: "ADD without side state", after: 2, arrange: func(t *testing.T, n Network, alive *NetNS) *exec.Cmd {
		Must(t, os.RemoveAll(filepath.Dir(n.SideDir())))
		Must(t, os.Remove(n.Dir()+"/last_reserved_ip.0"))
		return plainAdd(t, n, alive)
	}},
	{name: "repeated ADD", before: 2, after: -1, arrange: func(t *testing.T, n Network, alive *NetNS) *exec.Cmd {
		n.Using(HostLocal).Add(t, "a", alive)
		return plainAdd(t, n.With(dual), alive)
	}},
	{name: "restart", before: 1, after: 2, arrange: func(t *testing.T, n Network, alive *NetNS) *exec.Cmd {
		addDead(t, n.With(small), "a")
		return plainAdd(t, n, alive)
	}},
	{name: "reclaim", after: 2, arrange: func(t *testing.T, n Network, alive *NetNS) *exec.Cmd {
		addDead(t, n, "dead")
		return plainAdd(t, n, alive)
	}},
	{name: "DEL", before: -1, arrange: func(t *testing.T, n Network, alive *NetNS) *exec.Cmd {
		n.Add(t, "a", alive)
		return n.Call(Del, "a", nil).Command()
	}},
	{name: "collection", before: -1, arrange: func(t *testing.T, n Network, _ *NetNS) *exec.Cmd {
		addDead(t, n, "a")
		return n.Collector("--no-runtime", "--grace=0s")
	}},
}

func countOwned(t *testing.T, n Network, pod string) (count int) {
	t.Helper()
	for _, owner := range n.Reservations(t) {
		if owner == Owned(pod) {
			count++
		}
	}
	return count
}

func TestFaultAtEachStep(t *testing.T) {
	live, alive := NewNetNS(t), NewNetNS(t)
	live.Plug("10.0.0.2", "fd00::2")
	alive.Plug()
	for _, sc := range scenarios {
		for kind, fault := range map[string]Fault{"fail": {Errno: unix.EIO}, "crash": {Crash: true}} {
			t.Run(sc.name+"/"+kind, func(t *testing.T) {
				at := 0
				for ; sc.faultAt(t, at, fault, live, alive); at++ {
				}
				t.Log(at, "steps")
				Equal(t, "the trace saw the steps", at > 15, true)
			})
		}
	}
}

// faultAt returns false once the operation has no such step.
func (sc scenario) faultAt(t *testing.T, at int, fault Fault, live, alive *NetNS) bool {
	t.Helper()
	n := NewNetwork(t, pair)
	n.Add(t, "live", live)
	var hit Step
	out := Trace(t, sc.arrange(t, n, alive), n.DataDir, func(s Step) Fault {
		if s.N == at {
			hit = s
			return fault
		}
		if sc.lacks != nil && sc.lacks(s) {
			return Fault{Errno: unix.EOPNOTSUPP}
		}
		return Fault{}
	})
	what := fmt.Sprintf("after %v: %v", hit, out)

	n.CheckWhole(t)
	n.Check(t)
	Equal(t, "the live pod's addresses "+what, n.Files(t)["10.0.0.2"]+n.Files(t)["fd00::2"], Owned("live")+Owned("live"))
	switch owned := countOwned(t, n, "a"); {
	case out.Status == 0 && (hit.Call == "" || sc.name != "collection"): // an unreadable record rightly keeps its files
		Equal(t, "addresses "+what, owned, sc.after)
	case out.Status > 0 && sc.before >= 0:
		Equal(t, "addresses "+what, owned, sc.before)
	case out.Status < 0:
		Equal(t, "kept what it had "+what, owned >= sc.before, true)
	}
	Equal(t, "panicked "+what, strings.Contains(out.Stderr, "goroutine"), false)

	// The runtime's DEL cleans up, and the collector deals with the rest.
	n.Del(t, "a")
	if countOwned(t, n, "dead") > 0 {
		Run(t, n.Collector("--no-runtime", "--grace=0s"))
	}
	Equal(t, "reserved "+what, n.Reserved(t), "10.0.0.2 fd00::2")
	Equal(t, "the next pod "+what, n.Add(t, "next", nil), "10.0.0.3 fd00::3")
	return hit.Call != ""
}

// Here no DEL follows the kill.
func TestCollectorCleansUpAfterAKilledAdd(t *testing.T) {
	all := NewNetwork(t, dual)
	collect := all.Collector(NewRuntime(t).Flag(), "--grace=0s")
	var networks []Network
	for at, killed := 0, true; killed; at++ {
		n, ns := all, NewNetNS(t)
		n.Name = fmt.Sprint("step", at)
		killed = Trace(t, n.Call(Add, "a", ns).Command(), n.DataDir, func(s Step) Fault { return Fault{Crash: s.N == at} }).Status != 0
		ns.Destroy()
		if n.Reserved(t) != "" {
			networks, collect.Args = append(networks, n), append(collect.Args, "--network="+n.Name)
		}
	}
	Equal(t, "kills left reservations", len(networks) > 5, true)
	Equal(t, "status", Run(t, collect).Status, 0)
	for _, n := range networks {
		Equal(t, n.Name, n.Reserved(t), "")
	}
}

// failing runs a call in which every system call of one kind on one file fails.
func failing(t *testing.T, n Network, call Call, kind, path string) Outcome {
	t.Helper()
	return Trace(t, call.Command(), n.Dir(), func(s Step) Fault {
		if strings.HasSuffix(s.Call, kind) && s.Path == path {
			return Fault{Errno: unix.EUCLEAN}
		}
		return Fault{}
	})
}

func TestDamagedInodeStopsOnlyItsOwner(t *testing.T) {
	n := NewNetwork(t, small+noCool)
	n.Add(t, "damaged", nil)
	Must(t, os.Remove(n.Dir()+"/last_reserved_ip.0")) // so the search starts at it
	call := func(verb Verb, pod string) string {
		return failing(t, n, n.Call(verb, pod, nil), "at", "/10.0.0.2").String()
	}
	Contains(t, call(Add, "a"), "exit 0", "10.0.0.3/29")
	Contains(t, call(Del, "a")+call(Del, "a"), "exit 0\nexit 0")
	Contains(t, call(Del, "damaged"), "exit 1", "10.0.0.2")
	Equal(t, "reserved", n.Reserved(t), "10.0.0.2")
}

func TestTimesThatCannotBeSet(t *testing.T) {
	n, ns := NewNetwork(t, dual), NewNetNS(t)
	Contains(t, failing(t, n, n.Call(Add, "a", ns), "utimensat", "/fd00::2").String(), "exit 0")
	ns.Destroy()
	// A restart does need them, and its failure leaves the proof that the next one needs.
	Contains(t, failing(t, n, n.Call(Add, "a", nil), "utimensat", "/fd00::2").String(), "exit 1")
	Equal(t, "addresses", n.Add(t, "a", nil), "10.0.0.2 fd00::2")
}

func TestFilesystemWithoutLinks(t *testing.T) {
	n := NewNetwork(t, dual)
	out := Trace(t, n.Call(Add, "a", nil).Command(), n.DataDir, func(s Step) Fault {
		if s.Call == "linkat" {
			return Fault{Errno: unix.EPERM}
		}
		return Fault{}
	})
	Equal(t, out.String(), n.Reserved(t), "10.0.0.2 fd00::2")
	n.CheckWhole(t)
}

// Someone who ignores the lock takes the address between our look and our write.
func TestReservationNeverReplacesAnother(t *testing.T) {
	n := NewNetwork(t, dual)
	out := Trace(t, n.Call(Add, "a", nil).Command(), n.Dir(), func(s Step) Fault {
		if s.Call == "linkat" {
			n.Write(t, "fd00::2", "by hand")
		}
		return Fault{}
	})
	Equal(t, out.String(), fmt.Sprint(n.Reservations(t)), "map[fd00::2:by hand]")
}

// damage does to a file what a power cut can.
func damage(rng *rand.Rand, path string) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	info, _ := os.Stat(path)
	cut := rng.IntN(len(data) + 1)
	switch rng.IntN(5) {
	case 0:
		return os.Remove(path)
	case 1:
		data = nil
	case 2:
		clear(data)
	case 3:
		data = data[:cut]
	default:
		clear(data[cut:])
	}
	return errors.Join(os.WriteFile(path, data, 0o600), os.Chtimes(path, info.ModTime(), info.ModTime()))
}

func damageSome(t *testing.T, rng *rand.Rand, root string) {
	t.Helper()
	Must(t, filepath.WalkDir(root, func(path string, e fs.DirEntry, err error) error {
		if err == nil && !e.IsDir() && rng.IntN(2) == 0 {
			return damage(rng, path)
		}
		return err
	}))
}

func TestDamagedSideStateChangesNoAnswer(t *testing.T) {
	for seed := range Scale(40) {
		rng, n := rand.New(rand.NewPCG(uint64(seed), 1)), NewNetwork(t, dual)
		namespaces := fill(t, n)
		n.Del(t, "p6")
		damageSome(t, rng, n.SideDir())
		refused(t, n.Call(Add, "p3", nil), 999, "10.0.0.3 has been allocated")
		Equal(t, "addresses", n.With(dual+noCool).Add(t, "new", nil), "10.0.0.6 fd00::7")
		damageSome(t, rng, n.SideDir())
		refused(t, n.Call(Add, "one-more", nil), 999, "5 used")
		damageSome(t, rng, n.SideDir())
		n.Del(t, "p4")
		Equal(t, fmt.Sprint("seed ", seed), n.Reserved(t), "10.0.0.2 10.0.0.3 10.0.0.5 10.0.0.6 fd00::2 fd00::3 fd00::5 fd00::7")
		for _, ns := range namespaces {
			ns.Destroy()
		}
	}
}

// A power cut damages fresh reservations too, and kills every sandbox.
func TestPowerCut(t *testing.T) {
	var networks []Network
	for seed := range Scale(40) {
		n := NewNetwork(t, dual+`,"cooldownPolicy":"bestEffort"`)
		for _, ns := range fill(t, n) {
			ns.Destroy()
		}
		damageSome(t, rand.New(rand.NewPCG(uint64(seed), 2)), n.DataDir)
		networks = append(networks, n)
	}
	NewBootID(t)
	runtime := NewRuntime(t)
	for seed, n := range networks {
		if reply := n.Call(Add, "early", nil).Run(t); reply.Code != 0 {
			Contains(t, reply.Msg, "no IP addresses available")
		}
		n.Del(t, "early")

		// Only a file that is cut inside the ID needs an admin: it looks like a placeholder.
		for _, f := range RunReport(t, n.Collector(runtime.Flag(), "--network=net", "--grace=0s")).Findings {
			if f.Verdict == "foreign" {
				Equal(t, "length of a foreign owner", len(f.Owner) < 64, true)
				Equal(t, "status of release", Run(t, n.Collector("release", f.Address, runtime.Flag())).Status, 0)
			}
		}
		Equal(t, fmt.Sprint("seed ", seed), n.Reserved(t), "")
	}
}
