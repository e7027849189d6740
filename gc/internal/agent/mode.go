package agent

import (
	"context"
	"errors"
	"strings"

	"github.com/ipamlocal/ipam-local/gc/internal/metrics"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/gc/internal/swap"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
)

// Mode is how much the agent changes on the node. It is the value of a flag.
type Mode string

// The modes. Each does what the one before it does, and more.
const (
	Observe Mode = "observe"
	Collect Mode = "collect"
	Replace Mode = "replace"
)

func (m *Mode) String() string { return string(*m) }

// Type names the flag's value in the help.
func (*Mode) Type() string { return "mode" }

// Set reads the flag.
func (m *Mode) Set(value string) error {
	if *m = Mode(value); *m != Observe && *m != Collect && *m != Replace {
		return errors.New("want observe, collect or replace")
	}
	return nil
}

// Wish is what the agent's flags ask of the node.
type Wish struct {
	Mode Mode
	// Defaults is the text of the node's defaults file in Replace, or "".
	Defaults string
	// Leaving is for the last agent before an uninstall. It puts stock back, unless the node's config needs ours.
	Leaving bool
}

// Findings is what a run, or a probe between runs, has seen.
type Findings struct {
	Watched            []Watched
	Problems, Warnings []nodestate.Problem
}

// Outcome is what one run tells the agent.
type Outcome struct {
	metrics.Run
	Findings
	Plugin swap.Status
	// Drifted is whether the run found that something had put stock back.
	Drifted bool
	// PluginFailure says why the plugin or its defaults could not be set up or taken out.
	PluginFailure string
	// Kept says why a Leaving agent has not put stock back.
	Kept string
}

// Settle makes the plugin and its defaults what the wish asks for, and says what it did. In
// another mode than Replace it undoes only an agent's work, never an admin's.
func (o *Outcome) Settle(ctx context.Context, wish Wish, n *node.Node) (done []string, err error) {
	o.Plugin = n.Plugins.Inspect(ctx)
	o.Drifted = o.Plugin.Drifted()
	step := func(what string, do func() (bool, error)) {
		if err == nil {
			var changed bool
			if changed, err = do(); changed {
				done = append(done, what)
			}
		}
	}
	if wish.Leaving {
		o.Kept = whyOursIsNeeded(n, o.Plugin)
	}
	switch path := o.Plugin.HostLocal.Path; {
	case o.Kept != "":
	case wish.Mode == Replace && !wish.Leaving:
		step("put ipam-local in place as "+path, func() (bool, error) {
			source, err := swap.FindSource(n.Plugins.Runtime)
			if err != nil {
				return false, err
			}
			return n.Plugins.Enable(ctx, source, trial(n, path))
		})
		step("brought "+netconf.DefaultsFile+" up to date", func() (bool, error) { return keepDefaults(wish.Defaults) })
	default:
		if o.Plugin.ByAgent {
			step("put stock back as "+path, func() (bool, error) { return n.Plugins.Disable(ctx) })
		}
		step("took away "+netconf.DefaultsFile, func() (bool, error) { return keepDefaults("") })
	}
	if err != nil {
		o.PluginFailure = strings.ReplaceAll(err.Error(), "\n", "; ")
	}
	if len(done) > 0 {
		o.Plugin = n.Plugins.Inspect(ctx)
	}
	return done, err
}

// whyOursIsNeeded names a config under which stock host-local would start no pod, or hand out other addresses.
func whyOursIsNeeded(n *node.Node, plugin swap.Status) string {
	for _, c := range n.Configs {
		if keys := c.OurKeysInUse(); c.Ours {
			return c.File + " names the type ipam-local"
		} else if len(keys) > 0 && plugin.HostLocal.Kind == swap.Ours {
			return c.File + " has " + strings.Join(keys, ", ") + ", which stock host-local does not know"
		}
	}
	return ""
}
