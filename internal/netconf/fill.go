package netconf

import (
	"bytes"
	"net/netip"
	"strconv"
	"strings"

	"github.com/ipamlocal/ipam-local/internal/iprange"
)

// This file works out the ranges that a config leads to, with what flannel, Calico or the runtime fills in.

// The subnets that Calico replaces by the node's pod CIDRs, in any case of letters.
const (
	podCIDRv4 = `"usepodcidr"`
	podCIDRv6 = `"usepodcidripv6"`
)

// Filling is what only a call brings. Either part may be nil.
type Filling struct {
	// IPRanges is the JSON that the runtime passes.
	IPRanges []byte
	// PodCIDRs are those that flannel or Calico puts in.
	PodCIDRs []netip.Prefix
}

// NeedsPodCIDRs reports whether the ranges are filled in only as each call is made.
func (u Usage) NeedsPodCIDRs() bool {
	ipam := bytes.ToLower(u.plugin.IPAM.value)
	return u.Main == "flannel" || bytes.Contains(ipam, []byte(podCIDRv4)) || bytes.Contains(ipam, []byte(podCIDRv6))
}

// TakesRuntimeRanges reports whether the runtime passes ranges with each call.
func (u Usage) TakesRuntimeRanges() bool {
	return keysOf[callKeys](u.plugin.Capabilities).IPRanges.isTrue()
}

// RequestsAnAddress reports whether the config itself names one for every pod.
func (u Usage) RequestsAnAddress() bool {
	addrs, _ := requested(u.plugin, keysOf[callKeys](u.plugin.RuntimeConfig.value)) // Problems has the error
	return len(addrs) > 0
}

// ShowsEverySubnet is false if the runtime or the main plugin adds some to each call, or an IPAMRange has them.
func (u Usage) ShowsEverySubnet() bool {
	return !u.TakesRuntimeRanges() && !u.NeedsPodCIDRs() && u.ipam.SharedRange.value == nil
}

// Settings returns what an ADD would go by. If only one of our own keys is wrong, it returns them along with the error.
func (u Usage) Settings(filling Filling, defaults Defaults) (Settings, error) {
	ipam := u.ipamWith(filling.PodCIDRs)
	sets, err := rangeSets(ipam, filling.IPRanges, "1.0.0")
	if err != nil {
		return Settings{}, err
	}
	c := Config{Location: Location{Network: u.Network}, Settings: Settings{Sets: sets, Link: u.Attachment().Link}}
	err = firstError(c.readOurKeys(ipam, defaults))
	return c.Settings, err
}

// OwnRanges returns the range sets that the config itself spells out, if they are valid.
func (u Usage) OwnRanges() iprange.Sets {
	settings, _ := u.Settings(Filling{}, Defaults{})
	return settings.Sets
}

// ipamWith returns the ipam object as the main plugin would pass it on.
func (u Usage) ipamWith(podCIDRs []netip.Prefix) ipamKeys {
	ipam := u.ipam
	ipam.Subnet = withPodCIDRs(ipam.Subnet, podCIDRs)
	ipam.Ranges.value = withPodCIDRs(ipam.Ranges.value, podCIDRs)
	var sets []string
	for _, cidr := range podCIDRs {
		sets = append(sets, `[{"subnet":"`+cidr.String()+`"}]`)
	}
	if u.Main == "flannel" && len(sets) > 0 {
		ipam.Ranges.value = value("[" + strings.Join(sets, ",") + "]")
	}
	return ipam
}

// Filled returns the JSON of the plugin that calls the IPAM, with the pod CIDRs in place of Calico's placeholders.
func (u Usage) Filled(podCIDRs []netip.Prefix) []byte { return withPodCIDRs(u.plugin.whole, podCIDRs) }

func withPodCIDRs(text value, podCIDRs []netip.Prefix) value {
	for _, cidr := range podCIDRs {
		placeholder := podCIDRv6
		if cidr.Addr().Is4() {
			placeholder = podCIDRv4
		}
		text = replaceFold(text, placeholder, strconv.Quote(cidr.String()))
	}
	return text
}

// replaceFold replaces old in any case of letters. The package regexp would slow the plugin's start.
func replaceFold(text value, old, replacement string) (replaced value) {
	for len(text) > 0 {
		if len(text) >= len(old) && bytes.EqualFold(text[:len(old)], []byte(old)) {
			replaced = append(replaced, replacement...)
			text = text[len(old):]
		} else {
			replaced, text = append(replaced, text[0]), text[1:]
		}
	}
	return replaced
}

// SamplePodCIDRs returns documentation prefixes, which stand in for the ranges that only a node knows.
func SamplePodCIDRs() []netip.Prefix {
	return []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24"), netip.MustParsePrefix("2001:db8::/64")}
}
