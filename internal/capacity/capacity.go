// Package capacity counts a range set's addresses exactly. It is apart from iprange, since math/big would slow the plugin's start.
package capacity

import (
	"math/big"

	"github.com/ipamlocal/ipam-local/internal/iprange"
)

// Of returns how many addresses the set hands out in turn.
func Of(set iprange.Set) *big.Int {
	total, number := new(big.Int), new(big.Int)
	for _, span := range set.UsableSpans() {
		total.Add(total, number.SetBytes(span.Last.AsSlice()))
		total.Sub(total, number.SetBytes(span.First.AsSlice()))
		total.Add(total, number.SetInt64(1))
	}
	return total
}
