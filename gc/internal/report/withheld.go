package report

import (
	"cmp"
	"io"
	"time"

	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// WithheldTable writes one line for each address, and nothing if there are none.
func (st Style) WithheldTable(w io.Writer, list []output.Withheld) error {
	return st.Write(w, []string{"NETWORK", "ADDRESS", "STATE", "LEFT", "FOR POD", "LAST OWNER"},
		func(yield func([]table.Cell) bool) {
			for _, a := range list {
				left := shortDuration(time.Duration(a.LeftSeconds) * time.Second)
				if !yield(table.Cells(string(a.Network), a.Address.String(), string(a.State), left,
					cmp.Or(a.Pod.FullName(), "-"), table.Owner(a.Owner))) {
					return
				}
			}
		})
}
