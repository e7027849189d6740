package report

import (
	"cmp"
	"io"
	"net/netip"
	"time"

	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/internal/table"
	"github.com/ipamlocal/ipam-local/store"
)

// Withheld is an address that is cooling or set aside. The fields are documented output.
type Withheld struct {
	Network     store.Network     `json:"network"`
	DataDir     string            `json:"dataDir"`
	Address     netip.Addr        `json:"address"`
	State       node.State        `json:"state"`
	LeftSeconds int64             `json:"leftSeconds"`
	Owner       store.ContainerID `json:"owner"`
	Pod         *Pod              `json:"pod"`
}

// WithheldTable writes one line for each address, and nothing if there are none.
func (st Style) WithheldTable(w io.Writer, list []Withheld) error {
	return st.Write(w, []string{"NETWORK", "ADDRESS", "STATE", "LEFT", "FOR POD", "LAST OWNER"},
		func(yield func([]table.Cell) bool) {
			for _, a := range list {
				left := shortDuration(time.Duration(a.LeftSeconds) * time.Second)
				if !yield(table.Cells(string(a.Network), a.Address.String(), string(a.State), left,
					cmp.Or(a.Pod.fullName(), "-"), st.Owner(a.Owner))) {
					return
				}
			}
		})
}
