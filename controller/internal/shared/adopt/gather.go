package adopt

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/cluster/pools"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/definitions"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/objects"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/table"
	"github.com/ipamlocal/ipam-local/internal/textfile"
	"github.com/ipamlocal/ipam-local/internal/whereabouts"
)

// This file reads what an adoption goes by. It changes nothing.

func (a Adoption) api() objects.API { return objects.New(a.Fleet.API.CoreV1().RESTClient()) }

// find returns the definition that is to be adopted, and all the others.
func (a Adoption) find(ctx context.Context) (network, []*foreign.Definition, error) {
	all, err := a.api().Definitions.ListIfServed(ctx)
	if err != nil {
		return network{}, nil, err
	}
	at := slices.IndexFunc(all, func(d *foreign.Definition) bool { return d.Namespace == a.Namespace && d.Name == a.Name })
	if at < 0 {
		return network{}, nil, errors.New("there is no such NetworkAttachmentDefinition; run: kubectl get network-attachment-definitions -A")
	}
	existing, err := a.api().Ranges.ListIfServed(ctx)
	if err != nil {
		return network{}, nil, err
	}
	for _, r := range existing {
		before := r.AdoptedDefinitions()
		for _, d := range all {
			if ipam := before[d.FullName()]; ipam != "" && d.Annotations[v1alpha1.BeforeAnnotation] == "" && definitions.Summarise(d).Range == ident.RangeName(r.Name) {
				metav1.SetMetaDataAnnotation(&d.ObjectMeta, v1alpha1.BeforeAnnotation, ipam)
			}
		}
	}
	n, err := readNetwork(all[at])
	return n, all, err
}

func (a Adoption) gather(ctx context.Context, first network, all []*foreign.Definition) (f facts, err error) {
	api := a.api()
	f.definitions = all
	if f.ranges, err = api.Ranges.ListIfServed(ctx); err != nil {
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
	objects, err := api.Pools.ListIfServed(ctx)
	for _, pool := range objects {
		f.pools = append(f.pools, pools.Parse(pool))
	}
	return f, err
}

func (a Adoption) listNodes(ctx context.Context) (map[string]bool, error) {
	names := map[string]bool{}
	return names, a.api().Nodes.Each(ctx, func(n *foreign.Node) { names[n.Name] = true })
}

func (a Adoption) count(ctx context.Context, p *plan) (census, error) {
	api, c := a.api(), p.newCensus()
	// The pods come first. One that had its address from us then has its lease in the last list.
	if err := api.Pods.Where(foreign.NotEnded).Each(ctx, c.addPod); err != nil {
		return c, err
	}
	if len(c.launchers) > 0 {
		if err := api.VMIs.Each(ctx, c.addVMI); resource.UnlessNotFound(err) != nil {
			return c, err
		}
	}
	err := api.Leases.Where("spec.range="+p.object.Name).Each(ctx, func(l *v1alpha1.IPAMLease) { c.leases[l.Addr()] = l })
	return c, resource.UnlessNotFound(err)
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
		a.Say("note: whereabouts.conf could not be read on " + table.SomeOf(unread))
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
