package check

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
	"github.com/containernetworking/cni/pkg/utils"
	"github.com/containernetworking/cni/pkg/version"

	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/netconf"
)

// network is a config's ranges, kept for the search for overlaps.
type network struct {
	netconf.Usage
	source
	sets []iprange.Set
}

func (r *Result) config(s source) {
	if text := s.syntaxError(); text != "" {
		r.fail(Problem{File: s.file, Key: strings.TrimSuffix(s.key, ": "), Message: text, Remedy: "mend the JSON"})
		return
	}
	uses, err := netconf.UsesAs(s.name, s.text)
	if err != nil {
		r.fail(s.problem("", err))
	} else if misspelt := r.misspeltIPAM(s); len(uses) == 0 && !misspelt {
		r.pass(s.file + ": " + s.key + "uses neither host-local nor ipam-local")
	}
	for _, use := range uses {
		before := len(r.Problems)
		r.callable(s, use)
		for _, err := range use.Problems() {
			r.fail(s.problem(use.Key, err))
		}
		for _, m := range use.Mistakes() {
			r.fail(Problem{s.file, s.key + use.Key + m.Key, m.Message, m.Remedy})
		}
		for _, key := range use.IgnoredKeys() {
			if message, remedy := explainIgnored(key); message != "" {
				r.fail(Problem{s.file, s.key + use.Key + strings.TrimPrefix(key.Parent+"."+key.Name, "."), message, remedy})
			}
		}
		if len(r.Problems) == before {
			r.pass(fmt.Sprintf("%s: %snetwork %s is in order", s.file, s.key, use.Network))
		}
		if sets := use.OwnRanges(); len(sets) > 0 {
			r.networks = append(r.networks, network{use, s, sets})
		}
	}
}

// misspeltIPAM reports the plugins that were probably meant to use host-local or
// ipam-local, and whether there are any.
func (r *Result) misspeltIPAM(s source) bool {
	before := len(r.Problems)
	for _, other := range netconf.Others(s.text) {
		if meant := nearest(other.IPAMType(), []string{"host-local", "ipam-local"}); meant != "" {
			r.fail(Problem{s.file, s.key + other.Key + "ipam.type", fmt.Sprintf("the runtime will look for a plugin named %.40q", other.IPAMType()), fmt.Sprintf("did you mean %q?", meant)})
		} else if key := other.MisnamedIPAM(); key != "" && !other.Named {
			r.fail(Problem{s.file, s.key + other.Key + key, "there is no such key, so no IPAM plugin is run", `did you mean "ipam"?`})
		}
	}
	return len(r.Problems) > before
}

// callable makes the checks that the CNI library makes before the plugin sees a call.
func (r *Result) callable(s source, use netconf.Usage) {
	if err := utils.ValidateNetworkName(string(use.Network)); err != nil {
		r.fail(Problem{s.file, s.key + "name", err.Error(), "give the network a name of letters, digits, _, . and -"})
	}
	if supported := version.All.SupportedVersions(); use.CNIVersion != "" && !slices.Contains(supported, use.CNIVersion) {
		r.fail(Problem{s.file, s.key + "cniVersion", fmt.Sprintf("%.40q is not supported", use.CNIVersion), "write one of " + strings.Join(supported, ", ")})
	}
}

var keyInMessage = regexp.MustCompile(`\b(ipam|args)(\.\w+|\[\d+\])+`)

// problem splits one of ADD's errors into the key, what is wrong and what would be right.
func (s source) problem(pluginKey string, err error) Problem {
	key := keyInMessage.FindString(err.Error())
	if key == "" {
		key = "ipam"
	}
	p := Problem{File: s.file, Key: s.key + pluginKey + key, Message: err.Error(), Remedy: "ADD refuses this config until that is mended"}
	if e, ok := errors.AsType[*netconf.Error](err); ok {
		p.Message, p.Remedy = e.Msg, cmp.Or(e.Details, p.Remedy)
		if message, want, found := strings.Cut(e.Msg, ": want "); found {
			p.Message, p.Remedy = message, "write "+want
		} else if want, found := strings.CutPrefix(e.Details, "want "); found {
			p.Remedy = "write " + want
		}
		p.Message = strings.TrimPrefix(p.Message, key+": ")
	}
	return p
}

// explainIgnored says what a key was probably meant to be. Other keys may be some
// other program's, and are no problem.
func explainIgnored(key netconf.IgnoredKey) (message, remedy string) {
	if key.Parent == "" {
		return "it is ignored outside ipam", "move it into the ipam object"
	}
	if meant := nearest(key.Name, key.Known); meant != "" {
		return "there is no such key, so it is ignored", fmt.Sprintf("did you mean %q?", meant)
	}
	if meant := nearest(key.Name, netconf.OurKeys()); meant != "" {
		return "it is ignored inside a range", fmt.Sprintf("write %q directly under ipam", meant)
	}
	return "", ""
}

var separators = strings.NewReplacer("_", "", "-", "", " ", "")

func nearest(name string, known []string) (best string) {
	bare := func(word string) string { return strings.ToLower(separators.Replace(word[:min(len(word), 64)])) }
	least := 3
	for _, key := range known {
		// Two slips in a short word make another word.
		if d := levenshtein.ComputeDistance(bare(name), bare(key)); d < least && (d < 2 || len(key) > 5) {
			best, least = key, d
		}
	}
	return best
}

// overlaps reports each pair of networks that could give one address to two pods.
func (r *Result) overlaps() {
	for i, a := range r.networks {
		for _, b := range r.networks[:i] {
			if a.Network == b.Network && a.DataDir == b.DataDir { // one directory, so one owner for each address
				continue
			}
			if x, y, found := firstOverlap(a.sets, b.sets); found {
				r.fail(Problem{
					a.file, a.key + a.Key + "ipam", fmt.Sprintf("network %s's range %s overlaps network %s's range %s in %s", a.Network, x, b.Network, y, b.file),
					"give each network addresses of its own, unless they are isolated from each other",
				})
			}
		}
	}
}

func firstOverlap(a, b []iprange.Set) (x, y iprange.Span, found bool) {
	var spans []iprange.Span
	for _, set := range b {
		spans = slices.AppendSeq(spans, set.UsableSpans())
	}
	others := iprange.Merge(spans)
	for _, set := range a {
		for span := range set.UsableSpans() {
			if other, ok := others.Overlapping(span); ok {
				return span, other, true
			}
		}
	}
	return x, y, false
}
