package main

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/ipamlocal/ipam-local/controller/internal/shared/adopt"
	"github.com/ipamlocal/ipam-local/internal/period"
	"github.com/ipamlocal/ipam-local/internal/table"
)

func (o *options) adoptCommand() *cobra.Command {
	var (
		a            adopt.Adoption
		dryRun, undo bool
	)
	cmd := &cobra.Command{
		Use:   "adopt NAMESPACE/NAME",
		Short: "Move a NetworkAttachmentDefinition to a shared range, with no pod restarted",
		Long: `Move a NetworkAttachmentDefinition from whereabouts, or from host-local with one range on every node, to a
shared range. It makes the IPAMRange, waits until every node can serve it, has the monitor lease the running
pods' addresses to their nodes, and only then edits the config. It is safe to repeat, and to interrupt.

--dry-run prints the IPAMRange and the changed definitions as YAML, and on standard error what it has found.
--timeout is for the wait, and is 5m unless it is given.`,
		Example: `  kubectl ipam adopt default/storage --dry-run
  kubectl ipam adopt default/storage --sticky 24h
  kubectl ipam adopt default/storage --undo`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			a.Namespace, a.Name, _ = strings.Cut(args[0], "/")
			switch err := o.checkFlags(); {
			case err != nil:
				return err
			case a.Namespace == "" || a.Name == "":
				return fmt.Errorf("%q is not NAMESPACE/NAME of a NetworkAttachmentDefinition", args[0])
			case cmd.Flags().Changed("range") && !a.Range.Valid():
				return fmt.Errorf("--range %q: want at most 63 lower-case letters, digits and -", a.Range)
			case o.output != "table":
				return errors.New("adopt takes no --output")
			}
			if err := o.connect(); err != nil {
				return o.fail(err)
			}
			a.Fleet, a.Patience = o.fleet, 5*time.Minute
			a.Fleet.Progress = func(int, int) {}
			if cmd.Flags().Changed("timeout") {
				a.Patience = o.fleet.Timeout
			}
			a.Say = func(line string) { fmt.Fprintln(o.stderr, o.forThisCluster(table.Line(line))) }
			if dryRun {
				a.DryRun = o.stdout
			}
			run := adopt.Adoption.Run
			if undo {
				run = adopt.Adoption.Undo
			}
			if err := run(a, cmd.Context()); err != nil {
				return o.fail(err)
			}
			return nil
		},
	}
	f := cmd.Flags()
	f.BoolVar(&dryRun, "dry-run", false, "print the YAML, and change nothing")
	f.BoolVar(&undo, "undo", false, "put the config back as it was")
	f.StringVar((*string)(&a.Range), "range", "", "the `NAME` of the IPAMRange (default: the definition's)")
	f.Func("sticky", "let a pod's address follow it, and keep it for this `DURATION` after the pod has ended", func(text string) error {
		var ok bool
		if a.Sticky, ok = period.Parse(text); !ok {
			return errors.New("want a duration such as 24h or 7d, and not below zero")
		}
		return nil
	})
	f.StringVar(&a.FlatFile, "flat-file", "", "read whereabouts.conf from this `FILE`, and not from the nodes")
	f.StringVar(&a.PoolNamespace, "whereabouts-namespace", "", "the `NAMESPACE` of whereabouts' IPPools (default: where they are found)")
	cmd.MarkFlagsMutuallyExclusive("undo", "sticky")
	return cmd
}
