package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/overlap"
	"github.com/ipamlocal/ipam-local/controller/internal/fleet/remote"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/admin"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/internal/progress"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// options is the flags of all commands.
type options struct {
	files     *clientcmd.ClientConfigLoadingRules
	overrides clientcmd.ConfigOverrides
	fleet     remote.Fleet
	output    string
	// These flags are followed here, and not on the nodes.
	from    string
	strict  bool
	ignored []string
	// sharedRange is followed both here and there.
	sharedRange    string
	stdin          io.Reader
	stdout, stderr io.Writer
}

// document is the output of every command with -o json.
type document struct {
	Nodes    []remote.Answer   `json:"nodes"`
	Overlaps []overlap.Overlap `json:"overlaps"`
	// SharedRanges are in the output of status, and Leases and Namespaces in that of list --range.
	SharedRanges []admin.SharedRange `json:"sharedRanges,omitempty"`
	Leases       []admin.Lease       `json:"leases,omitempty"`
	Namespaces   map[string]int      `json:"namespaces,omitempty"`
	// Notes are what the cluster adds to list --range and history.
	Notes []string `json:"notes,omitempty"`
	// Cluster is only in the output of check.
	Cluster remote.Cluster `json:"cluster,omitzero"`
	// Source is set if the nodes were not asked, and says how old their IPAMNodes may be.
	Source string `json:"source,omitempty"`
}

func (o *options) commands() []*cobra.Command {
	status := &cobra.Command{
		Use:   "status",
		Short: "Show how full each node's networks are, the fullest first",
		Args:  cobra.NoArgs,
	}
	list := &cobra.Command{
		Use:   "list [ADDRESS|ID|POD|VERDICT]",
		Short: "Show reservations, with their verdicts",
		Args:  cobra.MaximumNArgs(1),
	}
	history := &cobra.Command{
		Use:   "history [ADDRESS|ID|POD]",
		Short: "Show who had each address, and on which node",
		Args:  cobra.MaximumNArgs(1),
	}
	check := &cobra.Command{Use: "check", Short: "Check every node, and that no two share a range", Args: cobra.NoArgs}
	collect := &cobra.Command{
		Use:   "collect",
		Short: "Free leaked addresses now, whatever the agents' mode",
		Args:  cobra.NoArgs,
	}

	release := &cobra.Command{
		Use:   "release ADDRESS|SUBNET|VERDICT...",
		Short: "Free reservations by hand, on the nodes that --node names",
		Args: func(cmd *cobra.Command, args []string) error {
			if cmd.Flags().Changed("machine") {
				return nil
			}
			return cobra.MinimumNArgs(1)(cmd, args)
		},
	}
	mend := &cobra.Command{
		Use:   "mend CODE",
		Short: "Run the commands that check gives for a problem, on the nodes that --node names",
		Args:  cobra.ExactArgs(1),
	}
	history.Flags().StringVar(&o.from, "from", "",
		"answer from a `FILE` with the agents' saved log, or - for standard input")
	check.Flags().BoolVar(&o.strict, "strict", false, "exit with 1 for a warning too")
	check.Flags().StringSliceVar(&o.ignored, "ignore", nil,
		"leave out problems and warnings with this `CODE` (repeatable)")
	collect.Flags().Bool("no-runtime", false, "use the kernel's evidence alone")
	release.Flags().Bool("force", false, "also free a reservation that is in use, or that cannot be judged")
	release.Flags().String("machine", "", "free what the machine with this `HOSTNAME` has made in a shared data directory")
	release.Flags().Bool("teardown", false, "first remove the sandbox, if it has no process")
	for _, cmd := range []*cobra.Command{collect, release, mend} {
		cmd.Flags().Bool("dry-run", false, "show what would be done, and change nothing")
	}
	history.Flags().String("at", "", "who had it at this `TIME`: "+
		`2026-12-24T14:05:00Z, "2026-12-24 14:05", 14:05, or a duration ago such as 3h`)
	history.Flags().String("since", "", "only holdings that lasted to this `TIME` or later")
	collect.Flags().Bool("teardown-orphans", false, "also remove sandboxes that the runtime has forgotten")
	collect.Flags().Duration("orphan-grace", 15*time.Minute, "never tear down a sandbox that is newer than this")
	for _, cmd := range []*cobra.Command{status, list, collect} {
		cmd.Flags().Duration("grace", 2*time.Minute, "never call a reservation leaked that is newer than this")
	}
	for _, cmd := range []*cobra.Command{status, list, history} {
		cmd.Flags().StringVar(&o.sharedRange, "range", "", "only the networks that use the shared range of this `NAME`")
	}
	all := []*cobra.Command{status, list, history, check, collect, release, mend}
	for _, cmd := range all {
		cmd.Flags().StringSlice("network", nil, "only the network with this `NAME`")
		cmd.RunE = o.run
	}
	return append(all, o.waitCommand(), o.fenceCommand(), o.adoptCommand())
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
		if f.Name == "strict" || f.Name == "ignore" {
			return
		}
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

func (o *options) checkFlags() error {
	if o.output != "table" && o.output != "json" {
		return fmt.Errorf("--output %q: want table or json", o.output)
	}
	if o.fleet.Parallel < 1 || o.fleet.Timeout <= 0 {
		return errors.New("--parallel and --timeout must be above zero")
	}
	return nil
}

// fail prints the error of a command that was used rightly.
func (o *options) fail(err error) error {
	fmt.Fprintln(o.stderr, "kubectl ipam:", table.Line(err.Error()))
	return errFailed
}

func (o *options) run(cmd *cobra.Command, args []string) error {
	switch name, err := cmd.Name(), o.checkFlags(); {
	case err != nil:
		return err
	case cmd.Flags().Changed("at") && cmd.Flags().Changed("since"):
		return errors.New("give --at or --since, not both")
	case cmd.Flags().Changed("from") && cmd.Flags().Changed("range"):
		return errors.New("a saved log does not name the ranges; give --network in place of --range")
	case cmd.Flags().Changed("from"):
		return o.historyFrom(cmd, strings.Join(args, ""))
	case name == "release" && len(o.fleet.Nodes) == 0,
		name == "mend" && len(o.fleet.Nodes) == 0 && o.fleet.Selector == "":
		return errors.New(name + " needs --node, so that a slip cannot reach every node")
	}
	doc, err := o.ask(cmd, nodeArgs(cmd, args))
	if err != nil {
		return o.fail(err)
	}
	if err := o.addSharedRanges(cmd, strings.Join(args, ""), &doc); err != nil {
		return o.fail(err)
	}
	if cmd.Name() == "check" {
		remote.Ignore(doc.Nodes, o.ignored)
		doc.Cluster = o.fleet.CheckCluster(cmd.Context())
		admin.New(o.fleet).Check(cmd.Context(), &doc.Cluster)
		doc.Cluster.Ignore(o.ignored)
	}
	text, problems := o.render(cmd.Name(), doc)
	if o.output == "json" {
		encoded, err := json.MarshalIndent(doc, "", "  ")
		if err != nil {
			return err
		}
		text = string(encoded) + "\n"
	}
	_, err = io.WriteString(o.stdout, o.forThisCluster(text))
	for _, a := range doc.Nodes {
		for _, line := range a.Errors {
			fmt.Fprintf(o.stderr, "kubectl ipam: node %s: %s\n", a.Node, o.forThisCluster(table.Line(line)))
			problems++
		}
	}
	if problems > 0 || err != nil {
		return errFailed
	}
	return nil
}

// forThisCluster adds to the nodes' advice the flags by which the user has chosen the cluster. It adds no credential.
func (o *options) forThisCluster(text string) string {
	var flags string
	for _, flag := range [][2]string{
		{"kubeconfig", o.files.ExplicitPath}, {"context", o.overrides.CurrentContext},
		{"server", o.overrides.ClusterInfo.Server},
	} {
		if flag[1] != "" {
			flags += " --" + flag[0] + "=" + ident.ShellWord(flag[1])
		}
	}
	if quoted, _ := json.Marshal(flags); o.output == "json" {
		flags = string(quoted[1 : len(quoted)-1])
	}
	return adviceStart.ReplaceAllStringFunc(text, func(start string) string { return start + flags })
}

var adviceStart = regexp.MustCompile(`: kubectl (ipam [a-z]+|get|edit|delete|taint|describe|patch|annotate|-n [a-z0-9-]+ (logs|describe))\b`)

func (o *options) connect() (err error) {
	o.fleet.Namespace = o.overrides.Context.Namespace
	kubeconfig := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(o.files, &o.overrides)
	if o.fleet.Config, err = kubeconfig.ClientConfig(); err != nil {
		return fmt.Errorf("find the cluster (see --kubeconfig): %w", err)
	}
	o.fleet.Config.QPS, o.fleet.Config.Burst = 50, 100
	o.fleet.API, err = kubernetes.NewForConfig(o.fleet.Config)
	return err
}

func (o *options) ask(cmd *cobra.Command, args []string) (doc document, err error) {
	ctx, command := cmd.Context(), cmd.Name()
	if err := o.connect(); err != nil {
		return doc, err
	}
	if !o.fleet.MayExec(ctx) {
		if command != "status" && command != "check" {
			return doc, fmt.Errorf("%s takes the right to exec into pods in namespace %s; "+
				"without it, status, check and "+
				"history --from work", command, o.fleet.Namespace)
		}
		networks, _ := cmd.Flags().GetStringSlice("network") // every command has it
		recalled, err := o.fleet.Recall(ctx, networks, o.sharedRange)
		doc = document{Nodes: recalled.Statuses, Overlaps: remote.Overlaps(recalled.Statuses), Source: recalled.Source}
		if command == "check" {
			doc.Nodes = recalled.Checks
		}
		return doc, err
	}
	line := progress.Anywhere(o.stderr, "asking the nodes")
	defer line.Stop()
	o.fleet.Progress = line.Counting("asking the nodes")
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
	doc.Overlaps = remote.Overlaps(statuses)
	return doc, err
}

// render returns a command's table, and how many problems should fail it.
func (o *options) render(command string, doc document) (text string, problems int) {
	switch command {
	case "status":
		text = table.Join(remote.StatusTable(doc.Nodes), admin.RangesTable(doc.SharedRanges))
	case "list":
		text = table.Join(remote.ListTable(doc.Nodes), admin.Listing{Leases: doc.Leases, Namespaces: doc.Namespaces, Notes: doc.Notes}.Text())
	case "history":
		text = table.Join(remote.HistoryTable(doc.Nodes), admin.Lines(doc.Notes))
	case "mend":
		text = remote.MendTable(doc.Nodes)
	case "collect", "release":
		text = remote.CollectTable(doc.Nodes)
	case "check":
		text, problems = remote.CheckTable(doc.Nodes, doc.Cluster, o.strict)
		if slices.Contains(o.ignored, "overlap") {
			doc.Overlaps = nil
		}
		problems += len(doc.Overlaps)
	}
	for _, found := range doc.Overlaps {
		text += output.Problem{Code: "overlap", Message: found.String(), Remedy: overlap.Remedy}.Text("problem", "")
	}
	if doc.Source != "" {
		text += doc.Source + "\n"
	}
	return text, problems
}
