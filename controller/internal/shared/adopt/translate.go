package adopt

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/definitions"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/link"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/whereabouts"
)

// This file says a definition's ipam object as an IPAMRange's spec, and what stays in the config.

type keys = map[string]json.RawMessage

// translation is one network's.
type translation struct {
	// spec lacks the keys whereabouts and sticky, unless the config has the second.
	spec keys
	sets iprange.Sets
	// kept are the keys that stay under ipam.
	kept keys
	// networkName is whereabouts' scope of uniqueness.
	networkName string
	notes       []string
}

func encode[V string | []string | [][]writtenRange | keys | v1alpha1.Whereabouts](value V) json.RawMessage {
	text, _ := json.Marshal(value) // these are plain data
	return text
}

// translate returns the ranges too if only some other key is in the way, so that a neighbour can be named.
func (n network) translate(flatFile whereabouts.Keys) (t translation, err error) {
	switch kind := n.before.IPAMType(); {
	case n.usedWhereabouts():
		t, err = n.fromWhereabouts(flatFile)
	case kind == "host-local" || kind == "ipam-local":
		t, err = n.fromHostLocal()
	default:
		return t, fmt.Errorf("its IPAM is %.40q, and only whereabouts and host-local can be adopted", kind)
	}
	if t.spec["ranges"] == nil {
		return t, err
	}
	r, specErr := netconf.ParseSharedRange(encode(t.spec))
	if specErr != nil {
		return t, errors.Join(err, fmt.Errorf("as an IPAMRange it would be invalid: %w", specErr))
	}
	t.sets = r.Sets
	return t, errors.Join(err, n.tryOut(t, r))
}

// tryOut reads the changed config as the plugin would.
func (n network) tryOut(t translation, r netconf.SharedRange) error {
	changed, err := definitions.SoleUsage(n.now.Network, n.configWith(t.ipam("trial")))
	if err == nil {
		err = changed.TryWith(r)
	}
	if err != nil {
		return fmt.Errorf("ipam-local would refuse the changed config: %w", err)
	}
	return nil
}

// ipam returns the object that takes the old one's place.
func (t translation) ipam(name ident.RangeName) []byte {
	text := fmt.Sprintf(`{"type": "ipam-local", "sharedRange": %q`, name)
	for _, key := range slices.Sorted(maps.Keys(t.kept)) {
		value, _ := json.Marshal(t.kept[key]) // this puts it on one line
		text += fmt.Sprintf(", %s: %s", encode(key), value)
	}
	return []byte(text + "}")
}

func (n network) fromHostLocal() (t translation, _ error) {
	if !n.before.ShowsEverySubnet() {
		return t, errors.New("each node fills in its own ranges, so there is no one range to share")
	}
	if err := errors.Join(n.before.Problems()...); err != nil {
		return t, err
	}
	if len(n.before.OwnRanges()) == 0 {
		return t, errors.New("ipam has no range")
	}
	t.spec = n.before.SpecKeys()
	_ = json.Unmarshal(n.before.IPAM(), &t.kept) // it has been read as an object
	moved := []string{"type", "ranges", "subnet", "rangestart", "rangeend", "gateway", "exclude", "requestonly", "cooldown", "sticky"}
	maps.DeleteFunc(t.kept, func(key string, _ json.RawMessage) bool { return slices.Contains(moved, strings.ToLower(key)) })
	for _, m := range n.before.Mistakes() {
		t.notes = append(t.notes, m.Key+": "+m.What)
	}
	return t, nil
}

type writtenRange struct {
	Subnet     string `json:"subnet"`
	RangeStart string `json:"rangeStart,omitempty"`
	RangeEnd   string `json:"rangeEnd,omitempty"`
	Gateway    string `json:"gateway"`
}

func (n network) fromWhereabouts(flatFile whereabouts.Keys) (t translation, _ error) {
	own, _ := whereabouts.Read(n.before.IPAM()) // it has been read as an object
	config, err := own.Over(flatFile).Translate()
	t = translation{spec: keys{}, kept: keys{}, networkName: config.NetworkName}
	var (
		ranges  [][]writtenRange
		exclude []string
	)
	for _, r := range config.Ranges {
		written, note := n.write(r, config)
		ranges = append(ranges, []writtenRange{written})
		if note != "" {
			t.notes = append(t.notes, note)
		}
		for _, prefix := range r.Exclude {
			if iprange.SpanOf(prefix).Overlaps(r.Span) {
				exclude = append(exclude, prefix.String())
			} else {
				t.notes = append(t.notes, fmt.Sprintf("left out the exclude %s, which is outside %s", prefix, r.Span))
			}
		}
	}
	if len(ranges) > 0 {
		t.spec["ranges"] = encode(ranges)
	}
	if len(exclude) > 0 {
		t.spec["exclude"] = encode(exclude)
	}
	if config.Routes != nil {
		t.kept["routes"] = config.Routes
	}
	if len(config.LeftOut) > 0 {
		t.notes = append(t.notes, "left out, as they say only how whereabouts works: "+strings.Join(config.LeftOut, ", "))
	}
	if len(config.Ignored) > 0 {
		t.notes = append(t.notes, "left out, as whereabouts ignores them there: "+strings.Join(config.Ignored, ", "))
	}
	return t, err
}

// write spells the gateway out, since whereabouts has none by default and we do.
func (n network) write(r whereabouts.Range, config whereabouts.Config) (w writtenRange, note string) {
	const vast = 1 << 32
	hosts := iprange.HostsOf(r.Subnet)
	w = writtenRange{Subnet: r.Subnet.String(), Gateway: "none"}
	if r.First != hosts.First {
		w.RangeStart = r.First.String()
	}
	// whereabouts stops one short of the end of an IPv6 subnet, which nobody would reach in a large one.
	if r.Last != hosts.Last && (r.Last.Next() != hosts.Last || r.Size() < vast) {
		w.RangeEnd = r.Last.String()
	}
	switch attached := n.before.Attachment().Link; {
	case config.Gateway.IsValid() && config.Gateway.Is4() == r.First.Is4():
		w.Gateway = config.Gateway.String()
	case attached.Kind == link.Bridge && attached.HostRoutes:
		w.Gateway = hosts.First.String()
		note = fmt.Sprintf("%s is the gateway, since bridge takes that address for itself", w.Gateway)
	case config.Gateway.IsValid():
		note = fmt.Sprintf("%s has no gateway, since %s is of the other family", r.Subnet, config.Gateway)
	}
	return w, note
}
