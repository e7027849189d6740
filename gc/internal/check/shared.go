package check

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"

	"go.yaml.in/yaml/v3"

	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/store/leasedir"
)

// This file checks shared ranges, as far as a file or one node shows them. kubectl ipam check has the rest.

const rangeKind kind = "IPAMRange"

// sharedRange is an IPAMRange in a manifest.
type sharedRange struct {
	netconf.SharedRange
	*source
	hasWhereabouts bool
}

// readRange checks a spec as the monitor would.
func (f *manifestFile) readRange(title string, name ident.RangeName, document *yaml.Node) {
	var object struct{ Spec map[string]any } // the decoder's type
	s := &source{file: f.path, key: title + ": "}
	if err := document.Decode(&object); err != nil {
		f.badYAML(err)
		return
	}
	var written struct{ Spec yaml.Node }
	_ = document.Decode(&written) // it has just been decoded
	faults := faultsInSpec(written.Spec)
	for _, fault := range faults {
		f.fail(s.problem(Invalid, fault.Key, fault.What, fault.Want))
	}
	if len(faults) > 0 {
		return
	}
	spec, _ := json.Marshal(object.Spec) // what JSON cannot hold counts as an empty spec
	r, err := netconf.ParseSharedRange(spec)
	if err != nil {
		f.fail(s.refusal("", err))
		return
	}
	if !name.Valid() {
		f.fail(s.problem(Invalid, "metadata.name", "it is no DNS label", "write at most 63 lower-case letters, digits and -"))
		return
	}
	f.sharedRanges = append(f.sharedRanges, sharedRange{r, s, object.Spec["whereabouts"] != nil})
	f.pass(f.path + ": " + title + " is in order")
}

// sharingRemedy gives the IPAMRange that would take the place of a network's own ranges.
func (n *network) sharingRemedy() string {
	name := ident.RangeNameFor(string(n.name))
	spec, _ := json.Marshal(n.SpecKeys()) // they were read from JSON
	return fmt.Sprintf("if its link joins nodes, run: kubectl ipam adopt NAMESPACE/%s --dry-run\n"+
		"or apply: {apiVersion: ipam-local.dev/v1alpha1, kind: IPAMRange, metadata: {name: %q}, spec: %s}\n"+
		`and write in place of the ranges: "type": "ipam-local", "sharedRange": %[2]q`, ident.ShellWord(string(n.name)), name, spec)
}

// leaser checks that a network on this node can get leases.
func (r *Result) leaser(network ident.Network, name ident.RangeName) {
	dir := leasedir.Default
	switch _, err := dir.Spec(name); {
	case errors.Is(err, fs.ErrPermission):
		r.skip("whether ipam-leaser runs: it takes root to see that")
	case !dir.HasLeaser():
		r.fail(onNode(NoLeaser, fmt.Sprintf("network %s uses the shared range %s, and ipam-leaser is not running, "+
			"so only spares can be given", network, name), "set the chart's sharedRanges.enabled\nif it is set, see the log of the container leaser"))
	case dir.Trouble() != "":
		r.fail(onNode(NoLeaser, fmt.Sprintf("network %s uses the shared range %s, and ipam-leaser is out of touch with the API server, "+
			"so only spares can be given, and no address goes back: %s", network, name, dir.Trouble()), "see the log of the container leaser"))
	case err != nil:
		r.fail(onNode(NoRange, fmt.Sprintf("network %s uses the shared range %s, which this node does not know", network, name),
			"run: kubectl get ipamranges -o wide"))
	default:
		r.pass(fmt.Sprintf("network %s gets its addresses from the shared range %s, and ipam-leaser is running", network, name))
	}
}

// leasers goes by the configs, and by the networks that have pods, since Multus's configs are not on the node.
func (r *Result) leasers(usage []node.Usage) {
	for _, n := range r.networks {
		if name := n.SharedRange(); name != "" && !n.spare {
			r.leaser(n.Network, name)
		}
	}
	for _, u := range usage {
		if u.SharedRange != "" && len(u.Verdicts) > 0 {
			r.leaser(u.Store.Network(), u.SharedRange)
		}
	}
}
