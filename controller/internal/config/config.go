// Package config reads and checks the controller's flags.
package config

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/netip"
	"strconv"
	"strings"

	"github.com/ipamlocal/ipam-local/controller/internal/pool"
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
	Kubeconfig     string
	LeaderElect    bool
	LeaseNamespace string
	QPS            float64
	Burst          int
	MetricsAddress string
	ProbeAddress   string
	Version        bool

	Pools    []pool.Pool
	Services []netip.Prefix
	// EC2 means that IPv6 blocks are delegated prefixes.
	EC2     bool
	Primary Family
}

const usage = `ipam-controller gives each Node its pod CIDRs.

  ipam-controller --cluster-cidrs 10.244.0.0/16,fd00:244::/48 --service-cidrs 10.96.0.0/12
  ipam-controller --cluster-cidrs 10.244.0.0/16 --ipv6-source ec2-prefix --primary-family ipv6

`

// Parse reads args. For --help it writes to help, and returns flag.ErrHelp.
func Parse(args []string, help io.Writer) (c Config, err error) {
	flags := flag.NewFlagSet("", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	list := func(name, usage string) *[]string {
		items := new([]string)
		flags.Func(name, usage, func(value string) error {
			*items = append(*items, strings.Fields(strings.ReplaceAll(value, ",", " "))...)
			return nil
		})
		return items
	}
	cidrs := list("cluster-cidrs", "the pools, at most one of each family, as `CIDR,CIDR`")
	masks := list("node-cidr-mask-sizes", "the mask of a Node's block, one for each cluster CIDR, as `BITS,BITS` (default 24 for IPv4, 64 for IPv6)")
	services := list("service-cidrs", "never handed out, as `CIDR,CIDR`")
	source := flags.String("ipv6-source", "pool", "where IPv6 blocks come from: `pool|ec2-prefix`")
	primary := flags.String("primary-family", "", "which CIDR comes first: `ipv4|ipv6` (default: that of the first cluster CIDR)")
	flags.StringVar(&c.Kubeconfig, "kubeconfig", "", "the cluster's `FILE` (default: $KUBECONFIG, ~/.kube/config, then the pod's service account)")
	flags.BoolVar(&c.LeaderElect, "leader-elect", true, "work only while holding the Lease")
	flags.StringVar(&c.LeaseNamespace, "leader-elect-namespace", "kube-system", "the `NAMESPACE` of the Lease")
	flags.Float64Var(&c.QPS, "kube-api-qps", 50, "`REQUESTS` a second for Nodes, and as many for Events")
	flags.IntVar(&c.Burst, "kube-api-burst", 100, "`REQUESTS` in a burst")
	flags.StringVar(&c.MetricsAddress, "metrics-bind-address", "0", "serve /metrics on `HOST:PORT`; 0 is off")
	flags.StringVar(&c.ProbeAddress, "health-probe-bind-address", "0", "serve /healthz and /readyz on `HOST:PORT`; 0 is off")
	flags.BoolVar(&c.Version, "version", false, "print the version")

	switch err := flags.Parse(args); {
	case errors.Is(err, flag.ErrHelp):
		var defaults strings.Builder
		flags.SetOutput(&defaults)
		flags.PrintDefaults()
		_, _ = io.WriteString(help, usage+strings.ReplaceAll(defaults.String(), "  -", "  --"))
		return c, err
	case err != nil || c.Version:
		return c, err
	case flags.NArg() > 0:
		return c, fmt.Errorf("unexpected argument %q; join lists with commas, and write --leader-elect=false with its =", flags.Arg(0))
	case *source != "pool" && *source != "ec2-prefix":
		return c, fmt.Errorf("--ipv6-source is %q, and must be pool or ec2-prefix", *source)
	case !(c.QPS > 0) || c.Burst < 1:
		return c, fmt.Errorf("--kube-api-qps %v and --kube-api-burst %d must be above 0", c.QPS, c.Burst)
	}
	c.EC2, c.Primary = *source == "ec2-prefix", Family(*primary)
	if c.Services, err = prefixes("--service-cidrs", *services); err != nil {
		return c, err
	}
	if c.Pools, err = pools(*cidrs, *masks); err != nil {
		return c, err
	}
	return c, c.settleFamilies()
}

func prefixes(flag string, texts []string) (all []netip.Prefix, err error) {
	for _, text := range texts {
		prefix, err := netip.ParsePrefix(text)
		if err != nil || prefix.Addr().Is4In6() {
			return nil, fmt.Errorf("%s: %q is not a CIDR, such as 10.244.0.0/16 or fd00:244::/48", flag, text)
		} else if prefix != prefix.Masked() {
			return nil, fmt.Errorf("%s: %s has host bits set; its network is %s", flag, text, prefix.Masked())
		}
		all = append(all, prefix)
	}
	return all, nil
}

func pools(texts, masks []string) (all []pool.Pool, err error) {
	cidrs, err := prefixes("--cluster-cidrs", texts)
	if err != nil {
		return nil, err
	} else if len(masks) > 0 && len(masks) != len(cidrs) {
		return nil, fmt.Errorf("--node-cidr-mask-sizes has %d masks %v, and --cluster-cidrs has %d CIDRs %v; give one for each", len(masks), masks, len(cidrs), cidrs)
	}
	for i, cidr := range cidrs {
		bits := map[Family]int{IPv4: 24, IPv6: 64}[FamilyOf(cidr)]
		if len(masks) > 0 {
			if bits, err = strconv.Atoi(strings.TrimPrefix(masks[i], "/")); err != nil || bits > cidr.Addr().BitLen() {
				return nil, fmt.Errorf("--node-cidr-mask-sizes: %q is not a mask for %s of --cluster-cidrs", masks[i], cidr)
			}
		}
		if bits < cidr.Bits() {
			return nil, fmt.Errorf("--node-cidr-mask-sizes: /%d is shorter than the mask of its pool, %s of --cluster-cidrs", bits, cidr)
		}
		all = append(all, pool.Pool{CIDR: cidr, Bits: bits})
	}
	return all, nil
}

// settleFamilies checks that each family has at most one source, and picks the primary.
func (c *Config) settleFamilies() error {
	var ledger pool.Ledger
	ledger.Record(pool.Services, c.Services)
	sources := map[Family]string{}
	if c.EC2 {
		sources[IPv6] = "--ipv6-source ec2-prefix"
	}
	for _, p := range c.Pools {
		family := FamilyOf(p.CIDR)
		if other := sources[family]; other != "" {
			return fmt.Errorf("--cluster-cidrs %s and %s are two sources of the same family, %s; keep one", p.CIDR, other, family)
		} else if ledger.Used(p) == p.Capacity() {
			return fmt.Errorf("--service-cidrs %v leave no block of --cluster-cidrs %s", c.Services, p.CIDR)
		}
		sources[family], c.Primary = p.CIDR.String(), cmp.Or(c.Primary, family)
	}
	switch c.Primary = cmp.Or(c.Primary, IPv6); {
	case c.Primary != IPv4 && c.Primary != IPv6:
		return fmt.Errorf("--primary-family is %q, and must be ipv4 or ipv6", c.Primary)
	case len(sources) == 0:
		return errors.New("there is nothing to hand out; give --cluster-cidrs or --ipv6-source ec2-prefix")
	case sources[c.Primary] == "":
		return fmt.Errorf("--primary-family is %s, but --cluster-cidrs has no pool of that family", c.Primary)
	}
	return nil
}
