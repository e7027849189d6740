package assigner

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/cidrpool"
	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/nodes"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// DryRun prints each pool's use, and what each waiting Node would get. It writes nothing to the cluster.
func DryRun(ctx context.Context, plan Plan, all []nodes.Node, w io.Writer) error {
	a := New(nil, nil, plan)
	slices.SortStableFunc(all, func(x, y nodes.Node) int { return x.Created.Compare(y.Created) })
	for _, node := range all {
		a.ledger.Record(cidrpool.Owner(node.Name), node.CIDRs)
	}
	var pools, waiting [][]table.Cell
	for _, p := range plan.Pools {
		for i, use := range a.ledger.UseOf(p) {
			mask := fmt.Sprint("/", use.Bits)
			if p.Ranges[i].Bits == cidrpool.Auto {
				mask = "auto, counted as " + mask
			}
			pools = append(pools, table.Cells(p.Name, use.CIDR.String(), mask, strconv.Itoa(use.Nodes),
				fmt.Sprintf("%.7g", use.Left),
				cmp.Or(labels.Set(p.Selector).String(), "-")))
		}
	}
	if plan.IPv6 != nil { // so that one call can ask for all of them
		for _, node := range all {
			if len(node.CIDRs) == 0 {
				_, _ = plan.IPv6(ctx, new(cidrpool.Ledger), node)
			}
		}
	}
	for _, node := range all {
		if len(node.CIDRs) == 0 && !node.Deleting {
			waiting = append(waiting, table.Cells(node.Name, a.foresee(ctx, node)))
		}
	}
	err := table.Style{}.Write(w, []string{"POOL", "CIDR", "BLOCK", "NODES", "MORE FIT", "SELECTOR"},
		slices.Values(pools))
	if len(waiting) == 0 {
		_, noteErr := fmt.Fprintln(w, "\nno Node is waiting")
		return errors.Join(err, noteErr)
	}
	_, gapErr := fmt.Fprintln(w)
	return errors.Join(err, gapErr,
		table.Style{}.Write(w, []string{"WAITING NODE", "WOULD GET"}, slices.Values(waiting)))
}

func (a *Assigner) foresee(ctx context.Context, node nodes.Node) string {
	for owner := cidrpool.Owner(node.Name); ; time.Sleep(firstWait) {
		blocks, err := a.take(ctx, node)
		if err == nil {
			a.ledger.Record(owner, blocks)
			return strings.Trim(fmt.Sprint(blocks), "[]")
		}
		a.ledger.Release(owner)
		if !errors.Is(err, ErrAsking) || ctx.Err() != nil {
			return "nothing: " + err.Error()
		}
	}
}
