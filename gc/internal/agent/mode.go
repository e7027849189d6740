package agent

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/gc/internal/rehearsal"
	"github.com/ipamlocal/ipam-local/gc/internal/swap"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/store/leasedir"
)

// ModeFlag is the value of --mode.
type ModeFlag struct{ *nodestate.Mode }

func (m ModeFlag) String() string { return string(*m.Mode) }

// Type names the flag's value in the help.
func (ModeFlag) Type() string { return "mode" }

// Set reads the flag.
func (m ModeFlag) Set(value string) error {
	*m.Mode = nodestate.Mode(value)
	if !slices.Contains([]nodestate.Mode{nodestate.Observe, nodestate.Collect, nodestate.Replace, nodestate.Leave}, *m.Mode) {
		return errors.New("want observe, collect or replace, or leave before an uninstall")
	}
	return nil
}

// ChangesNoReservation reports whether an agent in this mode only looks at the files.
func ChangesNoReservation(mode nodestate.Mode) bool {
	return mode == nodestate.Observe || mode == nodestate.Leave
}

// Wish is what the agent's flags ask of the node.
type Wish struct {
	Mode nodestate.Mode
	// Defaults is the text of the node's defaults file in Replace, or "".
	Defaults string
	// SharedRanges makes the node ready for configs that name one.
	SharedRanges bool
}

// setUpPlugin makes the plugin and its defaults what the wish asks for, and says what it did. In
// another mode than Replace it undoes only an agent's work, never an admin's.
func (o *Outcome) setUpPlugin(ctx context.Context, wish Wish, n *node.Node, memory rehearsal.Memory) (done []string, err error) {
	o.Plugin = n.Plugins.Inspect(ctx)
	o.Drifted = o.Plugin.Drifted()
	step := func(what string, do func() (bool, error)) {
		if err == nil {
			var changed bool
			changed, err = do()
			if changed {
				done = append(done, what)
			}
		}
	}
	if wish.Mode == nodestate.Leave {
		o.Kept = whyOursIsNeeded(n, o.Plugin)
	}
	switch path := o.Plugin.HostLocal.Path; {
	case o.Kept != "":
	case wish.Mode == nodestate.Replace:
		step("put ipam-local in place as "+path, func() (bool, error) {
			source, err := swap.FindSource(n.Plugins.Runtime)
			if err != nil {
				return false, err
			}
			return n.Plugins.Enable(ctx, source, trial(n, memory))
		})
		step("brought "+netconf.DefaultsFile+" up to date", func() (bool, error) { return keepDefaults(wish.Defaults) })
	default:
		if o.Plugin.ByAgent {
			step("put host-local back as "+path, func() (bool, error) { return n.Plugins.Disable(ctx) })
		}
		step("took away "+netconf.DefaultsFile, func() (bool, error) { return keepDefaults("") })
	}
	if wish.SharedRanges && !ChangesNoReservation(wish.Mode) {
		step("installed ipam-local under that name", func() (bool, error) { return prepareSharedRanges(ctx, n) })
	}
	if wish.Mode == nodestate.Leave && o.Kept == "" {
		step("took away the plugin named ipam-local", func() (bool, error) { return n.Plugins.Withdraw(ctx) })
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
func whyOursIsNeeded(n *node.Node, plugin output.Installed) string {
	if ranges, _ := leasedir.Default.Ranges(); len(ranges) > 0 {
		return "it still knows the IPAMRange " + string(ranges[0])
	}
	for _, c := range n.Configs {
		if c.Ours {
			return c.File + " names the type ipam-local"
		}
		if keys := c.OurKeysInUse(); len(keys) > 0 && plugin.HostLocal.Kind == output.IPAMLocal {
			return c.File + " has " + strings.Join(keys, ", ") + ", which host-local does not know"
		}
	}
	return ""
}
