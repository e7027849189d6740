package agent

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/gc/internal/swap"
	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
)

// The variables that the agent's pod sets.
const (
	// OnHostVariable makes every command but the agent itself run in the host's mounts.
	OnHostVariable = "IPAM_GC_ON_HOST"
	// flagsVariable has flags for all those commands, such as --data-dir.
	flagsVariable = "IPAM_GC_FLAGS"
	// nodeVariable is the Node's name, and namespaceVariable the pod's namespace.
	nodeVariable, namespaceVariable = "IPAM_GC_NODE", "IPAM_GC_NAMESPACE"
	// modeVariable is the mode of the pod's agent.
	modeVariable = "IPAM_GC_MODE"
)

const (
	hostMounts = "/proc/1/ns/mnt"
	// hostPath is for the CNI plugins of a teardown, which run iptables.
	hostPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
)

// NodeName returns the name that Kubernetes has for this node, or else the host's.
func NodeName() string {
	host, _ := os.Hostname()
	return cmp.Or(os.Getenv(nodeVariable), host)
}

// Pod returns the node and the namespace of the agent's pod, if this process is in one.
func Pod() (node, namespace string) { return os.Getenv(nodeVariable), os.Getenv(namespaceVariable) }

// ModeOfPod returns the mode of the agent in whose pod this process is, or "".
func ModeOfPod() nodestate.Mode { return nodestate.Mode(os.Getenv(modeVariable)) }

// CheckPod names the settings that this pod lacks.
func CheckPod() error {
	var missing []string
	var caps [2]unix.CapUserData
	const needed = 1<<unix.CAP_SYS_ADMIN | 1<<unix.CAP_SYS_PTRACE | 1<<unix.CAP_SYS_CHROOT | 1<<unix.CAP_NET_ADMIN
	privileged := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0]) == nil &&
		caps[0].Effective&needed == needed
	// Without hostPID, process 1 is ourselves, or the pause process of a pod that shares its PIDs.
	name, _ := os.ReadFile("/proc/1/comm")
	if first := strings.TrimSpace(string(name)); os.Getpid() == 1 || first == "pause" || first == "ipam-gc" {
		missing = append(missing, "hostPID: true")
	} else if _, err := os.Readlink(hostMounts); err != nil {
		privileged = false
	}
	if len(missing) == 0 && !kernel.InNetNSOfInit() {
		missing = append(missing, "hostNetwork: true")
	}
	if !privileged {
		missing = append(missing, "securityContext.privileged: true")
	}
	if len(missing) > 0 {
		return fmt.Errorf("cannot work in the host's namespaces; the pod needs %s", strings.Join(missing, " and "))
	}
	return nil
}

// ExecOnHost runs this program again in the mount namespace of process 1, and returns
// only if it cannot. The image's files are out of sight there, so this program and
// ipam-local are passed as open descriptors.
func ExecOnHost(args []string) error {
	if err := CheckPod(); err != nil {
		return err
	}
	env := slices.DeleteFunc(os.Environ(),
		func(v string) bool { return strings.HasPrefix(v, OnHostVariable+"=") || strings.HasPrefix(v, "PATH=") })
	env = append(env, "PATH="+hostPath)
	self, _ := os.Executable()
	if plugin, err := unix.Open(filepath.Join(filepath.Dir(self), "ipam-local"), unix.O_RDONLY, 0); err == nil {
		env = append(env, swap.SourceVariable+"=/proc/self/fd/"+strconv.Itoa(plugin))
	}
	program, err := unix.Open("/proc/self/exe", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	mounts, mountsErr := unix.Open(hostMounts, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err := errors.Join(err, mountsErr); err != nil {
		return fmt.Errorf("open this program and %s: %w", hostMounts, err)
	}
	// Only a thread that shares its directories with no other can change mounts, and
	// exec then makes that thread the whole process.
	runtime.LockOSThread()
	if err = unix.Unshare(unix.CLONE_FS); err == nil {
		err = unix.Setns(mounts, unix.CLONE_NEWNS)
	}
	if err != nil {
		return fmt.Errorf("enter the host's mounts; the pod needs securityContext.privileged: true: %w", err)
	}
	return syscall.Exec("/proc/self/fd/"+strconv.Itoa(program),
		slices.Concat([]string{"ipam-gc"}, strings.Fields(os.Getenv(flagsVariable)), args), env)
}
