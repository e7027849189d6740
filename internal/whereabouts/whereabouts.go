// Package whereabouts reads the ipam object of that plugin, and says it in our terms.
package whereabouts

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/internal/iprange"
)

// Type is its name in a config.
const Type = "whereabouts"

// FlatFileCommand makes ipam-gc print the first of [FlatFiles] that its node has.
const FlatFileCommand = "whereabouts-flat-file"

// FlatFiles returns where it seeks the file that fills in the keys which a config leaves out, in its order.
func FlatFiles() []string {
	return []string{"/etc/kubernetes/cni/net.d/whereabouts.d/whereabouts.conf", "/etc/cni/net.d/whereabouts.d/whereabouts.conf"}
}

// PoolPrefix starts the name of each IPPool of a network.
func PoolPrefix(networkName string) string {
	if networkName == "" {
		return ""
	}
	return networkName + "-"
}

// PoolName returns that of the IPPool for a CIDR.
func PoolName(networkName, cidr string) string {
	return PoolPrefix(networkName) + strings.NewReplacer(":", "-", "/", "-").Replace(cidr)
}

// OwnKeys returns those that only whereabouts has, and that tell its configs from host-local's.
func OwnKeys() []string {
	return []string{"range", "range_start", "range_end", "ipRanges", "network_name", "enable_overlapping_ranges", "node_slice_size"}
}

// ownAffairs are the keys that say how whereabouts itself works, and nothing about addresses.
func ownAffairs() []string {
	return []string{
		"kubernetes", "datastore", "configuration_path", "log_file", "log_level", "reconciler_cron_expression", "sleep_for_race",
		"leader_lease_duration", "leader_renew_deadline", "leader_retry_period", "enable_overlapping_ranges", "name",
	}
}

// Keys is an ipam object. Its keys are in lower case, since whereabouts ignores theirs.
type Keys map[string]json.RawMessage

// Read leaves out the keys that are empty, as those have no effect.
func Read(object []byte) (Keys, error) {
	var written map[string]json.RawMessage
	if err := json.Unmarshal(object, &written); err != nil {
		return nil, err
	}
	keys := Keys{}
	for key, value := range written {
		if !slices.Contains([]string{"null", `""`, "[]", "{}"}, strings.Join(strings.Fields(string(value)), "")) {
			keys[strings.ToLower(key)] = value
		}
	}
	return keys, nil
}

// Over returns k with the flat file's keys where it has none.
func (k Keys) Over(flatFile Keys) Keys {
	all := Keys{}
	maps.Copy(all, flatFile)
	maps.Copy(all, k)
	return all
}

// AboutAddresses leaves out the keys that say only how whereabouts works.
func (k Keys) AboutAddresses() Keys {
	rest := maps.Clone(k)
	maps.DeleteFunc(rest, func(key string, _ json.RawMessage) bool { return slices.Contains(ownAffairs(), key) })
	return rest
}

// Text returns "" unless the key has a string.
func (k Keys) Text(key string) (text string) {
	_ = json.Unmarshal(k[key], &text)
	return text
}

// Range is one from which a pod gets one address.
type Range struct {
	Subnet netip.Prefix
	iprange.Span
	Exclude []netip.Prefix
}

// Usable returns the addresses that it hands out.
func (r Range) Usable() iprange.Spans {
	var excluded []iprange.Span
	for _, prefix := range r.Exclude {
		excluded = append(excluded, iprange.SpanOf(prefix))
	}
	return iprange.Difference([]iprange.Span{r.Span}, excluded)
}

// Config is what a config does.
type Config struct {
	Ranges      []Range
	NetworkName string
	// Gateway is the zero Addr if there is none.
	Gateway netip.Addr
	// Routes have the same form as ours.
	Routes json.RawMessage
	// LeftOut are the keys that say only how whereabouts works, and Ignored those that it does not know.
	LeftOut, Ignored []string
}

// Translate fails for a key that we have no equal of. It returns the ranges even then.
func (k Keys) Translate() (Config, error) {
	c := Config{NetworkName: k.Text("network_name"), Routes: k["routes"]}
	var err error
	c.Ranges, err = k.ranges()
	errs := []error{err}
	if k["gateway"] != nil {
		c.Gateway, err = k.address("gateway")
		errs = append(errs, err)
	}
	translated := []string{"type", "range", "range_start", "range_end", "exclude", "ipranges", "gateway", "routes", "network_name"}
	for _, key := range slices.Sorted(maps.Keys(k)) {
		switch advice := noEqual(key, k); {
		case advice != "":
			errs = append(errs, fmt.Errorf("ipam.%.60s has no equal in ipam-local: %s", key, advice))
		case slices.Contains(ownAffairs(), key):
			c.LeftOut = append(c.LeftOut, key)
		case !slices.Contains(translated, key), k["range"] == nil && (key == "exclude" || strings.HasPrefix(key, "range_")):
			c.Ignored = append(c.Ignored, key)
		}
	}
	return c, errors.Join(errs...)
}

// noEqual returns what to do about a key, or "" if it does not stand in the way.
func noEqual(key string, k Keys) string {
	switch {
	case key == "addresses":
		return "it gives every pod the same address, so put that in a plugin of its own, or remove it"
	case key == "dns":
		return "Kubernetes ignores it, so remove it; other runtimes can have it from ipam.resolvConf"
	case key == "node_slice_size":
		return "leases need no slices, and whereabouts would make a node's pool later than its placeholders; remove it first"
	case strings.HasPrefix(key, "etcd_"), key == "datastore" && k.Text(key) != "kubernetes":
		return "only allocations that are kept as IPPools can be read"
	}
	return ""
}

func (k Keys) ranges() (all []Range, _ error) {
	var listed []json.RawMessage
	if k["ipranges"] != nil && json.Unmarshal(k["ipranges"], &listed) != nil {
		return nil, errors.New("ipam.ipRanges is no list")
	}
	if k["range"] != nil {
		r, err := k.oneRange()
		if err != nil {
			return nil, fmt.Errorf("ipam.%w", err)
		}
		all = append(all, r)
	}
	for i, item := range listed {
		keys, err := Read(item)
		if err != nil {
			return nil, fmt.Errorf("ipam.ipRanges[%d] is no object", i)
		}
		r, err := keys.oneRange()
		if err != nil {
			return nil, fmt.Errorf("ipam.ipRanges[%d].%w", i, err)
		}
		all = append(all, r)
	}
	if len(all) == 0 {
		return nil, errors.New("ipam has no range")
	}
	return all, nil
}

// oneRange reads a CIDR, or FIRST-LAST/LEN. Like whereabouts, it passes over an end that lies outside the subnet's hosts.
func (k Keys) oneRange() (Range, error) {
	firstText, cidr, isSpan := strings.Cut(k.Text("range"), "-")
	if !isSpan {
		cidr = firstText
	}
	written, err := netip.ParsePrefix(cidr)
	if err != nil {
		return Range{}, fmt.Errorf(`range is %.80s; want a CIDR, or FIRST-LAST/LENGTH`, cmp.Or(string(k["range"]), "missing"))
	}
	r := Range{Subnet: written.Masked(), Span: hostsOf(written.Masked())}
	first, firstErr := k.address("range_start")
	last, lastErr := k.address("range_end")
	if isSpan {
		last, lastErr = written.Addr(), nil
		if first, firstErr = netip.ParseAddr(firstText); firstErr != nil || !r.Subnet.Contains(first) {
			firstErr = fmt.Errorf("range starts at %.60q, which is not in %s", firstText, r.Subnet)
		}
	}
	if r.Contains(first) {
		r.First = first
	}
	if r.Contains(last) {
		r.Last = last
	}
	r.Exclude, err = k.exclude()
	return r, cmp.Or(firstErr, lastErr, err)
}

// hostsOf leaves out the last address of an IPv6 subnet too, as whereabouts does.
func hostsOf(subnet netip.Prefix) iprange.Span {
	hosts := iprange.HostsOf(subnet)
	if hosts.Last.Is6() && hosts.Last != hosts.First {
		hosts.Last = hosts.Last.Prev()
	}
	return hosts
}

// address returns the zero Addr for a key that is absent.
func (k Keys) address(key string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(k.Text(key))
	if err != nil && k[key] != nil {
		return addr, fmt.Errorf("%s is %.80s; want an address", key, k[key])
	}
	return addr.Unmap(), nil
}

func (k Keys) exclude() (all []netip.Prefix, _ error) {
	var texts []string
	if k["exclude"] != nil && json.Unmarshal(k["exclude"], &texts) != nil {
		return nil, errors.New("exclude is no list of addresses and CIDRs")
	}
	for _, text := range texts {
		prefix, err := netip.ParsePrefix(text)
		if addr, notOne := netip.ParseAddr(text); notOne == nil {
			prefix, err = addr.Prefix(addr.BitLen())
		}
		if err != nil {
			return nil, fmt.Errorf("exclude has %.80q; want an address or a CIDR", text)
		}
		all = append(all, prefix.Masked())
	}
	return all, nil
}
