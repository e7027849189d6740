package remote

import (
	"context"

	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/internal/whereabouts"
)

// FlatFiles returns whereabouts' own config of each node that has one, and names the nodes that could not say.
// first is where a network's config has it sought before the usual places, or "".
func (f Fleet) FlatFiles(ctx context.Context, first string) (byNode map[string]output.FlatFile, unread []string, _ error) {
	args := []string{whereabouts.FlatFileCommand}
	if first != "" {
		args = append(args, "--", first)
	}
	answers, err := f.Ask(ctx, args...)
	byNode = map[string]output.FlatFile{}
	for a, file := range results[output.FlatFile](answers) {
		if file.Path != "" && len(a.Errors) == 0 {
			byNode[a.Node] = file
		}
	}
	for _, a := range answers {
		if len(a.Errors) > 0 {
			unread = append(unread, a.Node)
		}
	}
	return byNode, unread, err
}
