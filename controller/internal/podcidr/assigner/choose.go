package assigner

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/cidrpool"
	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/nodes"
)

// Source reserves one block for a Node in the ledger, from outside the pools.
type Source func(context.Context, *cidrpool.Ledger, nodes.Node) (netip.Prefix, error)

// Plan is where blocks come from.
type Plan struct {
	Pools    []cidrpool.Pool
	Services []netip.Prefix
	// IPv6 is nil unless something other than the pools gives that family. IPv6First is whether it is then the primary.
	IPv6      Source
	IPv6First bool
}

// A Source wraps these.
var (
	ErrNotYet = errors.New("waiting")
	ErrNever  = errors.New("skipped")
	// ErrAsking means that the Source will wake the Node once it has an answer.
	ErrAsking = errors.New("asking")
)

// The other reasons for which a Node waits.
var (
	errNoPool     = errors.New("no pool selects this Node")
	errNoLabels   = errors.New("waiting for the cloud's labels")
	errNoCapacity = errors.New("waiting for status.capacity.pods")
)

// take reserves all of a Node's blocks. After an error the caller must release any that it has reserved.
func (a *Assigner) take(ctx context.Context, node nodes.Node) (blocks []netip.Prefix, err error) {
	if len(a.Pools) > 0 {
		if blocks, err = a.takeFromPools(node); err != nil {
			return nil, err
		}
	}
	if a.IPv6 == nil {
		return blocks, nil
	}
	block, err := a.IPv6(ctx, &a.ledger, node)
	if a.IPv6First {
		return append([]netip.Prefix{block}, blocks...), err
	}
	return append(blocks, block), err
}

// takeFromPools uses the first pool that selects the Node and has room. A Node never gets a
// second block, so it waits while a fact that could make an earlier pool its own has yet to arrive.
func (a *Assigner) takeFromPools(node nodes.Node) ([]netip.Prefix, error) {
	var full []string
	for _, p := range a.Pools {
		switch selected := p.Selects(node.Labels); {
		case !selected && node.AwaitsLabels:
			return nil, fmt.Errorf("%w, since pool %s selects by label and the Node has the taint %s", errNoLabels,
				p.Name, nodes.Uninitialized)
		case !selected:
			continue
		case p.NeedsCapacity() && node.MaxPods <= 0:
			return nil, fmt.Errorf("%w, since pool %s sizes its blocks by that", errNoCapacity, p.Name)
		}
		blocks, err := a.ledger.Take(p, node.MaxPods, cidrpool.Owner(node.Name))
		if err == nil {
			return blocks, nil
		}
		full = append(full, strings.TrimPrefix(err.Error(), cidrpool.ErrExhausted.Error()+" ")+" (pool "+p.Name+")")
	}
	if len(full) == 0 {
		return nil, fmt.Errorf("%w; label it, or add a pool", errNoPool)
	}
	const most = 5
	return nil, fmt.Errorf("%w %s; delete Nodes that are gone, add a pool, or widen --cluster-cidrs",
		cidrpool.ErrExhausted, strings.Join(full[:min(len(full), most)], ", nor "))
}

func reasonFor(err error) nodes.Reason {
	for cause, reason := range map[error]nodes.Reason{
		ErrNever: nodes.Skipped, ErrNotYet: nodes.Waiting, cidrpool.ErrExhausted: nodes.Exhausted,
		errNoPool: nodes.NoPool, errNoLabels: nodes.AwaitingLabels, errNoCapacity: nodes.AwaitingCapacity,
	} {
		if errors.Is(err, cause) {
			return reason
		}
	}
	return nodes.Failed
}
