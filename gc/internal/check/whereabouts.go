package check

import (
	"fmt"
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/whereabouts"
)

// This file is for those who come from whereabouts.

const adoptRemedy = "run: kubectl ipam adopt NAMESPACE/NAME --dry-run"

// hasWhereaboutsKeys reports a config in which only the type was changed.
func (r *Result) hasWhereaboutsKeys(n *network) bool {
	keys, _ := whereabouts.Read(n.IPAM())
	found := slices.DeleteFunc(whereabouts.OwnKeys(), func(key string) bool { return keys[strings.ToLower(key)] == nil })
	if len(found) == 0 || !n.Ours {
		return false
	}
	r.report(!n.spare, n.problem(Whereabouts, "ipam."+found[0], "ipam-local does not read whereabouts' keys "+strings.Join(found, ", "),
		"put the type whereabouts back\nthen "+adoptRemedy))
	return true
}

// whereaboutsRange is addresses that whereabouts hands out.
type whereaboutsRange struct {
	iprange.Span
	*source
}

func (r *Result) noteWhereaboutsRanges(s *source) {
	for _, other := range netconf.Others(s.text) {
		if other.IPAMType() != whereabouts.Type || s.spare {
			continue
		}
		keys, _ := whereabouts.Read(other.IPAM())
		config, _ := keys.Translate() // a key that we lack is whereabouts' own affair here
		for _, theirs := range config.Ranges {
			for _, span := range theirs.Usable() {
				r.ofWhereabouts = append(r.ofWhereabouts, whereaboutsRange{span, s})
			}
		}
	}
}

// overlapsWithWhereabouts warns, since the files do not show whether the two are on one link.
func (r *Result) overlapsWithWhereabouts() {
	var spans []iprange.Span
	for _, theirs := range r.ofWhereabouts {
		spans = append(spans, theirs.Span)
	}
	all := iprange.Merge(spans)
	find := func(sets iprange.Sets) (string, bool) {
		for _, set := range sets {
			for _, ours := range set.UsableSpans() {
				if _, overlaps := all.Overlapping(ours); overlaps {
					theirs := r.ofWhereabouts[slices.IndexFunc(spans, ours.Overlaps)]
					return fmt.Sprintf("its range %s overlaps whereabouts' range %s in %s, and neither knows what the other has given",
						ours, theirs.Span, strings.TrimSuffix(theirs.file+": "+theirs.key, ": ")), true
				}
			}
		}
		return "", false
	}
	if len(spans) == 0 {
		return
	}
	for _, n := range r.networks {
		if message, found := find(n.sets); found && !n.spare && n.SharedRange() == "" {
			r.warn(n.problem(Overlap, "ipam", message, "give each addresses of its own, unless they are isolated from each other\nor "+adoptRemedy))
		}
	}
	for _, shared := range r.sharedRanges {
		if message, found := find(shared.Sets); found && !shared.hasWhereabouts {
			r.warn(shared.problem(Overlap, "spec.ranges", message, "set spec.whereabouts, so that both can serve it"))
		}
	}
}
