package output

import (
	"slices"

	"github.com/ipamlocal/ipam-local/internal/eventlog"
	"github.com/ipamlocal/ipam-local/internal/ident"
)

// Status is the output of status.
type Status struct {
	Outcome
	Networks []Network `json:"networks"`
	Plugin   Installed `json:"plugin"`
}

// Network is how full one is. Its settings are null or empty if they are unknown.
type Network struct {
	Network         ident.Network               `json:"network"`
	DataDir         string                      `json:"dataDir"`
	RangesFrom      string                      `json:"rangesFrom"`
	SharedRange     ident.RangeName             `json:"sharedRange,omitempty"`
	Outward         bool                        `json:"outward,omitempty"`
	CooldownSeconds *float64                    `json:"cooldownSeconds"`
	CooldownPolicy  string                      `json:"cooldownPolicy"`
	RangeSets       []RangeSet                  `json:"rangeSets"`
	Outside         Count                       `json:"outside"`
	OnRequest       Count                       `json:"onRequest,omitzero"`
	Settings        []Setting                   `json:"settings,omitempty"`
	Verdicts        map[Verdict]int             `json:"verdicts"`
	Orphans         int                         `json:"orphans"`
	StickySeconds   float64                     `json:"stickySeconds"`
	Reclaims        uint64                      `json:"reclaims"`
	LostDELs        uint64                      `json:"lostDels"`
	RefusedADDs     map[eventlog.Counter]uint64 `json:"refusedAdds"`
	FailedLooks     uint64                      `json:"failedLooks"`
	Shared          bool                        `json:"shared"`
	OtherMachines   []string                    `json:"otherMachines,omitempty"`
	Advice          []string                    `json:"advice"`
}

// Count is a number of reservations. Leaked is null if the document is not complete.
type Count struct {
	Used   int  `json:"used"`
	Leaked *int `json:"leaked"`
}

// RangeSet is how full one is. Capacity and Free are decimal strings, as the size
// of an IPv6 range does not fit the numbers of most JSON readers.
type RangeSet struct {
	Ranges   []string `json:"ranges"`
	Capacity string   `json:"capacity"`
	Count
	Cooling  int    `json:"cooling"`
	Free     string `json:"free"`
	SetAside int    `json:"setAside"`
	// Unreserved of the used addresses have no file.
	Unreserved int `json:"unreserved"`
}

// Setting is a key of ipam-local's, and where its value came from.
type Setting struct {
	// Key is its name under ipam.
	Key string `json:"key"`
	// Value is the one that is in force.
	Value string `json:"value"`
	// Origin is where that was set.
	Origin string `json:"from"`
}

// Plugin is the output of plugin.
type Plugin struct {
	Outcome
	Installed
}

// Installed is what a runtime would run for each IPAM type.
type Installed struct {
	HostLocal Binary `json:"hostLocal"`
	IPAMLocal Binary `json:"ipamLocal"`
	// OtherCopies are those of host-local that Multus runs in place of the runtime's.
	OtherCopies []Binary `json:"otherCopies,omitempty"`
	// StockKept is whether ipam-local has been put in host-local's place, and not taken out since.
	StockKept bool `json:"stockKept"`
	ByAgent   bool `json:"byAgent"`
}

// Binary is a plugin on the disk.
type Binary struct {
	Path    string  `json:"path"`
	Kind    Program `json:"plugin"`
	Version string  `json:"version"`
}

// Program is which one has a plugin's name.
type Program string

// The programs. Anything that is not ipam-local counts as host-local.
const (
	IPAMLocal Program = "ipam-local"
	HostLocal Program = "host-local"
	NoProgram Program = "none"
)

// NotSwapped returns the first copy of host-local that is not ipam-local, if there is one.
func (s Installed) NotSwapped() (Binary, bool) {
	copies := append([]Binary{s.HostLocal}, s.OtherCopies...)
	i := slices.IndexFunc(copies, func(b Binary) bool { return b.Kind != IPAMLocal })
	return copies[max(i, 0)], i >= 0
}

// Drifted reports whether something has undone an enable.
func (s Installed) Drifted() bool {
	_, found := s.NotSwapped()
	return s.StockKept && found
}

// FlatFile is whereabouts' own config on a node. Path is empty if there is none.
type FlatFile struct {
	Outcome
	Path string `json:"path"`
	Text string `json:"text"`
}
