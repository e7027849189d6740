package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/ipamnode"
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/remote"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/lending"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// This file has what the commands know of shared ranges, and fence.

// addSharedRanges needs no right to read them, unless --range names one.
func (o *options) addSharedRanges(cmd *cobra.Command, query string, doc *document) (err error) {
	switch {
	case cmd.Name() == "status":
		doc.SharedRanges, err = o.fleet.Ranges(cmd.Context(), o.sharedRange)
	case cmd.Name() == "list" && o.sharedRange != "":
		if _, err = o.fleet.Ranges(cmd.Context(), o.sharedRange); err == nil {
			doc.Leases, err = o.fleet.OtherLeases(cmd.Context(), o.sharedRange, query, doc.Nodes)
		}
	}
	if apierrors.IsForbidden(err) && o.sharedRange == "" {
		return nil
	}
	return err
}

func joinTables(first, second string) string {
	if first == "" || second == "" {
		return first + second
	}
	return first + "\n" + second
}

// fencing is the output of fence with -o json.
type fencing struct {
	Node   string         `json:"node"`
	DryRun bool           `json:"dryRun"`
	Leases []remote.Lease `json:"leases"`
}

func (o *options) fenceCommand() *cobra.Command {
	var dryRun, yes bool
	cmd := &cobra.Command{
		Use:   "fence NODE",
		Short: "Say that a node is powered off, so that its addresses of shared ranges go to others",
		Long: `Say that a node is powered off, so that its addresses of shared ranges go to others. If one of its
pods still runs, two pods will have one address. So it asks first, and refuses a node whose agent answers.

A node that boots again returns its addresses by itself, and needs no fence.`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := o.checkFlags(); err != nil {
				return err
			}
			if err := o.fence(cmd.Context(), fencing{Node: args[0], DryRun: dryRun, Leases: []remote.Lease{}}, yes); err != nil {
				return o.fail(err)
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "show the leases that would be freed, and change nothing")
	cmd.Flags().BoolVar(&yes, "yes", false, "do not ask")
	return cmd
}

func (o *options) fence(ctx context.Context, doc fencing, isSure bool) error {
	if err := o.connect(); err != nil {
		return err
	}
	leases, err := o.leasesToFence(ctx, doc.Node)
	if err != nil {
		return err
	}
	for _, l := range leases {
		doc.Leases = append(doc.Leases, remote.LeaseOf(l))
	}
	count := table.Plural(len(leases), "lease")
	text := remote.LeasesTable(doc.Leases) + fmt.Sprintf("would free %s of node %s\n", count, doc.Node)
	if !doc.DryRun {
		if !isSure && !o.confirms(text, doc.Node) {
			return errors.New("nothing was changed; answer yes, or give --yes")
		}
		if err := markFenced(ctx, o.fleet.Shared(), leases); err != nil {
			return err
		}
		text = fmt.Sprintf("fenced %s of node %s; the monitor frees them within seconds\n", count, doc.Node)
	}
	if o.output == "json" {
		encoded, _ := json.MarshalIndent(doc, "", "  ") // it has only text
		text = string(encoded) + "\n"
	}
	_, err = io.WriteString(o.stdout, text)
	return err
}

// leasesToFence leaves out those of a boot that is plainly running. A new machine may have taken a dead one's name.
func (o *options) leasesToFence(ctx context.Context, node string) ([]*lending.IPAMLease, error) {
	api := o.fleet.Shared()
	leases, err := api.Leases.Where("spec.node", node).List(ctx)
	if apierrors.IsNotFound(err) {
		return nil, errors.New("the cluster has no shared ranges, so there is nothing to fence")
	}
	if err != nil {
		return nil, err
	}
	if len(leases) == 0 {
		return nil, fmt.Errorf("no lease names a node %q; run: kubectl get ipamleases", node)
	}
	agents, err := ipamnode.List(ctx, o.fleet.API.CoreV1().RESTClient())
	if err != nil {
		return nil, err
	}
	request, err := api.Requests.Get(ctx, node)
	if err != nil && !apierrors.IsNotFound(err) {
		return nil, err
	}
	if err == nil && agents[node].Agent == ipamnode.Answering {
		leases = slices.DeleteFunc(leases, func(l *lending.IPAMLease) bool { return l.Spec.Boot == request.Spec.Boot })
	}
	if len(leases) == 0 {
		return nil, fmt.Errorf("the agent of node %s has answered within the last half minute, so its pods may be running; "+
			"drain it, or power it off", node)
	}
	return leases, nil
}

func (o *options) confirms(plan, node string) bool {
	fmt.Fprintf(o.stderr, "%sIf a pod still runs on %s, another pod will get its address.\nIs %[2]s powered off? [yes/no] ", plan, node)
	answer, _ := bufio.NewReader(o.stdin).ReadString('\n') // no answer is a no
	return slices.Contains([]string{"y", "yes"}, strings.ToLower(strings.TrimSpace(answer)))
}

// markFenced goes by UID, so it cannot touch a lease of a boot that has begun since the admin saw the list.
func markFenced(ctx context.Context, api lending.API, leases []*lending.IPAMLease) error {
	var patches errgroup.Group
	patches.SetLimit(8)
	for _, l := range leases {
		patches.Go(func() error {
			_, err := api.Leases.Patch(ctx, l, resource.Set("/spec/fenced", true))
			if apierrors.IsNotFound(err) || resource.IsFailedTest(err) { // it has gone already
				return nil
			}
			return err
		})
	}
	return patches.Wait()
}
