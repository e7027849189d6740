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
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/ipamlocal/ipam-local/controller/internal/shared/admin"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// This file has what the commands know of shared ranges, and fence.

// addSharedRanges needs no right to read them, unless --range names one.
func (o *options) addSharedRanges(cmd *cobra.Command, query string, doc *document) (err error) {
	ctx, ranges := cmd.Context(), admin.New(o.fleet)
	switch {
	case cmd.Name() == "status":
		doc.SharedRanges, err = ranges.Ranges(ctx, o.sharedRange)
	case cmd.Name() == "history":
		doc.Notes, err = ranges.HistoryNotes(ctx, o.sharedRange, query)
	case cmd.Name() == "list" && o.sharedRange != "":
		var listing admin.Listing
		listing, err = ranges.List(ctx, o.sharedRange, query, doc.Nodes)
		doc.Leases, doc.Namespaces, doc.Notes = listing.Leases, listing.Namespaces, listing.Notes
	}
	if apierrors.IsForbidden(err) && o.sharedRange == "" {
		return nil
	}
	return err
}

func (o *options) fenceCommand() *cobra.Command {
	var (
		dryRun, yes bool
		boot        string
	)
	cmd := &cobra.Command{
		Use:   "fence NODE",
		Short: "Say that a node is powered off, so that its addresses of shared ranges go to others",
		Long: `Say that a node is powered off, so that its addresses of shared ranges go to others. If one of its
pods still runs, two pods may have one address. So it asks first, and refuses a node that is Ready or that answers.

A fence is of one boot. If another machine has taken the node's name, only the earlier one is fenced.
A node that boots again needs no fence.`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := o.checkFlags(); err != nil {
				return err
			}
			var named *string
			if cmd.Flags().Changed("boot") {
				named = &boot
			}
			if err := o.fence(cmd.Context(), args[0], named, dryRun, yes); err != nil {
				return o.fail(err)
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "show the leases that would be freed, and change nothing")
	cmd.Flags().BoolVar(&yes, "yes", false, "do not ask")
	cmd.Flags().StringVar(&boot, "boot", "", "fence only the boot with this `ID`")
	return cmd
}

func (o *options) fence(ctx context.Context, node string, boot *string, isDryRun, isSure bool) error {
	if err := o.connect(); err != nil {
		return err
	}
	ranges := admin.New(o.fleet)
	plan, err := ranges.PlanFence(ctx, node, boot)
	if err != nil {
		return err
	}
	machine := "node " + node
	if plan.DryRun = isDryRun; plan.IsReplaced {
		machine = "the machine that node " + node + " has replaced"
	}
	what := table.Plural(len(plan.Leases), "lease") + " of " + machine
	text := admin.LeasesTable(plan.Leases) + "would free " + what + "\n"
	if !isDryRun {
		if !isSure && !o.confirms(text, strings.TrimPrefix(machine, "node ")) {
			return errors.New("nothing was changed; answer yes, or give --yes")
		}
		isDone, err := ranges.Fence(ctx, plan)
		if err != nil {
			return err
		}
		text = "fenced " + what + "; they are free\n"
		if !isDone {
			text = "fenced " + what + "; the monitor frees them once it has called the node in vain\n"
		}
	}
	if o.output == "json" {
		encoded, _ := json.MarshalIndent(plan, "", "  ") // it has only text
		text = string(encoded) + "\n"
	}
	_, err = io.WriteString(o.stdout, text)
	return err
}

func (o *options) confirms(plan, machine string) bool {
	fmt.Fprintf(o.stderr, "%sIf a pod still runs there, another pod may get its address.\nIs %s powered off? [yes/no] ", plan, machine)
	answer, _ := bufio.NewReader(o.stdin).ReadString('\n') // no answer is a no
	return slices.Contains([]string{"y", "yes"}, strings.ToLower(strings.TrimSpace(answer)))
}
