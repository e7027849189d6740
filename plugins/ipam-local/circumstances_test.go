package main_test

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	. "github.com/ipamlocal/ipam-local/testbed"
)

// scene is one plugin's network in some circumstance, and how a call is made there.
type scene struct {
	Network
	// netns is that of the calls. run makes one.
	netns string
	run   func(*exec.Cmd) ([]byte, error)
}

// inShell makes each call from a script in new namespaces.
func inShell(flags, script string) func(*testing.T, *scene) {
	return func(_ *testing.T, s *scene) {
		s.run = func(call *exec.Cmd) ([]byte, error) {
			cmd := exec.Command("unshare", append(strings.Fields(flags), "sh", "-c", script+`; exec "$0"`, call.Path)...)
			cmd.Env, cmd.Stdin = call.Env, call.Stdin
			return cmd.Output()
		}
	}
}

func denying(call uint32, errno unix.Errno) func(*testing.T, *scene) {
	return func(_ *testing.T, s *scene) {
		s.run = func(cmd *exec.Cmd) ([]byte, error) { return Denying(cmd, call, errno) }
	}
}

func onDisk(options string) func(*testing.T, *scene) {
	return func(t *testing.T, s *scene) { s.DataDir = Tmpfs(t, options) }
}

// The names of those in which ours gives fewer addresses are the rows of "Exceptions" in docs/migrating.md.
var circumstances = map[string]func(*testing.T, *scene){
	"a disk of few blocks":   onDisk("size=48k"),
	"a disk of few inodes":   onDisk("nr_inodes=14"),
	"a disk with room for 1": onDisk("size=8k"),
	"a full disk": func(t *testing.T, s *scene) {
		s.DataDir = Tmpfs(t, "size=64k")
		exhaust(t, s.DataDir, make([]byte, 4096))
	},
	"a disk that another network's side state has filled": func(t *testing.T, s *scene) {
		s.DataDir = Tmpfs(t, "nr_inodes=20")
		other := s.Network
		other.Name = "other"
		for i := range 4 {
			other.Add(t, fmt.Sprint("other", i), nil)
		}
	},
	"a read-only disk":                   onDisk("ro"),
	"a user namespace":                   inShell("--user --map-root-user", ":"),
	"a user namespace with its netns":    inShell("--user --map-root-user --net", ":"),
	"no /proc":                           inShell("--mount", "mount -t tmpfs none /proc"),
	"a masked /proc":                     inShell("--mount", "mount -t tmpfs none /proc/sys; mount -t tmpfs none /proc/1"),
	"the /proc of another PID namespace": inShell("--pid --fork", ":"),
	"netlink denied":                     denying(unix.SYS_SOCKET, unix.EPERM),
	"netlink absent":                     denying(unix.SYS_SOCKET, unix.EAFNOSUPPORT),
	"netlink out of memory":              denying(unix.SYS_SOCKET, unix.ENOBUFS),
	"setns denied":                       denying(unix.SYS_SETNS, unix.EPERM),
	"a netns path that is missing":       func(_ *testing.T, s *scene) { s.netns = "/run/netns/missing" },
	"a broken defaults file":             func(t *testing.T, _ *scene) { NodeDefaults(t, `{"cooldown": "1h",`) },
	"thousands of namespaces": func(t *testing.T, _ *scene) {
		all := make([]*NetNS, 2000)
		for i := range all {
			all[i] = NewNetNS(t)
			all[i].Plug()
		}
		t.Cleanup(func() { DestroyAll(all) })
	},
	"a sandbox with 30,000 addresses": func(t *testing.T, _ *scene) {
		ns := NewNetNS(t)
		ns.Plug()
		ns.Do(func() (err error) {
			for i := 0; i < 30_000 && err == nil; i++ { // one interface takes them ever more slowly
				device := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: fmt.Sprint("many", i/300), Index: 100 + i/300}}
				if i%300 == 0 {
					err = netlink.LinkAdd(device)
				}
				addr := &net.IPNet{IP: net.IPv4(10, 99, byte(i>>8), byte(i)).To4(), Mask: net.CIDRMask(32, 32)}
				err = errors.Join(err, netlink.AddrAdd(device, &netlink.Addr{IPNet: addr}))
			}
			return err
		})
	},

	"Only cooling addresses are left": func(t *testing.T, s *scene) {
		s.IPAM = small
		s.Add(t, "gone", nil)
		s.Del(t, "gone")
	},
	"A live sandbox has an address that has no file": func(t *testing.T, s *scene) {
		s.IPAM = small + noCool
		Must(t, os.Remove(filepath.Join(s.Dir(), s.Add(t, "starting", NewNetNS(t)))))
	},
	"The config has a wrong value for a key that host-local lacks": func(_ *testing.T, s *scene) { s.IPAM += `,"sticky":"soon"` },
}

func documentedExceptions(t *testing.T) (names []string) {
	t.Helper()
	page, err := os.ReadFile(Root() + "/docs/migrating.md")
	Must(t, err)
	_, section, _ := strings.Cut(string(page), "\n## Exceptions\n")
	section, _, _ = strings.Cut(section, "\n## ")
	for _, row := range regexp.MustCompile(`(?m)^\| \*\*(.*?)\*\*`).FindAllStringSubmatch(section, -1) {
		names = append(names, row[1])
	}
	return names
}

func TestNeverWorseThanHostLocal(t *testing.T) {
	exceptions := documentedExceptions(t)
	for _, name := range exceptions {
		Equal(t, "there is a test of "+name, circumstances[name] != nil, true)
	}
	for name, arrange := range circumstances {
		granted := map[Binary]int{}
		for _, plugin := range []Binary{HostLocal, Plugin} {
			t.Run(name+"/"+string(plugin), func(t *testing.T) {
				s := &scene{Network{Binary: plugin, Name: "net", Version: "1.0.0", DataDir: t.TempDir(), IPAM: `"subnet":"10.0.0.0/28"` + noCool},
					NewNetNS(t).Path, (*exec.Cmd).Output}
				arrange(t, s)
				granted[plugin] = s.fill(t)
			})
		}
		t.Log(name, ": ", granted)
		Equal(t, name+": ours gives fewer", granted[Plugin] < granted[HostLocal], slices.Contains(exceptions, name))
	}
}

// fill counts the ADDs that succeed, and checks that the DEL of each does too.
func (s *scene) fill(t *testing.T) (granted int) {
	t.Helper()
	call := func(verb Verb, pod int) Reply {
		c := s.Call(verb, fmt.Sprint("pod", pod), nil)
		c.NetNS = s.netns
		reply, err := ParseReply(s.run(c.Command()))
		if err != nil && s.Binary == HostLocal { // with no /proc, it prints a result and then an error
			return Reply{Code: 999}
		}
		Must(t, err)
		return reply
	}
	for call(Add, granted).Code == 0 {
		granted++
	}
	for pod := range granted {
		if reply := call(Del, pod); s.Binary == Plugin {
			Equal(t, "the DEL's answer", reply.Stdout, "")
		}
	}
	return granted
}

func TestHistoryLeavesRoomOnASmallDisk(t *testing.T) {
	n := Network{Binary: Plugin, Name: "net", Version: "1.0.0", DataDir: Tmpfs(t, "size=256k"), IPAM: `"subnet":"10.0.0.0/24"` + noCool}
	for i := range 1000 {
		n.Add(t, fmt.Sprint("job", i), nil)
		n.Del(t, fmt.Sprint("job", i))
	}
	for i := range 20 {
		n.Add(t, fmt.Sprint("pod", i), nil)
	}
	Contains(t, Run(t, n.Collector("history", "default/job999")).Stdout, "DEL")
}
