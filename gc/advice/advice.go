// Package advice turns a step that an admin can take into a command that works as printed.
package advice

import (
	"cmp"
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/store"
)

// Reader is whoever will type a command.
type Reader struct {
	// Flags say where things are, so that the command finds what this run found. Each is one word for the shell.
	Flags []string
	// Node is set if the reader has no shell there, only kubectl. Namespace is then that of the agents.
	Node, Namespace string
}

// DefaultNamespace is where kubectl ipam looks for the agents unless it is told.
const DefaultNamespace = "kube-system"

// Command returns the ipam-gc command of these words, which the caller has quoted.
func (r Reader) Command(words ...string) string {
	if r.Node == "" {
		return strings.Join(slices.Concat([]string{"ipam-gc"}, words, r.Flags), " ")
	}
	// The agent's pod knows where things are.
	if len(words) == 0 || strings.HasPrefix(words[0], "-") {
		words = append([]string{"collect"}, words...)
	}
	where := []string{"--node", ident.ShellWord(r.Node)}
	if r.Namespace != "" && r.Namespace != DefaultNamespace {
		where = append(where, "-n", ident.ShellWord(r.Namespace))
	}
	return strings.Join(slices.Concat([]string{"kubectl ipam"}, words, where), " ")
}

// Step is a program and its arguments, to be run on the node.
type Step []string

// Self is the program of a Step that ipam-gc itself takes.
const Self = "ipam-gc"

// Step returns the one that runs ipam-gc with these arguments.
func (Reader) Step(args ...string) Step { return append(Step{Self}, args...) }

// Steps returns the command that takes the steps, which mend a problem with this code.
func (r Reader) Steps(code string, steps ...Step) string {
	var commands []string
	for _, step := range steps {
		words := make([]string, len(step))
		for i, word := range step {
			words[i] = ident.ShellWord(word)
		}
		switch {
		case r.Node != "" && (step[0] != Self || slices.Contains(step, "plugin")):
			return r.Command("mend", code)
		case step[0] == Self:
			commands = append(commands, r.Command(words[1:]...))
		default:
			commands = append(commands, strings.Join(words, " "))
		}
	}
	return strings.Join(commands, " && ")
}

// NewSandbox returns the command after which a pod of Kubernetes starts again, with a new ADD.
func (r Reader) NewSandbox(id ident.ContainerID, pod ident.Pod) string {
	if r.Node == "" {
		return "crictl stopp " + ident.ShellWord(string(id))
	}
	return "kubectl delete pod -n " + ident.ShellWord(pod.Namespace) + " " + ident.ShellWord(pod.Name)
}

// ReleaseMachine is the advice on another machine's reservations. A disk that was cloned from it has them too.
func (r Reader) ReleaseMachine(hostname string) string {
	return "if that machine no longer uses this directory, run: " + r.Command("release --machine", ident.ShellWord(hostname))
}

// AddToReasons ends each finding's reason with its advice.
func (r Reader) AddToReasons(report *gc.Report) {
	for n, f := range report.Findings() {
		if f.Advice.Kind != gc.NoAdvice {
			f.Reason += "; " + r.word(n.Store.Network(), f)
		}
	}
}

func (r Reader) word(network store.Network, f *gc.Finding) string {
	addr, name := cmp.Or(f.Advice.About, f).Addr.String(), ident.ShellWord(string(network))
	switch f.Advice.Kind {
	case gc.ReleaseIfUnneeded:
		return "if it is not needed, run: " + r.Command("release", addr, "--network", name)
	case gc.ReleaseIfGone:
		return "if its container is gone, run: " + r.Command("release", addr, "--network", name)
	case gc.ReleaseMachine:
		return r.ReleaseMachine(f.Record.NetNS.Machine.Hostname)
	case gc.ReleaseWithoutDEL:
		return "to free it and leave the rule, run: " + r.Command("release --force", addr, "--network", name)
	case gc.NameNetwork:
		return "if it is, run: " + r.Command("--network", name)
	case gc.NameNetworkWithoutRuntime:
		r.Flags = slices.DeleteFunc(slices.Clone(r.Flags), func(flag string) bool {
			return strings.Contains(flag, "-runtime") && !strings.Contains(flag, "-dir=")
		})
		return "if this host's containers are all visible from here, run: " + r.Command("--network", name,
			"--no-runtime")
	case gc.TearDownByHand:
		return "--teardown-orphans cannot reach " + addr + " through libcni's cache, so run: " +
			r.Command("release --teardown", addr)
	case gc.TearDownWithoutDEL:
		return "to remove it without its DEL, run: " + r.Command("release --teardown", addr)
	case gc.DeleteOtherPod:
		return "--teardown-orphans leaves it, as another sandbox uses its address " + addr + "; delete that pod first"
	default:
		return "--teardown-orphans removes it"
	}
}
