package netconf

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"github.com/containernetworking/cni/pkg/version"

	"github.com/ipamlocal/ipam-local/internal/iprange"
)

// writtenRange is a range as the config has it, before defaults and checks.
type writtenRange struct {
	key                 string
	subnet              netip.Prefix
	start, end, gateway netip.Addr
	noGateway           bool
}

// rangeSets gathers the range sets in host-local's order, which numbers the
// cursor files: the runtime's, then the top-level subnet, then ranges.
func rangeSets(ipam ipamKeys, runtimeRanges value, cniVersion string) ([]iprange.Set, error) {
	budget := MaxRanges
	written, err := readSets("runtimeConfig.ipRanges", runtimeRanges, &budget)
	if err != nil {
		return nil, err
	}
	single, err := readRange("ipam", ipam.rangeKeys)
	if err != nil {
		return nil, err
	}
	if single.subnet.IsValid() {
		written = append(written, []writtenRange{single})
		budget--
	}
	listed, err := readSets("ipam.ranges", ipam.Ranges.value, &budget)
	if err != nil {
		return nil, err
	}
	written = append(written, listed...)

	sets := make([]iprange.Set, len(written))
	for i, ranges := range written {
		var problem *Error
		sets[i], problem = checkSet(ranges)
		if problem != nil {
			problem.Msg = fmt.Sprintf("invalid range set %d: %s", i, problem.Msg)
			problem.Key = cmp.Or(problem.Key, "ipam.ranges")
			return nil, problem
		}
	}
	return sets, checkTogether(sets, cniVersion)
}

func readSets(key string, raw value, budget *int) ([][]writtenRange, error) {
	list, err := asList(key, raw, MaxRanges)
	if err != nil {
		return nil, err
	}
	var sets [][]writtenRange
	for i, rawSet := range list {
		setKey := key + "[" + strconv.Itoa(i) + "]"
		if err := checkLength(setKey, rawSet, MaxRanges); err != nil {
			return nil, err
		}
		items, err := decode[[]value](setKey, rawSet,
			`want a list of ranges, as in "ranges": [[{"subnet": "10.0.0.0/24"}]]`)
		if err != nil {
			return nil, err
		}
		*budget -= max(len(items), 1)
		if *budget < 0 {
			return nil, refuse(key, fmt.Sprintf("%s has too many ranges; the limit is %d in all", key, MaxRanges), "")
		}
		set := make([]writtenRange, len(items))
		for j, item := range items {
			rangeKey := setKey + "[" + strconv.Itoa(j) + "]"
			fields, err := asObject[rangeKeys](rangeKey, item)
			if err != nil {
				return nil, err
			}
			if set[j], err = readRange(rangeKey, fields); err != nil {
				return nil, err
			}
		}
		sets = append(sets, set)
	}
	return sets, nil
}

func readRange(key string, fields rangeKeys) (w writtenRange, err error) {
	w.key = key
	if raw := fields.Subnet; raw != nil {
		text, err := asString(key+".subnet", raw)
		if err != nil {
			return w, err
		}
		if w.subnet, err = netip.ParsePrefix(text); err != nil {
			return w, unparsable(key+".subnet", "invalid CIDR address: "+clip(text), `a subnet such as "10.0.0.0/24"`)
		}
	}
	const anAddress = `an address such as "10.0.0.1"`
	if w.start, err = readAddr(key+".rangeStart", fields.RangeStart.value, anAddress); err != nil {
		return w, err
	}
	if w.end, err = readAddr(key+".rangeEnd", fields.RangeEnd.value, anAddress); err != nil {
		return w, err
	}
	w.noGateway = fields.Gateway.text() == noGateway
	if !w.noGateway {
		w.gateway, err = readAddr(key+".gateway", fields.Gateway.value, anAddress+`, or "none"`)
	}
	return w, err
}

// readAddr returns the zero Addr for an empty string, as host-local does.
func readAddr(key string, v value, want string) (netip.Addr, error) {
	text, err := asString(key, v)
	if err != nil || text == "" {
		return netip.Addr{}, err
	}
	a, ok := parseAddr(text)
	if !ok {
		return a, unparsable(key, "invalid IP address: "+clip(text), want)
	}
	return a, nil
}

// check fills in the defaults. Its messages are host-local's.
func (w writtenRange) check() (iprange.Range, *Error) {
	r := iprange.Range{Subnet: w.subnet, Gateway: w.gateway}
	fail := func(field, want, msg string) (iprange.Range, *Error) {
		return r, refuse(w.key+"."+field, msg, "set "+w.key+"."+field+" to "+want)
	}
	base := w.subnet.Addr()
	// A subnet of one or two addresses has no network or broadcast address.
	tiny := w.subnet.Bits() > base.BitLen()-2
	switch {
	case !w.subnet.IsValid():
		return r, refuse(w.key+".subnet", "IP <nil> not v4 nor v6",
			w.key+`.subnet is missing; add one, such as "10.0.0.0/24"`)
	case tiny && !w.noGateway:
		return fail("subnet", `a subnet of four addresses or more, or add "gateway": "none"`,
			fmt.Sprintf("Network %s too small to allocate from", w.subnet))
	case base.Is4In6():
		return fail("subnet", "an IPv4 subnet in its usual form, and not "+w.subnet.String(),
			"IPNet IP and Mask version mismatch")
	case w.subnet != w.subnet.Masked():
		return fail("subnet", w.subnet.Masked().String()+", and not "+w.subnet.String(),
			fmt.Sprintf("Network has host bits set. For a subnet mask of length %d the network address is %s",
				w.subnet.Bits(), w.subnet.Masked().Addr()))
	}

	switch {
	case w.noGateway:
	case !r.Gateway.IsValid():
		r.Gateway = base.Next()
	case r.Gateway.Is4() != base.Is4():
		return fail("gateway", "an address of the subnet's family",
			fmt.Sprintf("gateway %s not in network %s", r.Gateway, w.subnet))
	}
	r.Span = iprange.HostsOf(w.subnet)
	if w.start.IsValid() {
		if !w.subnet.Contains(w.start) || (w.end.IsValid() && w.end.Is4() == base.Is4() && w.end.Less(w.start)) {
			return fail("rangeStart", "an address in the subnet, and not after rangeEnd",
				fmt.Sprintf("RangeStart %s not in network %s", w.start, w.subnet))
		}
		r.First = w.start
	}
	if w.end.IsValid() {
		if !w.subnet.Contains(w.end) || w.end.Less(r.First) {
			return fail("rangeEnd", "an address in the subnet, after its first",
				fmt.Sprintf("RangeEnd %s not in network %s", w.end, w.subnet))
		}
		r.Last = w.end
	}
	if r.Last.Less(r.First) {
		return fail("rangeStart", "an address before the broadcast address",
			fmt.Sprintf("RangeStart %s is after RangeEnd %s in network %s", r.First, r.Last, w.subnet))
	}
	return r, nil
}

func checkSet(written []writtenRange) (iprange.Set, *Error) {
	var set iprange.Set
	if len(written) == 0 {
		return set, refuse("", "empty range set", "each list in ranges needs a subnet")
	}
	for _, w := range written {
		r, problem := w.check()
		if problem != nil {
			return set, problem
		}
		set.Ranges = append(set.Ranges, r)
		if r.First.Is4() != set.Ranges[0].First.Is4() {
			return set, refuse(w.key+".subnet", "mixed address families",
				fmt.Sprintf("give %s.subnet %s a range set of its own", w.key, w.subnet))
		}
	}
	for i, a := range set.Ranges {
		for j := i + 1; j < len(set.Ranges); j++ {
			if b := set.Ranges[j]; a.Overlaps(b.Span) {
				return set, refuse(written[i].key, fmt.Sprintf("subnets %s and %s overlap", a, b),
					"give "+written[i].key+" and "+written[j].key+" addresses of their own")
			}
		}
	}
	return set, nil
}

func checkTogether(sets []iprange.Set, cniVersion string) error {
	v4 := 0
	for _, s := range sets {
		if s.Ranges[0].First.Is4() {
			v4++
		}
	}
	if v4 > 1 || len(sets)-v4 > 1 {
		if ok, _ := version.GreaterThanOrEqualTo(cniVersion, "0.3.0"); !ok {
			return refuse("ipam", fmt.Sprintf("CNI version %v does not support more than 1 address per family",
				cniVersion),
				"raise cniVersion to 0.3.0 or later")
		}
	}
	for i, a := range sets {
		for j := i + 1; j < len(sets); j++ {
			for _, r := range a.Ranges {
				if slices.ContainsFunc(sets[j].Ranges, func(o iprange.Range) bool { return r.Overlaps(o.Span) }) {
					return refuse("ipam", fmt.Sprintf("range set %d overlaps with %d", i, j),
						"let only one range set have the addresses "+r.String())
				}
			}
		}
	}
	return nil
}
