package agent

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/gc/internal/rehearsal"
	"github.com/ipamlocal/ipam-local/gc/internal/swap"
	"github.com/ipamlocal/ipam-local/internal/textfile"
)

// sampleConfig is tried too, since a node may have no config yet, and a broken build must not wait for one.
const sampleConfig = `{"cniVersion":"1.0.0","name":"trial","type":"sample","ipam":{"type":"host-local","subnet":"192.0.2.0/24"}}`

// trial returns what rehearses each of the node's configs with a new plugin in host-local's place.
// A config that fails with the present plugin too proves nothing.
func trial(n *node.Node, memory rehearsal.Memory) swap.Trial {
	return func(ctx context.Context, plugin string) error {
		present := rehearsal.Stage{BinDirs: n.Plugins.All(), Memory: memory}
		planned := present
		planned.HostLocal = plugin

		sample, err := planned.Script("sample.conf", []byte(sampleConfig), n.SetsOf)
		if err != nil {
			return err
		}
		if outcome := planned.Run(ctx, sample); !outcome.Worked() {
			return errors.New("in a rehearsal of a sample config: " + outcome.Failure + outcome.Obstacle)
		}
		for _, file := range n.ConfFiles {
			script, err := planned.Script(file.Path, textfile.Normalise(file.Raw), n.SetsOf)
			if err != nil || !slices.Contains(script.Types(), "host-local") {
				continue
			}
			script.Second = rehearsal.NoSecondPod // a fault that only a second pod meets would hide one of the new plugin's
			failure := planned.Run(ctx, script).Failure
			if failure != "" && present.Run(ctx, script).Worked() {
				return fmt.Errorf("it fails on %s: %s", file.Path, failure)
			}
		}
		return nil
	}
}
