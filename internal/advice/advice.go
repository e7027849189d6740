// Package advice turns a step that an admin can take into a command that works as printed.
package advice

import (
	"cmp"
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/internal/engine"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/store"
)

// Reader is whoever will type a command.
type Reader struct {
	// Flags say where things are, so that the command finds what this run found. Each is one word for the shell.
	Flags []string
}

// Command returns the ipam-gc command of these words, which the caller has quoted.
func (r Reader) Command(words ...string) string {
	return strings.Join(slices.Concat([]string{"ipam-gc"}, words, r.Flags), " ")
}

// AddToReasons ends each finding's reason with its advice.
func (r Reader) AddToReasons(report *engine.Report) {
	for n, f := range report.Findings() {
		if f.Advice.Kind != engine.NoAdvice {
			f.Reason += "; " + r.word(n.Store.Network(), f)
		}
	}
}

func (r Reader) word(network store.Network, f *engine.Finding) string {
	addr, name := cmp.Or(f.Advice.About, f).Addr.String(), ident.ShellWord(string(network))
	switch f.Advice.Kind {
	case engine.ReleaseIfUnneeded:
		return "if it is not needed, run: " + r.Command("release", addr, "--network", name)
	case engine.ReleaseIfGone:
		return "if its container is gone, run: " + r.Command("release", addr, "--network", name)
	case engine.NameNetwork:
		return "if it is, run: " + r.Command("--network", name)
	case engine.NameNetworkWithoutRuntime:
		r.Flags = slices.DeleteFunc(slices.Clone(r.Flags), func(flag string) bool {
			return strings.Contains(flag, "-runtime") && !strings.Contains(flag, "-dir=")
		})
		return "if this host's containers are all visible from here, run: " + r.Command("--network", name, "--no-runtime")
	case engine.TearDownByHand:
		return "--teardown-orphans cannot reach " + addr + " through libcni's cache, so run: " +
			r.Command("release --teardown", addr)
	case engine.TearDownWithoutDEL:
		return "to remove it without its DEL, run: " + r.Command("release --teardown", addr)
	case engine.DeleteOtherPod:
		return "--teardown-orphans leaves it, as another sandbox uses its address " + addr + "; delete that pod first"
	default:
		return "--teardown-orphans removes it"
	}
}
