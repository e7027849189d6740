// Package config reads and checks the controller's flags.
package config

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/ipamlocal/ipam-local/controller/internal/kube/boot"
	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/cidrpool"
)

// Family is a value of --primary-family.
type Family string

// The two families.
const (
	IPv4 Family = "ipv4"
	IPv6 Family = "ipv6"
)

// FamilyOf returns a prefix's family.
func FamilyOf(prefix netip.Prefix) Family {
	if prefix.Addr().Is4() {
		return IPv4
	}
	return IPv6
}

// Config is the checked flags.
type Config struct {
	boot.Flags
	DryRun bool

	// Pools are those of --pools, and then that of --cluster-cidrs.
	Pools    []cidrpool.Pool
	Services []netip.Prefix
	// EC2 means that IPv6 blocks are delegated prefixes.
	EC2     bool
	Primary Family
}

const usage = `ipam-controller gives each Node its pod CIDRs.

  ipam-controller --cluster-cidrs 10.244.0.0/16,fd00:244::/48 --service-cidrs 10.96.0.0/12
  ipam-controller --pools pools.yaml --dry-run
  ipam-controller --cluster-cidrs 10.244.0.0/16 --ipv6-source ec2-prefix --primary-family ipv6

`

// Parse reads args. For --help it writes to help, and returns flag.ErrHelp.
func Parse(args []string, help io.Writer) (c Config, err error) {
	flags := flag.NewFlagSet("", flag.ContinueOnError)
	c.Add(flags)
	list := func(name, usage string) *[]string {
		items := new([]string)
		flags.Func(name, usage, func(value string) error {
			*items = append(*items, strings.Fields(strings.ReplaceAll(value, ",", " "))...)
			return nil
		})
		return items
	}
	cidrs := list("cluster-cidrs", "a last pool, for every Node, with at most one of each family, as `CIDR,CIDR`")
	poolsFile := flags.String("pools", "", "a YAML or JSON `FILE` of pools, which may select Nodes by label")
	flags.BoolVar(&c.DryRun, "dry-run", false,
		"print each pool's use and what each waiting Node would get, and write nothing")
	masks := list("node-cidr-mask-sizes",
		"the mask of a Node's block, one for each cluster CIDR, as `BITS,BITS` (default 24 for IPv4, 64 for IPv6)")
	services := list("service-cidrs", "never handed out, as `CIDR,CIDR`")
	source := flags.String("ipv6-source", "pool", "where IPv6 blocks come from: `pool|ec2-prefix`")
	primary := flags.String("primary-family", "",
		"which CIDR comes first: `ipv4|ipv6` (default: that of the first cluster CIDR)")
	if err := c.Parse(flags, args, usage, help); err != nil || c.Version {
		return c, err
	}
	if *source != "pool" && *source != "ec2-prefix" {
		return c, fmt.Errorf("--ipv6-source is %q, and must be pool or ec2-prefix", *source)
	}
	c.EC2, c.Primary = *source == "ec2-prefix", Family(*primary)
	if c.Services, err = prefixes("--service-cidrs", *services); err != nil {
		return c, err
	}
	last, err := lastPool(*cidrs, *masks)
	if err != nil {
		return c, err
	}
	if *poolsFile != "" {
		if c.Pools, err = readPools(*poolsFile); err != nil {
			return c, err
		}
	}
	if len(last.Ranges) > 0 {
		c.Pools = append(c.Pools, last)
	}
	cidrpool.MarkMixed(c.Pools)
	return c, c.settleFamilies()
}

// LabelKeys returns those that the pools select by.
func (c Config) LabelKeys() (keys []string) {
	for _, p := range c.Pools {
		keys = slices.AppendSeq(keys, maps.Keys(p.Selector))
	}
	slices.Sort(keys)
	return slices.Compact(keys)
}

func parsePrefix(text string) (netip.Prefix, error) {
	prefix, err := netip.ParsePrefix(text)
	if err != nil || prefix.Addr().Is4In6() {
		return prefix, fmt.Errorf("%q is not a CIDR, such as 10.244.0.0/16 or fd00:244::/48", text)
	}
	if prefix != prefix.Masked() {
		return prefix, fmt.Errorf("%s has host bits set; its network is %s", text, prefix.Masked())
	}
	return prefix, nil
}

func prefixes(flag string, texts []string) (all []netip.Prefix, err error) {
	for _, text := range texts {
		prefix, err := parsePrefix(text)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", flag, err)
		}
		all = append(all, prefix)
	}
	return all, nil
}

// rangeOf takes "" for the default mask.
func rangeOf(cidr netip.Prefix, mask string) (cidrpool.Range, error) {
	r := cidrpool.Range{CIDR: cidr, Bits: map[Family]int{IPv4: 24, IPv6: 64}[FamilyOf(cidr)]}
	if mask == "auto" {
		r.Bits = cidrpool.Auto
	} else if mask != "" {
		bits, err := strconv.ParseUint(strings.TrimPrefix(mask, "/"), 10, 8)
		r.Bits = int(bits)
		if err != nil || r.Bits > cidr.Addr().BitLen() {
			return r, fmt.Errorf("%q is not a mask for %s", mask, cidr)
		}
	}
	if smallest := r.For(1).Bits; smallest < cidr.Bits() {
		return r, fmt.Errorf("/%d is shorter than the mask of its pool, %s", smallest, cidr)
	}
	return r, nil
}

// lastPoolName cannot be that of a pool in a file.
const lastPoolName = "--cluster-cidrs"

func lastPool(texts, masks []string) (p cidrpool.Pool, _ error) {
	cidrs, err := prefixes(lastPoolName, texts)
	if err != nil {
		return p, err
	}
	if len(masks) > 0 && len(masks) != len(cidrs) {
		return p, fmt.Errorf(
			"--node-cidr-mask-sizes has %d masks %v, and --cluster-cidrs has %d CIDRs %v; give one for each",
			len(masks), masks, len(cidrs), cidrs)
	}
	p.Name = lastPoolName
	masks = append(masks, make([]string, len(cidrs))...)
	for i, cidr := range cidrs {
		r, err := rangeOf(cidr, masks[i])
		if err != nil {
			return p, fmt.Errorf("--node-cidr-mask-sizes: %w of --cluster-cidrs", err)
		}
		p.Ranges = append(p.Ranges, r)
	}
	return p, nil
}

// settleFamilies checks that each family of a pool has one source, and puts the primary first.
func (c *Config) settleFamilies() error {
	switch {
	case c.Primary != "" && c.Primary != IPv4 && c.Primary != IPv6:
		return fmt.Errorf("--primary-family is %q, and must be ipv4 or ipv6", c.Primary)
	case len(c.Pools) == 0 && !c.EC2:
		return errors.New("there is nothing to hand out; give --pools, --cluster-cidrs or --ipv6-source ec2-prefix")
	case len(c.Pools) == 0 && c.Primary == IPv4:
		return errors.New("--primary-family is ipv4, but --cluster-cidrs has no pool of that family")
	}
	var ledger cidrpool.Ledger
	ledger.Record(cidrpool.Services, c.Services)
	for _, p := range c.Pools {
		name, sources := "pool "+p.Name, map[Family]string{}
		if p.Name == lastPoolName {
			name = p.Name
		}
		if c.EC2 {
			sources[IPv6] = "--ipv6-source ec2-prefix"
		}
		for _, r := range p.Ranges {
			family, smallest := FamilyOf(r.CIDR), r.For(1)
			if other := sources[family]; other != "" {
				return fmt.Errorf("%s %s and %s are two sources of the same family, %s; keep one", name, r.CIDR,
					other, family)
			}
			if p.Name == lastPoolName && ledger.Used(smallest) == smallest.Capacity() {
				return fmt.Errorf("--service-cidrs %v leave no block of %s %s", c.Services, name, r.CIDR)
			}
			sources[family] = r.CIDR.String()
		}
		if c.Primary != "" && sources[c.Primary] == "" {
			return fmt.Errorf("--primary-family is %s, but %s has no pool of that family", c.Primary, name)
		}
		if FamilyOf(p.Ranges[0].CIDR) != cmp.Or(c.Primary, FamilyOf(c.Pools[0].Ranges[0].CIDR)) {
			slices.Reverse(p.Ranges)
		}
	}
	return nil
}
