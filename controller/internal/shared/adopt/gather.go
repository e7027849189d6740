package adopt

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/overlap"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/lending"
	"github.com/ipamlocal/ipam-local/internal/textfile"
	"github.com/ipamlocal/ipam-local/internal/whereabouts"
)

// This file reads what an adoption goes by. It changes nothing.

func (a Adoption) definitions() resource.Collection[*definition] {
	return resource.Collection[*definition]{Kind: definitionKind, Client: a.Fleet.API.CoreV1().RESTClient()}
}

// listIfServed takes a resource that the cluster lacks for an empty one, so that a dry run needs nothing installed.
func listIfServed[T resource.Object](ctx context.Context, c resource.Collection[T]) ([]T, error) {
	all, err := c.List(ctx)
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	return all, err
}

// find returns the definition that is to be adopted, and all the others.
func (a Adoption) find(ctx context.Context) (network, []*definition, error) {
	all, err := listIfServed(ctx, a.definitions())
	if err != nil {
		return network{}, nil, err
	}
	at := slices.IndexFunc(all, func(d *definition) bool { return d.Namespace == a.Namespace && d.Name == a.Name })
	if at < 0 {
		return network{}, nil, errors.New("there is no such NetworkAttachmentDefinition; run: kubectl get network-attachment-definitions -A")
	}
	n, err := readNetwork(all[at])
	return n, all, err
}

func (a Adoption) gather(ctx context.Context, first network, all []*definition) (f facts, err error) {
	api := a.Fleet.Shared()
	f.definitions = all
	if f.ranges, err = listIfServed(ctx, api.Ranges); err != nil {
		return f, err
	}
	if f.nodes, err = a.listNodes(ctx); err != nil || !first.usedWhereabouts() {
		return f, err
	}
	sets, err := a.Fleet.API.AppsV1().DaemonSets(metav1.NamespaceAll).List(ctx, metav1.ListOptions{})
	if err != nil {
		return f, fmt.Errorf("find whereabouts' DaemonSet: %w", err)
	}
	for _, set := range sets.Items {
		if strings.Contains(set.Name, whereabouts.Type) {
			f.installedIn = set.Namespace
		}
	}
	if f.flatFile, err = a.readFlatFile(ctx, first); err != nil {
		return f, err
	}
	// The pools come last, since a pod that starts between them and the pods' list looks unrecorded.
	pools, err := listIfServed(ctx, api.Pools)
	for _, pool := range pools {
		f.pools = append(f.pools, lending.NewPool(pool))
	}
	return f, err
}

func (a Adoption) listNodes(ctx context.Context) (map[string]*lending.NodeObject, error) {
	all, err := a.Fleet.Shared().Nodes.List(ctx)
	byName := make(map[string]*lending.NodeObject, len(all))
	for _, node := range all {
		byName[node.Name] = node
	}
	return byName, err
}

func (a Adoption) count(ctx context.Context, p *plan) (census, error) {
	api := a.Fleet.Shared()
	// The pods come first. One that had its address from us then has its lease in the second list.
	pods, err := api.Pods.List(ctx)
	if err != nil {
		return census{}, err
	}
	leases, err := listIfServed(ctx, api.Leases.Where("spec.range", p.object.Name))
	return p.takeCensus(pods, leases), err
}

// readFlatFile returns nil, and says so, if none can be read.
func (a Adoption) readFlatFile(ctx context.Context, n network) (whereabouts.Keys, error) {
	if a.FlatFile != "" {
		const limit = 1 << 20
		text, err := textfile.Read(a.FlatFile, limit)
		if err != nil {
			return nil, fmt.Errorf("--flat-file: %w", err)
		}
		return parseFlatFile(a.FlatFile, text)
	}
	own, _ := whereabouts.Read(n.before.IPAM()) // it has been read as an object
	byNode, unread, err := a.Fleet.FlatFiles(ctx, own.Text("configuration_path"))
	if err != nil || len(byNode) == 0 {
		a.Say("note: whereabouts.conf was read on no node, so any keys that it fills in are missing here; give it with --flat-file")
		return nil, nil
	}
	if len(unread) > 0 {
		a.Say("note: whereabouts.conf could not be read on " + overlap.SomeOf(unread))
	}
	var first whereabouts.Keys
	nodes := slices.Sorted(maps.Keys(byNode))
	for _, node := range nodes {
		file, err := parseFlatFile(byNode[node].Path+" on node "+node, []byte(byNode[node].Text))
		if err != nil {
			return nil, err
		}
		if first == nil {
			first = file
		}
		if !bytes.Equal(encode(keys(file.AboutAddresses())), encode(keys(first.AboutAddresses()))) {
			return nil, fmt.Errorf("whereabouts.conf differs between the nodes %s and %s; give the right one with --flat-file", nodes[0], node)
		}
	}
	return first, nil
}

func parseFlatFile(name string, text []byte) (whereabouts.Keys, error) {
	file, err := whereabouts.Read(text)
	if err != nil {
		return nil, fmt.Errorf("%s is no JSON object: %w", name, err)
	}
	return file, nil
}
