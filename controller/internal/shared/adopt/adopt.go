// Package adopt moves a NetworkAttachmentDefinition from whereabouts or host-local to a shared range, and back.
// Each of its writes leaves the cluster working, and a second run does only what is still to do.
package adopt

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/yaml"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/remote"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/lending"
	"github.com/ipamlocal/ipam-local/internal/ident"
)

// Adoption is what the admin has asked for.
type Adoption struct {
	Fleet remote.Fleet
	// Namespace and Name are the definition's.
	Namespace, Name string
	// These are the flags, and may be empty.
	Range                   ident.RangeName
	Sticky                  time.Duration
	FlatFile, PoolNamespace string
	// Patience is how long it waits for the nodes.
	Patience time.Duration
	// DryRun, if it is set, gets the YAML, and nothing is changed.
	DryRun io.Writer
	// Say tells the admin one line.
	Say func(string)
}

// settling is how long a sandbox that was started under the old config may take to show its address.
const settling = 5 * time.Second

func (a Adoption) unchanged(err error) error {
	return fmt.Errorf("%s/%s: %s; nothing was changed", a.Namespace, a.Name, strings.ReplaceAll(err.Error(), "\n", "; "))
}

// Run adopts the definition.
func (a Adoption) Run(ctx context.Context) error {
	p, found, err := a.prepare(ctx)
	if err != nil {
		return a.unchanged(err)
	}
	if a.DryRun != nil {
		if len(found.leasesToWrite(nil)) > 0 && p.keeper() == "" {
			a.Say("note: run adopt without --dry-run before you apply this, since it keeps the running pods' addresses taken until they end")
		}
		return a.print(p.object, p.edits())
	}
	if err := a.makeRange(ctx, p); err != nil {
		return err
	}
	if err := a.awaitNodes(ctx, p); err != nil {
		return fmt.Errorf("%w; the config is unchanged, so mend that and run this again", err)
	}
	if err := a.leaseRunningPods(ctx, p); err != nil {
		return err
	}
	if keeper := p.keeper(); keeper != "" {
		a.Say("the range is ready; now change the definition through " + keeper + ", and then run this again for the pods that start meanwhile")
		return nil
	}
	edits := p.edits()
	if err := a.write(ctx, edits); err != nil {
		return err
	}
	if len(edits) > 0 {
		time.Sleep(settling)
		err = a.leaseRunningPods(ctx, p)
	}
	if err == nil {
		a.Say("new pods get their addresses from the IPAMRange " + p.object.Name + "; to follow it, run: kubectl get ipamranges")
	}
	return err
}

// prepare also says what it has found.
func (a Adoption) prepare(ctx context.Context) (*plan, census, error) {
	first, all, err := a.find(ctx)
	if err != nil {
		return nil, census{}, err
	}
	f, err := a.gather(ctx, first, all)
	if err != nil {
		return nil, census{}, err
	}
	p, err := a.plan(f, first)
	if err != nil {
		return nil, census{}, err
	}
	if keeper := p.keeper(); keeper != "" {
		steps := keeper + " would put the config back, so make the change there. Apply only the IPAMRange that --dry-run prints, " +
			"and run adopt, which then says when to change the definition"
		if a.DryRun == nil && p.object.UID == "" {
			return nil, census{}, errors.New(steps)
		}
		if a.DryRun != nil {
			a.Say("note: " + steps)
		}
	}
	found, err := a.count(ctx, p)
	if err != nil {
		return nil, census{}, err
	}
	for _, note := range p.notes {
		a.Say("note: " + note)
	}
	for _, line := range found.findings(f) {
		a.Say(line)
	}
	return p, found, nil
}

// print writes objects that a repository can keep. r may be nil.
func (a Adoption) print(r *lending.IPAMRange, edits []*definition) error {
	var documents [][]byte
	if r != nil {
		text, _ := a.Fleet.Shared().Ranges.Encode(&lending.IPAMRange{Meta: resource.Meta{Name: r.Name}, Spec: r.Spec}) // it is plain data
		documents = append(documents, text)
	}
	for _, d := range edits {
		d.Meta = resource.Meta{Namespace: d.Namespace, Name: d.Name}
		delete(d.Annotations, corev1.LastAppliedConfigAnnotation)
		text, _ := a.definitions().Encode(d)
		documents = append(documents, text)
	}
	for _, document := range documents {
		text, err := yaml.JSONToYAML(document)
		if err == nil {
			_, err = fmt.Fprintf(a.DryRun, "---\n%s", text)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (a Adoption) makeRange(ctx context.Context, p *plan) (err error) {
	ranges := a.Fleet.Shared().Ranges
	switch {
	case p.object.UID == "":
		if _, err = ranges.Create(ctx, p.object); err == nil {
			a.Say("made the IPAMRange " + p.object.Name)
		}
	case p.isChanged:
		_, err = ranges.Patch(ctx, p.object, resource.Require("/metadata/generation", p.object.Generation), resource.Set("/spec", p.object.Spec))
	}
	if apierrors.IsNotFound(err) {
		return a.unchanged(errors.New("the cluster has no IPAMRanges; upgrade the chart with --set sharedRanges.enabled=true"))
	}
	return err
}

// leaseRunningPods tries again if a lease has come or gone since it was listed.
func (a Adoption) leaseRunningPods(ctx context.Context, p *plan) error {
	const tries = 5
	for try := 1; ; try++ {
		found, err := a.count(ctx, p)
		nodes, nodesErr := a.listNodes(ctx)
		if err := errors.Join(err, nodesErr); err != nil {
			return err
		}
		leases := found.leasesToWrite(nodes)
		err = a.writeLeases(ctx, leases)
		isRace := apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err) || resource.IsFailedTest(err)
		if err == nil && len(leases) > 0 {
			a.Say(fmt.Sprintf("leased the addresses of running pods to their nodes: %d", len(leases)))
		}
		if clashes := found.clashes(); err == nil && len(clashes) > 0 {
			return errors.New(strings.Join(clashes, "; ") + "; then run this again")
		}
		if !isRace || try == tries {
			return err
		}
	}
}

func (a Adoption) writeLeases(ctx context.Context, leases []*lending.IPAMLease) error {
	api := a.Fleet.Shared()
	var writes errgroup.Group
	writes.SetLimit(8)
	for _, l := range leases {
		writes.Go(func() (err error) {
			if l.UID == "" {
				_, err = api.Leases.Create(ctx, l)
			} else {
				_, err = api.Leases.Patch(ctx, l, resource.Set("/spec/adopted", l.Spec.Adopted))
			}
			return err
		})
	}
	return writes.Wait()
}

// write fails for a definition that somebody has changed since it was read.
func (a Adoption) write(ctx context.Context, edits []*definition) error {
	for _, d := range edits {
		_, err := a.definitions().In(d.Namespace).Patch(ctx, d, resource.Require("/metadata/resourceVersion", d.ResourceVersion),
			resource.Set("/spec/config", d.Spec.Config), resource.Set("/metadata/annotations", d.Annotations))
		if resource.IsFailedTest(err) {
			return fmt.Errorf("%s has changed meanwhile; run this again", d.fullName())
		}
		if err != nil {
			return fmt.Errorf("edit %s: %w", d.fullName(), err)
		}
		a.Say("edited " + d.fullName())
	}
	return nil
}

// Undo puts back the ipam object of the definition, and of those that were adopted with it. The IPAMRange stays, since pods have its addresses.
func (a Adoption) Undo(ctx context.Context) error {
	first, all, err := a.find(ctx)
	if err == nil && !first.isAdopted() {
		a.Say(first.fullName() + " uses no shared range, so there is nothing to undo")
		return nil
	}
	if err == nil {
		err = a.checkUndo(ctx, first)
	}
	if err != nil {
		return a.unchanged(err)
	}
	// The named one goes last, so that a run which is interrupted can be repeated.
	all = append(slices.DeleteFunc(all, func(d *definition) bool { return d == first.definition }), first.definition)
	var edits []*definition
	for _, d := range all {
		n, err := readNetwork(d)
		if err != nil || n.now.SharedRange() != first.now.SharedRange() {
			continue
		}
		if d.Annotations[beforeKey] == "" || (d.keeper() != "" && a.DryRun == nil) {
			a.Say("note: " + d.fullName() + " goes on using the shared range, since adopt has not changed it")
			continue
		}
		edits = append(edits, n.edited(n.before.IPAM(), ""))
	}
	if !first.usedWhereabouts() {
		a.Say("note: every node hands out the same addresses again, so two pods on two nodes can get one")
	}
	if a.DryRun != nil {
		return a.print(nil, edits)
	}
	if err := a.write(ctx, edits); err != nil {
		return err
	}
	a.Say("running pods keep their addresses; to remove the range once they have ended, run: kubectl delete ipamrange " + string(first.now.SharedRange()))
	return nil
}

// checkUndo makes sure that whereabouts would pass over the addresses that we have given.
func (a Adoption) checkUndo(ctx context.Context, n network) error {
	if n.Annotations[beforeKey] == "" {
		return fmt.Errorf("it has no annotation %s, so its earlier config is unknown", beforeKey)
	}
	if keeper := n.keeper(); keeper != "" && a.DryRun == nil {
		return fmt.Errorf("%s would put the config back; make the change there, as --undo --dry-run prints it", keeper)
	}
	if !n.usedWhereabouts() {
		return nil
	}
	api := a.Fleet.Shared()
	if _, err := api.Pools.List(ctx); err != nil {
		return fmt.Errorf("whereabouts seems to be gone, so install it first: %w", err)
	}
	object, err := api.Ranges.Get(ctx, string(n.now.SharedRange()))
	if apierrors.IsNotFound(err) {
		return nil
	}
	if err != nil {
		return err
	}
	if lending.NewRange(object).Whereabouts == nil {
		return fmt.Errorf("the IPAMRange %s has no spec.whereabouts, so whereabouts would give its pods' addresses again; add that first", object.Name)
	}
	if object.Status.ObservedGeneration != object.Generation || object.Status.Unguarded > 0 {
		return fmt.Errorf("not every lease of the IPAMRange %s has its placeholder in whereabouts' pools yet; run: kubectl get ipamranges", object.Name)
	}
	return nil
}
