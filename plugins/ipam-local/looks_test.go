package main_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// The tests here are of looks that fail. None of them may stop a pod.

func TestLookThatFails(t *testing.T) {
	for _, errno := range []unix.Errno{unix.EMFILE, unix.ENOBUFS, unix.EPERM, unix.EAFNOSUPPORT, unix.ENOSYS, unix.EDOM} {
		n := NewNetwork(t, small)
		for _, pod := range []string{"with no state", "with state"} {
			reply, err := ParseReply(Denying(n.Call(Add, pod, nil).Command(), unix.SYS_SOCKET, errno))
			Must(t, err)
			Equal(t, fmt.Sprint(errno, ", ", pod, ": ", reply.Stdout), reply.Code, 0)
			n.Add(t, "after "+pod, nil)
		}
		metrics := t.TempDir() + "/metrics"
		Contains(t, Run(t, n.Collector("check", "--no-runtime")).Stdout, "[cannot-ask]", errno.Error())
		Contains(t, Run(t, n.Collector("status", "--no-runtime")).Stdout, "failed looks: 2 ADDs")
		Run(t, n.Collector("--no-runtime", "--metrics-file", metrics))
		text, err := os.ReadFile(metrics)
		Must(t, err)
		Contains(t, string(text), `ipam_gc_failed_looks_total{data_dir="`+n.DataDir+`",network="net"} 2`)
	}
}

// One failure hides nothing, because the question is asked again.
func TestQuestionThatFailsIsAskedAgain(t *testing.T) {
	n := NewNetwork(t, small+noCool)
	n.Add(t, "first", nil)
	NewNetNS(t).Plug("10.0.0.3")
	failed := false
	added := TraceLooks(t, n.Call(Add, "new", nil).Command(), func(s Step) Fault {
		if s.Call != "recvmmsg" || failed {
			return Fault{}
		}
		failed = true
		return Fault{Errno: unix.ENOBUFS}
	})
	Equal(t, "a call failed", failed, true)
	Contains(t, added.String(), "exit 0", "10.0.0.4/")
}

var lookErrors = []unix.Errno{unix.EIO, unix.ENOENT, unix.EINVAL, unix.EACCES, unix.ENOMEM, unix.EAGAIN, unix.ENODEV, unix.EDOM}

// garbler flips a few bytes, or cuts the reply short.
func garbler(seed int) func([]byte) []byte {
	return func(data []byte) []byte {
		rng := rand.New(rand.NewPCG(uint64(seed), 24))
		if rng.IntN(3) == 0 {
			return data[:rng.IntN(len(data))]
		}
		for range 4 {
			data[rng.IntN(min(len(data), 16<<rng.IntN(8)))] = byte(rng.Uint32())
		}
		return data
	}
}

// faultyADD makes ADDs that walk /proc, look, heal and look again. .2 has a file. .3 has only the record of a live
// sandbox that hides its address. .4 is on an interface that a pod has made, so it is given if the range has it.
type faultyADD struct {
	t      *testing.T
	n      Network
	backup string
	netns  *NetNS
}

func newFaultyADD(t *testing.T) faultyADD {
	t.Helper()
	RemoveBridgesAfter(t)
	n := NewNetwork(t, small+noCool).WithTop(`"type":"bridge","bridge":"steps0"`)
	f, withFile, hiding := faultyADD{t, n, t.TempDir(), NewNetNS(t)}, NewNetNS(t), NewNetNS(t)
	n.Using(Bridge).Add(t, "with a file", withFile)
	n.Using(Bridge).Add(t, "hiding", hiding)
	hiding.Flush("eth0")
	withFile.Make(&netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "own0"}}, "10.0.0.4")
	f.netns.Plug()
	Must(t, os.Remove(n.Dir()+"/10.0.0.3"))
	copyTree(t, n.DataDir, f.backup)
	return f
}

// try makes the ADD on a range that ends at last. The pod must get .4 if it can, and otherwise nothing.
func (f faultyADD) try(what, last string, decide func(Step) Fault) {
	t, n := f.t, f.n.With(f.n.IPAM+`,"rangeEnd":"`+last+`"`)
	t.Helper()
	Must(t, errors.Join(os.RemoveAll(n.Dir()), os.RemoveAll(n.SideDir())))
	copyTree(t, f.backup, n.DataDir)
	out, want := TraceLooks(t, n.Call(Add, "new", f.netns).Command(), decide), "exit 1, 10.0.0.2"
	if last == "10.0.0.4" {
		want = "exit 0, 10.0.0.2 10.0.0.4"
	}
	Equal(t, what+": "+out.String(), fmt.Sprint("exit ", out.Status, ", ", n.Reserved(t)), want)
	Equal(t, what+": the owner of .2", n.Files(t)["10.0.0.2"], Owned("with a file"))
}

// Each step meets two of the errors, and under make soak all of them.
func TestEachStepOfALookFails(t *testing.T) {
	f := newFaultyADD(t)
	for i, last := range []string{"10.0.0.4", "10.0.0.3"} {
		var steps []Step
		f.try("no fault", last, func(s Step) Fault { steps = append(steps, s); return Fault{} })
		Equal(t, fmt.Sprint(len(steps), " steps are many"), len(steps) > 100, true)
		t.Log(len(steps), " steps")
		for round := range min(Scale(1), len(lookErrors)) {
			for _, step := range steps {
				faults := []Fault{{Errno: lookErrors[(step.N+round+i)%len(lookErrors)]}}
				if step.Call == "read" || step.Call == "recvmmsg" {
					faults = append(faults, Fault{Garble: garbler(1000*(2*round+i) + step.N)})
				}
				for _, fault := range faults {
					f.try(fmt.Sprint(step, " ", fault.Errno, " in round ", round), last, func(s Step) Fault {
						if s.N == step.N {
							return fault
						}
						return Fault{}
					})
				}
			}
		}
	}
}

func failingSteps(errno unix.Errno, chosen func(Step) bool) func(Step) Fault {
	return func(s Step) Fault {
		if chosen(s) {
			return Fault{Errno: errno}
		}
		return Fault{}
	}
}

var sources = map[string]func(Step) bool{
	"netlink":           func(s Step) bool { return s.Path == NetlinkPath },
	"netlink's replies": func(s Step) bool { return s.Call == "recvmmsg" },
	"/proc":             func(s Step) bool { return s.Path != NetlinkPath },
}

func TestPodStartsWhileLooksAlwaysFail(t *testing.T) {
	f := newFaultyADD(t)
	for _, errno := range lookErrors {
		f.try(fmt.Sprint("everything: ", errno), "10.0.0.4", failingSteps(errno, func(Step) bool { return true }))
		for source, isOf := range sources {
			f.try(fmt.Sprint(source, ": ", errno), "10.0.0.4", failingSteps(errno, isOf))
		}
	}
}

func TestLiveRecordWhileOneSourceAlwaysFails(t *testing.T) {
	f := newFaultyADD(t)
	for _, errno := range lookErrors {
		for source, isOf := range sources {
			f.try(fmt.Sprint(source, ": ", errno), "10.0.0.3", failingSteps(errno, isOf))
		}
	}
}

// Any user can give a link hundreds of other names, and the kernel's message about it then passes 32 KiB.
func TestLinkWithAHugeMessage(t *testing.T) {
	addNames := func(name string) error {
		device := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: name}}
		err := netlink.LinkAdd(device)
		for i := 0; i < 400 && err == nil; i++ {
			err = netlink.LinkAddAltName(device, fmt.Sprintf("%0127d", i))
		}
		return err
	}
	for where, arrange := range map[string]func(*testing.T){
		"in a user's netns": func(t *testing.T) { NewNetNS(t).Do(func() error { return addNames("named0") }) },
		"on the host": func(t *testing.T) {
			Must(t, addNames("named0"))
			t.Cleanup(func() { Must(t, netlink.LinkDel(&netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "named0"}})) })
		},
	} {
		t.Run(where, func(t *testing.T) {
			arrange(t)
			n := NewNetwork(t, single+noCool)
			addDead(t, n, "healed by ADD")
			addDead(t, n, "collected")
			collectorKeeps(t, n, "leaked/released")
			Contains(t, Run(t, n.Collector("status", "--no-runtime", "--network=net", "-o", "json")).Stdout, `"failedLooks": 0`)
		})
	}
}

// The netns of a macvlan pod cannot be listed from inside. That says nothing of another pod's leak.
func TestTroubleInOneNetNSKeepsNoOtherLeak(t *testing.T) {
	n, troubled := NewNetwork(t, small+noCool), NewNetNS(t)
	addDead(t, n, "dead")
	troubled.PlugMacvlan(n.Add(t, "troubled", troubled))
	inside := func(s Step) Fault {
		ours, _ := os.Readlink("/proc/thread-self/ns/net")
		if theirs, _ := os.Readlink(fmt.Sprint("/proc/", s.PID, "/ns/net")); s.Call == "socket" && theirs != ours {
			return Fault{Errno: unix.ENOBUFS}
		}
		return Fault{}
	}
	Contains(t, TraceLooks(t, n.Collector("check", "--no-runtime"), inside).Stdout, "a netns cannot be seen whole", "no buffer space")
	out := TraceLooks(t, n.Collector("--no-runtime", "--grace=0s"), inside)
	Equal(t, out.String(), fmt.Sprint(out.Status, " ", n.Reserved(t)), "0 10.0.0.3")
}

// The look cannot list the processes. It can still open the pod's netns by its pin, and that is proof.
func TestProofFromALookThatFailedInPart(t *testing.T) {
	for name, isBroken := range map[string]func(Step) bool{
		"the walk":       func(s Step) bool { return strings.HasSuffix(s.Path, "/task") },
		"the first look": func(s Step) bool { return strings.HasPrefix(s.Call, "readlink") },
	} {
		n, running := NewNetwork(t, single+noCool).WithTop(mainPlugins("")[Macvlan]), NewNetNS(t)
		n.Using(Macvlan).Add(t, "running", running)
		Must(t, os.RemoveAll(n.DataDir))
		out := TraceLooks(t, n.Call(Add, "new", NewNetNS(t)).Command(), failingSteps(unix.EIO, isBroken))
		Contains(t, name+": "+out.String(), "exit 1", "1 in use with no file")
		running.Destroy()
	}
}

// Linux before 5.0 answers for no other netns.
func TestHostsAddressOnAKernelThatCannotBeAsked(t *testing.T) {
	n := NewNetwork(t, single+noCool)
	Must(t, PutOn(HostInterface(t, "own0"), "10.0.0.2"))
	reply, err := ParseReply(Denying(n.Call(Add, "new", nil).Command(), unix.SYS_SETSOCKOPT, unix.ENOPROTOOPT))
	Must(t, err)
	Contains(t, reply.Details, "in the host's netns")
}
