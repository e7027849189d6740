// Package adopt moves a NetworkAttachmentDefinition from whereabouts or host-local to a shared range, and back.
// Each of its writes leaves the cluster working, and a second run does only what is still to do.
package adopt

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/yaml"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/remote"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/foreign"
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
	first, all, err := a.find(ctx)
	if err != nil {
		return a.unchanged(err)
	}
	if first.before.SharedRange() != "" { // someone has changed the config, and nothing says what it was
		return a.finishByHand(ctx, first)
	}
	p, found, err := a.prepare(ctx, first, all)
	if err != nil {
		return a.unchanged(err)
	}
	if a.DryRun != nil {
		return a.print(p.object, p.edits())
	}
	if err := a.makeRange(ctx, p); err != nil {
		return err
	}
	if err := a.awaitNodes(ctx, p); err != nil {
		return fmt.Errorf("%w; the config is unchanged, so mend that and run this again", err)
	}
	if found, err = a.leaseRunningPods(ctx, p, found); err != nil {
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
		_, err = a.leaseRunningPods(ctx, p, found)
	}
	if err == nil {
		a.Say("new pods get their addresses from the IPAMRange " + p.object.Name + "; to follow it, run: kubectl get ipamranges")
	}
	return err
}

// finishByHand has the pods that started before such a change leased, which is all that is left to do.
func (a Adoption) finishByHand(ctx context.Context, n network) error {
	name := n.now.SharedRange()
	object, err := a.api().Ranges.Get(ctx, string(name))
	if err != nil {
		return a.unchanged(fmt.Errorf("it uses the shared range %s: %w", name, err))
	}
	a.Say(fmt.Sprintf("%s uses the shared range %s already", n.FullName(), name))
	if a.DryRun != nil {
		return nil
	}
	p := &plan{object: object, sharing: map[string]network{n.FullName(): n}}
	before, err := a.count(ctx, p)
	if err == nil {
		_, err = a.leaseRunningPods(ctx, p, before)
	}
	return err
}

// prepare also says what it has found.
func (a Adoption) prepare(ctx context.Context, first network, all []*foreign.Definition) (*plan, census, error) {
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
	requested, lines := found.requested()
	lines = append(lines, p.giveOnRequest(requested)...)
	for _, line := range append(lines, found.findings(f)...) {
		a.Say(line)
	}
	return p, found, nil
}

// print writes objects that a repository can keep. r may be nil.
func (a Adoption) print(r *v1alpha1.IPAMRange, edits []*foreign.Definition) error {
	var documents [][]byte
	if r != nil {
		text, _ := a.api().Ranges.Encode(&v1alpha1.IPAMRange{ObjectMeta: metav1.ObjectMeta{Name: r.Name}, Spec: r.Spec}) // it is plain data
		documents = append(documents, text)
	}
	for _, d := range edits {
		d.ObjectMeta = metav1.ObjectMeta{Namespace: d.Namespace, Name: d.Name, Labels: d.Labels, Annotations: d.Annotations}
		delete(d.Annotations, corev1.LastAppliedConfigAnnotation)
		text, _ := a.api().Definitions.Encode(d)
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

// makeRange also notes in the range what the definitions have now, for a later run and for an undo.
func (a Adoption) makeRange(ctx context.Context, p *plan) (err error) {
	api, before := a.api().Ranges, p.object.AdoptedDefinitions()
	switch {
	case p.object.UID == "":
		if _, err = api.Create(ctx, p.object); err == nil {
			a.Say("made the IPAMRange " + p.object.Name)
		}
	case p.isChanged:
		_, err = api.Patch(ctx, p.object, resource.Require("/metadata/generation", p.object.Generation), resource.Set("/spec", p.object.Spec))
	}
	if apierrors.IsNotFound(err) {
		return a.unchanged(errors.New("the cluster has no IPAMRanges; upgrade the chart with --set sharedRanges.enabled=true"))
	}
	for _, m := range p.members {
		before[m.FullName()] = string(m.before.IPAM())
	}
	if err == nil && !maps.Equal(before, p.object.AdoptedDefinitions()) {
		text, _ := json.Marshal(before) // it has only text
		_, err = api.Annotate(ctx, p.object.Name, v1alpha1.BeforeAnnotation, new(string(text)))
	}
	return err
}

// leaseRunningPods has the monitor read the Pods, and lease to its node each address that has no lease. It returns a new census.
func (a Adoption) leaseRunningPods(ctx context.Context, p *plan, before census) (census, error) {
	asked := time.Now().UTC().Format(time.RFC3339Nano)
	if _, err := a.api().Ranges.Annotate(ctx, p.object.Name, v1alpha1.ReadPodsAnnotation, &asked); err != nil {
		return before, err
	}
	err := a.await(func() (string, error) {
		r, err := a.api().Ranges.Get(ctx, p.object.Name)
		if err != nil || r.Status.PodsRead == asked {
			return "", err
		}
		return "the monitor has yet to lease the running pods' addresses", nil
	})
	if err != nil {
		return before, err
	}
	found, err := a.count(ctx, p)
	if more := found.adopted() - before.adopted(); err == nil && more > 0 {
		a.Say(fmt.Sprintf("leased the addresses of running pods to their nodes: %d", more))
	}
	if clashes := found.clashes(); err == nil && len(clashes) > 0 {
		err = errors.New(strings.Join(clashes, "; ") + "; then run this again")
	}
	return found, err
}

// write fails for a definition that somebody has changed since it was read.
func (a Adoption) write(ctx context.Context, edits []*foreign.Definition) error {
	for _, d := range edits {
		_, err := a.api().Definitions.In(d.Namespace).Patch(ctx, d, resource.Require("/metadata/resourceVersion", d.ResourceVersion),
			resource.Set("/spec/config", d.Spec.Config), resource.Set("/metadata/annotations", d.Annotations))
		if resource.IsFailedTest(err) {
			return fmt.Errorf("%s has changed meanwhile; run this again", d.FullName())
		}
		if err != nil {
			return fmt.Errorf("edit %s: %w", d.FullName(), err)
		}
		a.Say("edited " + d.FullName())
	}
	return nil
}

// Undo puts back the ipam object of the definition, and of those that were adopted with it. The IPAMRange stays, since pods have its addresses.
func (a Adoption) Undo(ctx context.Context) error {
	first, all, err := a.find(ctx)
	if err == nil && !first.isAdopted() {
		a.Say(first.FullName() + " uses no shared range, so there is nothing to undo")
		return nil
	}
	if err == nil {
		err = a.checkUndo(ctx, first)
	}
	if err == nil && keeperOf(first.Definition) != "" && a.DryRun == nil {
		err = fmt.Errorf("%s would put the config back, so make the change there: its ipam must be %s again", keeperOf(first.Definition), first.before.IPAM())
	}
	if err != nil {
		return a.unchanged(err)
	}
	// The named one goes last, so that a run which is interrupted can be repeated.
	all = append(slices.DeleteFunc(all, func(d *foreign.Definition) bool { return d == first.Definition }), first.Definition)
	var edits []*foreign.Definition
	for _, d := range all {
		n, err := readNetwork(d)
		if err != nil || n.now.SharedRange() != first.now.SharedRange() {
			continue
		}
		if d.Annotations[v1alpha1.BeforeAnnotation] == "" || (keeperOf(d) != "" && a.DryRun == nil) {
			a.Say("note: " + d.FullName() + " goes on using the shared range, since adopt has not changed it")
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
	if n.Annotations[v1alpha1.BeforeAnnotation] == "" {
		return fmt.Errorf("it has no annotation %s, so its earlier config is unknown", v1alpha1.BeforeAnnotation)
	}
	if !n.usedWhereabouts() {
		return nil
	}
	api := a.api()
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
	if object.Spec.Whereabouts == nil {
		return fmt.Errorf("the IPAMRange %s has no spec.whereabouts, so whereabouts would give its pods' addresses again; add that first", object.Name)
	}
	if object.Status.ObservedGeneration != object.Generation || object.Status.Unguarded > 0 {
		return fmt.Errorf("not every lease of the IPAMRange %s has its placeholder in whereabouts' pools yet; run: kubectl get ipamranges", object.Name)
	}
	return nil
}
