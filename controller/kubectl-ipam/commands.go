package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet"
)

// options is the flags of all commands.
type options struct {
	files          *clientcmd.ClientConfigLoadingRules
	overrides      clientcmd.ConfigOverrides
	fleet          fleet.Fleet
	output         string
	stdout, stderr io.Writer
}

// document is the output of every command with -o json.
type document struct {
	Nodes    []fleet.Answer  `json:"nodes"`
	Overlaps []fleet.Overlap `json:"overlaps"`
}

func (o *options) commands() []*cobra.Command {
	status := &cobra.Command{Use: "status", Short: "Show how full each node's networks are, the fullest first", Args: cobra.NoArgs}
	list := &cobra.Command{Use: "list [ADDRESS|ID|POD|VERDICT]", Short: "Show reservations, with their verdicts", Args: cobra.MaximumNArgs(1)}
	history := &cobra.Command{Use: "history [ADDRESS|ID|POD]", Short: "Show who had each address, and on which node", Args: cobra.MaximumNArgs(1)}
	check := &cobra.Command{Use: "check", Short: "Check every node, and that no two share a range", Args: cobra.NoArgs}
	collect := &cobra.Command{Use: "collect", Short: "Free leaked addresses now, whatever the agents' mode", Args: cobra.NoArgs}

	history.Flags().String("at", "", `who had it at this `+"`TIME`"+`: 2026-12-24T14:05:00Z, "2026-12-24 14:05", 14:05, or a duration ago such as 3h`)
	history.Flags().String("since", "", "only holdings that lasted to this `TIME` or later")
	collect.Flags().Bool("dry-run", false, "show what would be done, and change nothing")
	collect.Flags().Bool("teardown-orphans", false, "also remove sandboxes that the runtime has forgotten")
	collect.Flags().Duration("orphan-grace", 15*time.Minute, "never tear down a sandbox that is newer than this")
	for _, cmd := range []*cobra.Command{status, list, collect} {
		cmd.Flags().Duration("grace", 2*time.Minute, "never call a reservation leaked that is newer than this")
	}
	all := []*cobra.Command{status, list, history, check, collect}
	for _, cmd := range all {
		cmd.Flags().StringSlice("network", nil, "only the network with this `NAME`")
		cmd.RunE = o.run
	}
	return all
}

// nodeArgs returns the command for ipam-gc. A command's own flags have the same names there.
func nodeArgs(cmd *cobra.Command, args []string) (words []string) {
	switch cmd.Name() {
	case "collect":
	case "history":
		words = []string{"history", "--zone=" + localZone()}
	default:
		words = []string{cmd.Name()}
	}
	cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
		if list, ok := f.Value.(pflag.SliceValue); ok && f.Changed {
			words = append(words, "--"+f.Name+"="+strings.Join(list.GetSlice(), ","))
		} else if f.Changed {
			words = append(words, "--"+f.Name+"="+f.Value.String())
		}
	})
	if len(args) > 0 {
		words = slices.Concat(words, []string{"--"}, args)
	}
	return words
}

// localZone names the user's zone, so that a time means the same on every node.
func localZone() string {
	link, _ := os.Readlink("/etc/localtime")
	_, linked, _ := strings.Cut(link, "zoneinfo/")
	if name := cmp.Or(os.Getenv("TZ"), linked); name != "" && name != "Local" {
		if _, err := time.LoadLocation(name); err == nil {
			return name
		}
	}
	return time.Now().Format("-07:00")
}

func (o *options) run(cmd *cobra.Command, args []string) error {
	if o.output != "table" && o.output != "json" {
		return fmt.Errorf("--output %q: want table or json", o.output)
	} else if o.fleet.Parallel < 1 || o.fleet.Timeout <= 0 {
		return errors.New("--parallel and --timeout must be above zero")
	} else if cmd.Flags().Changed("at") && cmd.Flags().Changed("since") {
		return errors.New("give --at or --since, not both")
	}
	doc, err := o.ask(cmd.Context(), cmd.Name(), nodeArgs(cmd, args))
	if err != nil {
		fmt.Fprintln(o.stderr, "kubectl ipam:", fleet.Escape(err.Error()))
		return errFailed
	}
	text, problems := render(cmd.Name(), doc)
	if o.output == "json" {
		encoded, err := json.MarshalIndent(doc, "", "  ")
		if err != nil {
			return err
		}
		text = string(encoded) + "\n"
	}
	_, err = io.WriteString(o.stdout, text)
	for _, a := range doc.Nodes {
		for _, line := range a.Errors {
			fmt.Fprintf(o.stderr, "kubectl ipam: node %s: %s\n", a.Node, fleet.Escape(line))
			problems++
		}
	}
	if problems > 0 || err != nil {
		return errFailed
	}
	return nil
}

func (o *options) ask(ctx context.Context, command string, args []string) (doc document, err error) {
	o.fleet.Namespace = o.overrides.Context.Namespace
	if o.fleet.Config, err = clientcmd.NewNonInteractiveDeferredLoadingClientConfig(o.files, &o.overrides).ClientConfig(); err != nil {
		return doc, fmt.Errorf("find the cluster (see --kubeconfig): %w", err)
	}
	progress := newProgress(o.stderr)
	defer progress.stop()
	o.fleet.Progress = progress.set
	if doc.Nodes, err = o.fleet.Ask(ctx, args...); err != nil {
		return doc, err
	}
	statuses := doc.Nodes
	if command == "check" { // only status has the ranges, and only the nodes that answered are asked again
		again := o.fleet
		again.Nodes = nil
		for _, a := range doc.Nodes {
			if a.Result != nil {
				again.Nodes = append(again.Nodes, a.Node)
			}
		}
		if len(again.Nodes) > 1 {
			statuses, err = again.Ask(ctx, "status")
		}
	}
	doc.Overlaps = fleet.Overlaps(statuses)
	return doc, err
}

// render returns a command's table, and how many problems should fail it.
func render(command string, doc document) (text string, problems int) {
	switch command {
	case "status":
		text = fleet.StatusTable(doc.Nodes)
	case "list":
		text = fleet.ListTable(doc.Nodes)
	case "history":
		text = fleet.HistoryTable(doc.Nodes)
	case "collect":
		text = fleet.CollectTable(doc.Nodes)
	case "check":
		text, problems = fleet.CheckTable(doc.Nodes)
		problems += len(doc.Overlaps)
	}
	for _, overlap := range doc.Overlaps {
		text += "problem: " + fleet.Escape(overlap.String()) + "\n"
	}
	return text, problems
}
