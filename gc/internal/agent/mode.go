package agent

import (
	"context"
	"errors"

	"github.com/ipamlocal/ipam-local/gc/internal/metrics"
	"github.com/ipamlocal/ipam-local/gc/internal/swap"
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

// Outcome is what one run tells the agent.
type Outcome struct {
	metrics.Run
	Plugin swap.Status
	// Drifted is whether the run found that something had put stock back.
	Drifted bool
	// PluginFailed is whether the plugin could not be enabled or disabled.
	PluginFailed bool
}

// SettlePlugin makes the plugin what the mode asks for, and says what it did. In
// another mode than Replace it undoes only an agent's work, never an admin's.
func (o *Outcome) SettlePlugin(ctx context.Context, mode Mode, binDirs []string) (done string, err error) {
	dir, changed := swap.Choose(binDirs), false
	o.Plugin = swap.Inspect(ctx, binDirs)
	o.Drifted = o.Plugin.Drifted()
	switch {
	case mode == Replace:
		var source string
		if source, err = swap.FindSource(binDirs); err == nil {
			changed, err = dir.Enable(ctx, source, true)
		}
		done = "put ipam-local in place as " + o.Plugin.HostLocal.Path
	case o.Plugin.ByAgent:
		changed, err = dir.Disable(ctx)
		done = "put stock back as " + o.Plugin.HostLocal.Path
	}
	if o.PluginFailed = err != nil; !changed {
		return "", err
	}
	o.Plugin = swap.Inspect(ctx, binDirs)
	return done, err
}
