package netconf

import (
	"encoding/json"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/ipamlocal/ipam-local/internal/iprange"
)

// readOptions reads the keys under ipam that are not ranges.
func (c *Config) readOptions(ipam object) (err error) {
	if c.Cooldown, err = duration(ipam, "cooldown", DefaultCooldown); err != nil {
		return err
	}
	if c.LockTimeout, err = duration(ipam, "lockTimeout", DefaultLockTimeout); err != nil {
		return err
	}
	if c.Policy, err = policy(ipam.get("cooldownPolicy")); err != nil {
		return err
	}
	if c.Reclaim, err = boolean(ipam, "reclaim", true); err != nil {
		return err
	}
	if c.StatusFailsWhenFull, err = boolean(ipam, "statusFailsWhenFull", false); err != nil {
		return err
	}
	if c.ResolvConf, err = asString("ipam.resolvConf", ipam.get("resolvConf")); err != nil {
		return err
	}
	const wantRoutes = `want a list such as [{"dst": "0.0.0.0/0"}]`
	if c.Routes, err = decode[[]*types.Route]("ipam.routes", ipam.get("routes"), wantRoutes); err != nil {
		return err
	}
	if slices.Contains(c.Routes, nil) {
		return invalid("ipam.routes", ipam.get("routes"), wantRoutes)
	}
	exclude, err := excluded(ipam.get("exclude"))
	for i := range c.Sets {
		c.Sets[i].Exclude = exclude
	}
	return err
}

// duration reads a Go duration, or a number of seconds with or without quotes.
func duration(ipam object, key string, fallback time.Duration) (time.Duration, error) {
	raw := ipam.get(key)
	if raw == nil {
		return fallback, nil
	}
	text, err := asString(key, raw)
	if err != nil {
		text = string(raw)
	}
	if d, err := time.ParseDuration(text); err == nil && d >= 0 {
		return d, nil
	}
	if s, err := strconv.ParseFloat(text, 64); err == nil && s >= 0 && s < math.MaxInt64/float64(time.Second) {
		return time.Duration(s * float64(time.Second)), nil
	}
	return 0, invalid("ipam."+key, raw, `want a duration such as "30s", or a number of seconds, and not below zero`)
}

func boolean(ipam object, key string, fallback bool) (bool, error) {
	raw := ipam.get(key)
	if raw == nil {
		return fallback, nil
	}
	return decode[bool]("ipam."+key, raw, "want true or false, without quotes")
}

func policy(raw json.RawMessage) (Policy, error) {
	if raw == nil {
		return Strict, nil
	}
	text, err := asString("ipam.cooldownPolicy", raw)
	if p := Policy(text); err == nil && (p == Strict || p == BestEffort) {
		return p, nil
	}
	return "", invalid("ipam.cooldownPolicy", raw, `want "strict" or "bestEffort"`)
}

func excluded(raw json.RawMessage) (iprange.Spans, error) {
	list, err := asList("ipam.exclude", raw)
	if err != nil {
		return nil, err
	}
	if len(list) > MaxExcludes {
		return nil, &Error{Msg: fmt.Sprintf("ipam.exclude has %d entries; the limit is %d", len(list), MaxExcludes)}
	}
	spans := make([]iprange.Span, len(list))
	for i, item := range list {
		key := "ipam.exclude[" + strconv.Itoa(i) + "]"
		text, err := asString(key, item)
		if err != nil {
			return nil, err
		}
		if a, ok := parseAddr(text); ok {
			spans[i] = iprange.One(a)
			continue
		}
		p, err := netip.ParsePrefix(text)
		switch {
		case err != nil || p.Addr().Is4In6():
			return nil, invalid(key, item, "want an address or a CIDR")
		case p != p.Masked():
			// Either reading could be meant, and the narrow one would hand
			// out addresses that the admin wanted kept.
			return nil, invalid(key, item, fmt.Sprintf("host bits are set; write %s or %s", p.Masked(), p.Addr()))
		}
		spans[i] = iprange.SpanOf(p)
	}
	return iprange.Merge(spans), nil
}

// parseAddr accepts what net.ParseIP does: no zone, and IPv4 in either form.
func parseAddr(text string) (netip.Addr, bool) {
	a, err := netip.ParseAddr(text)
	return a.Unmap(), err == nil && a.Zone() == ""
}
