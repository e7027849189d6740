// Package advice turns a step that an admin can take into a command that works as printed.
package advice

import (
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/internal/ident"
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

// Own returns the step that runs ipam-gc with these arguments.
func Own(args ...string) Step { return append(Step{Self}, args...) }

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
