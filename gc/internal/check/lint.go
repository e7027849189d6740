package check

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
	"github.com/containernetworking/cni/pkg/utils"
	"github.com/containernetworking/cni/pkg/version"

	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/output"
)

// network is a user of host-local's files, with the ranges that its next ADD would use.
type network struct {
	netconf.Usage
	netconf.Attachment
	*source
	sets []iprange.Set
	// displaced is whether another network wants its bridge, which explains any wrong address there.
	displaced bool
}

// problem takes a key that starts at the network's plugin.
func (n *network) problem(code output.Code, key, message, remedy string) Problem {
	return n.source.problem(code, n.Key+key, message, remedy)
}

// lint checks one config by itself.
func (r *Result) lint(s *source) {
	if text := s.syntaxError(); text != "" {
		r.fail(s.problem(Syntax, "", text, syntaxRemedy(s.text, "JSON")))
		return
	}
	before := r.found
	uses, err := netconf.UsesAs(s.name, s.text)
	if err != nil {
		r.report(!s.spare, s.refusal("", err))
	}
	r.misspeltIPAM(s)
	r.noteWhereaboutsRanges(s)
	for _, use := range uses {
		n := network{Usage: use, Attachment: use.Attachment(), source: s, sets: use.OwnRanges()}
		if r.facts != nil {
			n.sets = r.facts.SetsOf(use)
		}
		r.networks = append(r.networks, n)
		r.lintNetwork(&n)
	}
	// A fault that has been named says more than libcni's word for it.
	shape := netconf.ShapeOf(s.text)
	if (r.found == before || shape.IsList == (filepath.Ext(s.file) != ".conflist")) && !s.hasBOM {
		r.load(s)
	}
	if r.found == before && len(uses) == 0 {
		r.pass(s.file + ": " + s.key + "uses neither host-local nor ipam-local")
	}
	for _, use := range uses {
		if r.found == before {
			r.pass(fmt.Sprintf("%s: %snetwork %s is in order", s.file, s.key, use.Network))
		}
	}
}

// placeholder is where a daemon or an installer will put a subnet.
var placeholder = regexp.MustCompile(`\{\{|__[A-Z0-9_]+__|\$\{?[A-Z]|%[A-Z_]+%`)

func (r *Result) lintNetwork(n *network) {
	report := func(p Problem) { r.report(!n.spare, p) }
	if err := utils.ValidateNetworkName(string(n.Network)); err != nil {
		report(n.source.problem(Invalid, "name", err.Error(), "give the network a name of letters, digits, _, . and -"))
	}
	if supported := version.All.SupportedVersions(); n.CNIVersion != "" && !slices.Contains(supported, n.CNIVersion) {
		report(n.source.problem(Invalid, "cniVersion", fmt.Sprintf("%.40q is not supported", n.CNIVersion),
			"write one of "+strings.Join(supported, ", ")))
	}
	if n.Link.Kind == link.Bridge && !placeholder.MatchString(n.Link.Name) {
		if err := utils.ValidateInterfaceName(n.Link.Name); err != nil {
			report(n.problem(Invalid, "bridge", err.Error(), "give it at most 15 characters, with no / or :"))
		}
	}
	if r.hasWhereaboutsKeys(n) { // it explains whatever else is wrong
		return
	}
	for _, err := range n.Problems() {
		if p := n.refusal(n.Key, err); n.kind == configMap &&
			(p.Code == NoRange || placeholder.MatchString(p.Message)) {
			r.pass(fmt.Sprintf("%s: %snote: network %s has no range yet, so a daemon must fill one in on each node",
				n.file, n.key, n.Network))
		} else {
			report(p)
		}
	}
	for _, m := range n.Mistakes() {
		report(n.problem(NoEffect, m.Key, m.What, m.Want))
	}
	for _, key := range n.IgnoredKeys() {
		if message, remedy := explainIgnored(key); message != "" {
			report(n.problem(UnknownKey, strings.TrimPrefix(key.Parent+"."+key.Name, "."), message, remedy))
		}
	}
	for _, m := range n.StrayRouters() {
		report(n.problem(StrayGateway, m.Key, m.What, m.Want))
	}
	r.oddities(n)
}

// oddities warns of what is legal, and probably wrong.
func (r *Result) oddities(n *network) {
	for _, set := range n.OwnRanges() {
		for _, pods := range set.Ranges {
			hosts := iprange.HostsOf(pods.Subnet)
			if pods.First.Less(hosts.First) && set.Usable(pods.First) {
				r.warn(n.problem(RangeEdge, "ipam", fmt.Sprintf("rangeStart %s is the address of the network itself, "+
					"which a pod may not be reached at", pods.First), "start at "+hosts.First.String()))
			}
			if hosts.Last.Less(pods.Last) && set.Usable(pods.Last) {
				r.warn(n.problem(RangeEdge, "ipam", fmt.Sprintf("rangeEnd %s is the broadcast address, "+
					"which a pod cannot be reached at", pods.Last), "end at "+hosts.Last.String()))
			}
			if pods.Gateway.IsValid() && !pods.Subnet.Contains(pods.Gateway) && !pods.Gateway.IsLinkLocalUnicast() {
				r.report(r.stockRefusesStrayGateways(n), n.problem(StrayGateway, "ipam",
					fmt.Sprintf("the gateway %s is outside %s, which host-local refuses since 1.10",
						pods.Gateway, pods.Subnet),
					"name the router of that subnet"))
			}
		}
	}
	if n.kind == networkAttachment && len(n.OwnRanges()) > 0 {
		r.warn(n.problem(SameOnAll, "ipam", "every node hands out the same addresses, so two pods on two nodes can get one", n.sharingRemedy()))
	}
}

func (r *Result) stockRefusesStrayGateways(n *network) bool {
	if r.facts == nil || n.Ours || n.spare || r.facts.Plugin.HostLocal.Kind != output.HostLocal {
		return false
	}
	var major, minor int
	_, _ = fmt.Sscanf(r.facts.Plugin.HostLocal.Version, "v%d.%d", &major, &minor) // some builds have no version
	return major > 1 || (major == 1 && minor >= 10)
}

// misspeltIPAM reports the plugins that were probably meant to use host-local or ipam-local.
func (r *Result) misspeltIPAM(s *source) {
	for _, other := range netconf.Others(s.text) {
		if meant := nearest(other.IPAMType(), []string{"host-local", "ipam-local"}); meant != "" {
			r.fail(s.problem(NoPlugin, other.Key+"ipam.type",
				fmt.Sprintf("the runtime will look for a plugin named %.40q", other.IPAMType()),
				fmt.Sprintf("did you mean %q?", meant)))
		} else if key := other.MisnamedIPAM(); key != "" && !other.Named {
			r.fail(s.problem(UnknownKey, other.Key+key, "there is no such key, so no IPAM plugin is run",
				`did you mean "ipam"?`))
		}
	}
}

// refusal is one of ADD's errors as a problem.
func (s *source) refusal(pluginKey string, err error) Problem {
	fault, code := netconf.Fault{Key: "ipam", What: err.Error()}, Invalid
	if e, ok := errors.AsType[*netconf.Error](err); ok {
		fault = e.Fault
	}
	if errors.Is(err, netconf.NoRanges()) {
		code = NoRange
	}
	return s.problem(code, pluginKey+fault.Key, fault.What,
		cmp.Or(fault.Want, "ADD refuses this config until that is mended"))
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
