// Package netconf reads the IPAM part of a CNI network config and normalises it
// once, for the plugin and for ipam-gc's reports.
package netconf

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/iprange"
	"github.com/ipamlocal/ipam-local/internal/link"
)

// Defaults of the keys that host-local lacks.
const (
	DefaultCooldown    = 30 * time.Second
	DefaultLockTimeout = 30 * time.Second
)

// Limits, far above any real config, so that a wrong one is refused quickly.
const (
	// MaxSize leaves room for a GC call that lists 100,000 attachments.
	MaxSize = 16 << 20
	// MaxRanges counts all range sets together. Overlaps are checked pairwise.
	MaxRanges = 1024
	// MaxExcludes bounds the settings that every ADD compares and stores.
	MaxExcludes = 65536
	// MaxRoutes bounds the result.
	MaxRoutes = 16384
	// MaxHistory is the largest value of the key history.
	MaxHistory = 4 << 30
	// These two are Linux's.
	maxName, maxPath = 255, 4096
)

// Policy says what ADD does when only cooling addresses remain.
type Policy string

// The values of cooldownPolicy.
const (
	Strict     Policy = "strict"
	BestEffort Policy = "bestEffort"
	Wait       Policy = "wait"
)

// Location is all that DEL, CHECK and GC need: where the reservations are.
type Location struct {
	Network     ident.Network
	DataDir     string
	LockTimeout time.Duration
	Options     Keeping
}

// Keeping is what every call that releases an address must keep in the side state.
// It converts to the store's Options.
type Keeping struct {
	HistorySize int64
	Sticky      time.Duration
}

// Config is a checked network config.
type Config struct {
	Location
	Settings
	CNIVersion          string
	Routes              []*types.Route
	ResolvConf          string
	Requested           []netip.Addr
	StatusFailsWhenFull bool

	plugin pluginKeys
}

// Settings is the part of a config that decides which addresses can be had.
type Settings struct {
	Sets []iprange.Set
	// SharedRange names the IPAMRange that Sets come from, or is "" for ranges of the node's own.
	SharedRange ident.RangeName
	// Link is what the main plugin attaches pods to.
	Link link.Link
	Tuning
}

// document is a config with its location read and the rest untouched.
type document struct {
	Location
	top  pluginKeys
	ipam ipamKeys
}

func open(data []byte) (doc document, err error) {
	if doc.top, err = asPlugin("network config", data); err != nil {
		return doc, err
	}
	if doc.top.IPAM.value == nil {
		return doc, refuse("ipam", "IPAM config missing 'ipam' key", "")
	}
	if doc.ipam, err = asObject[ipamKeys]("ipam", doc.top.IPAM.value); err != nil {
		return doc, err
	}
	name, err := asString("name", doc.top.Name)
	if err != nil {
		return doc, err
	}
	if len(name) > maxName {
		return doc, invalid("name", doc.top.Name, "want at most 255 bytes, since it names a directory")
	}
	doc.Network = ident.Network(name)
	doc.DataDir, err = dataDir(doc.ipam)
	return doc, err
}

func dataDir(ipam ipamKeys) (string, error) {
	dir, err := asString("ipam.dataDir", ipam.DataDir)
	if len(dir) > maxPath {
		err = invalid("ipam.dataDir", ipam.DataDir, "want a shorter path")
	}
	return cmp.Or(dir, ident.DefaultDataDir), err
}

// Locate reads only where the reservations are. Nothing else in a config may
// stand in the way of a DEL, so a bad value of any other key gives its default.
func Locate(data []byte, defaults Defaults) (Location, error) {
	doc, err := open(data)
	if err != nil {
		return Location{}, err
	}
	tuning, _ := readTuning(doc.ipam.tuningKeys, defaults, doc.Network)
	doc.LockTimeout, doc.Options = tuning.LockWait, tuning.Keeping
	return doc.Location, nil
}

// ParseForStatus checks only our own keys. host-local's STATUS passes whatever the
// config, and runtimes send it before anyone has filled in a subnet such as
// "usePodCidr". Ranges that cannot be read are left out.
func ParseForStatus(data []byte, defaults Defaults) (*Config, error) {
	doc, err := open(data)
	if err != nil {
		return new(Config), nil
	}
	c := &Config{Location: doc.Location}
	if sets, err := rangeSets(doc.ipam, keysOf[callKeys](doc.top.RuntimeConfig.value).IPRanges.value, "1.1.0"); err == nil {
		c.Sets = sets
	}
	return c, firstError(c.readOurKeys(doc.ipam, defaults))
}

// Parse checks a whole config. It may have no ranges: only ADD needs them.
func Parse(data []byte, defaults Defaults) (*Config, error) {
	doc, err := open(data)
	if err != nil {
		return nil, err
	}
	c := &Config{Location: doc.Location, plugin: doc.top}
	c.Link = linkOf(doc.top)
	if c.CNIVersion, err = asString("cniVersion", doc.top.CNIVersion); err != nil {
		return nil, err
	}
	runtimeConfig, err := asObject[callKeys]("runtimeConfig", doc.top.RuntimeConfig.value)
	if err != nil {
		return nil, err
	}
	if c.Requested, err = requested(doc.top, runtimeConfig); err != nil {
		return nil, err
	}
	if c.SharedRange, err = sharedRange(doc.ipam, runtimeConfig.IPRanges.value); err != nil {
		return nil, err
	}
	if c.Sets, err = rangeSets(doc.ipam, runtimeConfig.IPRanges.value, c.CNIVersion); err != nil {
		return nil, err
	}
	errs := slices.Concat(c.readOurKeys(doc.ipam, defaults), c.readResultKeys(doc.ipam),
		strayRequestOnly(doc.ipam, c.Sets))
	if err := cmp.Or(firstError(errs), checkNoGateway(doc.top, c.Sets)); err != nil {
		return nil, err
	}
	return c, nil
}
