// Package report renders findings and usage as tables and as JSON.
package report

import (
	"fmt"
	"math/big"
	"strconv"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/internal/table"
)

func verdictColour(v gc.Verdict) table.Colour {
	switch v {
	case gc.Live:
		return table.Green
	case gc.Leaked, gc.Conflict, gc.Missing:
		return table.Red
	default:
		return table.Yellow
	}
}

// Style writes the reports as tables.
type Style struct{ table.Style }

// shortDuration has one unit, as kubectl's ages do.
func shortDuration(d time.Duration) string {
	const day = 24 * time.Hour
	switch {
	case d < 2*time.Minute:
		return strconv.Itoa(int(d/time.Second)) + "s"
	case d < 2*time.Hour:
		return strconv.Itoa(int(d/time.Minute)) + "m"
	case d < 2*day:
		return strconv.Itoa(int(d/time.Hour)) + "h"
	}
	return strconv.Itoa(int(d/day)) + "d"
}

// shortNumber keeps the size of an IPv6 range readable.
func shortNumber(n *big.Int) string {
	if n.BitLen() <= 32 {
		return n.String()
	}
	f, _ := n.Float64()
	return strings.Replace(fmt.Sprintf("%.1e", f), "e+", "e", 1)
}
