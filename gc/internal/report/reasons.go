package report

import (
	"cmp"
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/advice"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/store"
)

// AddAdvice ends each finding's reason with its advice.
func AddAdvice(report *gc.Report, r advice.Reader) {
	for n, f := range report.Findings() {
		if f.Advice.Kind != gc.NoAdvice {
			f.Reason += "; " + adviceOn(r, n.Store.Network(), f)
		}
	}
}

func adviceOn(r advice.Reader, network store.Network, f *gc.Finding) string {
	addr := cmp.Or(f.Advice.About, f).Addr.String()
	name := ident.ShellWord(string(network))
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
