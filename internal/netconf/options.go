package netconf

import (
	"cmp"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/period"
)

// OurKeys returns the keys under ipam that host-local ignores.
func OurKeys() []string {
	return slices.Sorted(slices.Values(append(TuningKeys(), "exclude", "requestOnly", "sharedRange", "statusFailsWhenFull")))
}

// readOurKeys returns an error or nil for each of them, so that a check can list all that is wrong.
func (c *Config) readOurKeys(ipam ipamKeys, defaults Defaults) (errs []error) {
	c.Tuning, errs = readTuning(ipam.tuningKeys, defaults, c.Network)
	c.LockTimeout, c.Options = c.LockWait, c.Keeping
	var err error
	c.StatusFailsWhenFull, err = boolean("statusFailsWhenFull", ipam.StatusFailsWhenFull.value, false)
	exclude, excludeErrs := addressList("exclude", ipam.Exclude.value)
	requestOnly, requestErrs := addressList("requestOnly", ipam.RequestOnly.value)
	notInTurn := iprange.Merge(slices.Concat(exclude, requestOnly))
	onRequest := iprange.Difference(requestOnly, exclude)
	for i := range c.Sets {
		c.Sets[i].Exclude, c.Sets[i].RequestOnly = notInTurn, onRequest
	}
	return slices.Concat(errs, []error{err}, excludeErrs, requestErrs)
}

// strayRequestOnly refuses each entry that lies in none of the subnets, if those are known.
func strayRequestOnly(ipam ipamKeys, sets []iprange.Set) (errs []error) {
	list, _ := asList("", ipam.RequestOnly.value, MaxExcludes)
	if len(list) == 0 || len(sets) == 0 {
		return nil
	}
	subnets := iprange.Sets(sets).Subnets()
	for i, item := range list {
		key := itemKey("requestOnly", i)
		span, err := addressSpan(key, item)
		if around, _ := subnets.Find(span.First); err == nil && !around.Contains(span.Last) {
			errs = append(errs, invalid(key, item,
				"want an address or a CIDR that lies in one of the network's subnets"))
		}
	}
	return errs
}

// readResultKeys reads host-local's keys that only go into the result. It returns an error or nil for each.
func (c *Config) readResultKeys(ipam ipamKeys) []error {
	var resolvConfErr, routesErr error
	c.ResolvConf, resolvConfErr = asString("ipam.resolvConf", ipam.ResolvConf)
	c.Routes, routesErr = readRoutes(ipam.Routes.value)
	return []error{resolvConfErr, routesErr}
}

func readRoutes(v value) ([]*types.Route, error) {
	const key, want = "ipam.routes", `want a list such as [{"dst": "0.0.0.0/0"}]`
	if err := checkLength(key, v, MaxRoutes); err != nil {
		return nil, err
	}
	routes, err := decode[[]*types.Route](key, v, want)
	if err == nil && slices.Contains(routes, nil) {
		return nil, invalid(key, v, want)
	}
	return routes, err
}

// textOrNumber returns a string's text, or any other value as it is written.
func textOrNumber(raw value) string {
	if text, err := asString("", raw); err == nil {
		return text
	}
	return clip(raw)
}

// duration reads a Go duration, or a number of seconds with or without quotes. With
// an error it returns fallback.
func duration(key string, raw value, fallback time.Duration) (time.Duration, error) {
	if raw == nil {
		return fallback, nil
	}
	text := textOrNumber(raw)
	if d, ok := period.Parse(text); ok {
		return d, nil
	}
	if s, err := strconv.ParseFloat(text, 64); err == nil && s >= 0 && s < math.MaxInt64/float64(time.Second) {
		return time.Duration(s * float64(time.Second)), nil
	}
	return fallback, invalid("ipam."+key, raw,
		`want a duration such as "30s", "24h" or "7d", or a number of seconds, and not below zero`)
}

// historySize reads a size in the forms that Kubernetes and people use. With an error
// it returns the default.
func historySize(raw value) (int64, error) {
	if raw == nil {
		return eventlog.DefaultSize, nil
	}
	text := textOrNumber(raw)
	number := strings.TrimRight(text, "KMGkiB ")
	units := map[string]float64{"": 1, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "Ki": 1 << 10, "Mi": 1 << 20,
		"Gi": 1 << 30}
	unit, known := units[strings.TrimSuffix(strings.TrimSpace(text[len(number):]), "B")]
	n, err := strconv.ParseFloat(number, 64)
	if size := n * unit; known && err == nil && (size == 0 || (size >= eventlog.MinSize && size <= MaxHistory)) {
		return int64(size), nil
	}
	return eventlog.DefaultSize, invalid("ipam.history", raw,
		`want a size from "64KiB" to "4GiB", such as "16MiB", "16MB" or a number of bytes, or 0 for none`)
}

func boolean(key string, raw value, fallback bool) (bool, error) {
	if raw == nil {
		return fallback, nil
	}
	return decode[bool]("ipam."+key, raw, "want true or false, without quotes")
}

func policy(raw value) (Policy, error) {
	if raw == nil {
		return Strict, nil
	}
	text, err := asString("ipam.cooldownPolicy", raw)
	if p := Policy(text); err == nil && (p == Strict || p == BestEffort || p == Wait) {
		return p, nil
	}
	return Strict, invalid("ipam.cooldownPolicy", raw, `want "strict", "wait" or "bestEffort"`)
}

func itemKey(list string, i int) string { return "ipam." + list + "[" + strconv.Itoa(i) + "]" }

// addressList reads a list of addresses and CIDRs, and returns an error for each entry that is wrong.
func addressList(key string, v value) (spans []iprange.Span, errs []error) {
	list, err := asList("ipam."+key, v, MaxExcludes)
	for i, item := range list {
		if span, err := addressSpan(itemKey(key, i), item); err != nil {
			errs = append(errs, err)
		} else {
			spans = append(spans, span)
		}
	}
	return spans, append(errs, err)
}

func addressSpan(key string, item value) (iprange.Span, error) {
	text, err := asString(key, item)
	if a, ok := parseAddr(text); ok || err != nil {
		return iprange.One(a), err
	}
	p, err := netip.ParsePrefix(text)
	switch {
	case err != nil || p.Addr().Is4In6():
		return iprange.Span{}, invalid(key, item, "want an address or a CIDR")
	case p != p.Masked():
		// Either reading could be meant, and the narrow one would hand
		// out addresses that the admin wanted kept.
		return iprange.Span{}, invalid(key, item,
			fmt.Sprintf("host bits are set; write %s or %s", p.Masked(), p.Addr()))
	}
	return iprange.SpanOf(p), nil
}

// parseAddr accepts what net.ParseIP does: no zone, and IPv4 in either form.
func parseAddr(text string) (netip.Addr, bool) {
	a, err := netip.ParseAddr(text)
	return a.Unmap(), err == nil && a.Zone() == ""
}

func firstError(errs []error) error { return cmp.Or(errs...) }
