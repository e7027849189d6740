package cli

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/ipamlocal/ipam-local/gc/cri"
	"github.com/ipamlocal/ipam-local/gc/internal/agent"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/gc/internal/visit"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/platform"
	"github.com/ipamlocal/ipam-local/store"
)

// format is the value of --output.
type format string

const (
	asTable format = "table"
	asJSON  format = "json"
)

func (f *format) String() string { return string(*f) }
func (*format) Type() string     { return "format" }
func (f *format) Set(value string) error {
	*f = format(value)
	if *f != asTable && *f != asJSON {
		return errors.New("want table or json")
	}
	return nil
}

// options is the flags of all commands.
type options struct {
	// plan has the flags that a visit takes as they are. check fills in the rest of it.
	plan                           visit.Plan
	networks, endpoints            []string
	confDir, cacheDir, metricsFile string
	output                         format

	// whereFlags are the flags that were given and that say where things are, unquoted.
	whereFlags []string
	// given has the names of all the flags that were given.
	given map[string]bool
}

func (o *options) addSharedFlags(root *cobra.Command) {
	o.output = asTable
	f := root.PersistentFlags()
	f.StringArrayVar(&o.plan.Search.DataDirs, "data-dir", nil,
		"a data `DIR`, in place of "+store.DefaultDataDir+" and those in the CNI configs (repeatable)")
	f.StringSliceVar(&o.networks, "network", nil,
		"only this network; naming it vouches that `NAME` is the runtime's (repeatable)")
	f.StringVar((*string)(&o.plan.Search.SharedRange), "range", "", "only the networks that use the shared range of this `NAME`")
	f.StringArrayVar(&o.endpoints, "runtime-endpoint", nil,
		"a CRI socket, as a path or a unix:// `URL`; found as crictl does if not given (repeatable)")
	f.BoolVar(&o.plan.NoRuntime, "no-runtime", false, "use the kernel's evidence alone, even if there is a CRI runtime")
	f.DurationVar(&o.plan.Timeout, "timeout", 30*time.Second,
		"how long to wait for a runtime, a look at the kernel, a lock or a replayed DEL")
	f.StringVar(&o.confDir, "cni-conf-dir", platform.ConfDir,
		"the `DIR` of the CNI configs; if not given, the runtime's and the usual ones")
	f.StringVar(&o.cacheDir, "cni-cache-dir", platform.CacheDir,
		"libcni's cache `DIR`, which holds results/; if not given, the usual ones")
	f.StringArrayVar(&o.plan.Search.BinDirs, "cni-bin-dir", nil,
		"a `DIR` of CNI plugins; if not given, the runtime's or the usual ones (repeatable)")
	f.VarP(&o.output, "output", "o", "table or json")

	for _, name := range []string{"data-dir", "cni-conf-dir", "cni-cache-dir", "cni-bin-dir"} {
		cobra.CheckErr(root.MarkPersistentFlagDirname(name))
	}
	cobra.CheckErr(root.RegisterFlagCompletionFunc("output",
		cobra.FixedCompletions([]string{string(asTable), string(asJSON)}, cobra.ShellCompDirectiveNoFileComp)))
	cobra.CheckErr(root.RegisterFlagCompletionFunc("network", o.completeNetworks))
}

func (o *options) addGraceFlag(cmd *cobra.Command) {
	cmd.Flags().DurationVar(&o.plan.Grace, "grace", node.DefaultGrace,
		"never call a reservation of this boot leaked that is newer than this")
}

// addRunFlags adds those that a run and the agent share.
func (o *options) addRunFlags(cmd *cobra.Command) {
	o.addGraceFlag(cmd)
	cmd.Flags().BoolVar(&o.plan.Teardown, "teardown-orphans", false,
		"send a CNI DEL to each sandbox that the runtime has forgotten and that has no process")
	cmd.Flags().DurationVar(&o.plan.OrphanGrace, "orphan-grace", node.DefaultOrphanGrace,
		"never tear down a sandbox that is newer than this")
}

func (o *options) completeNetworks(cmd *cobra.Command, _ []string, _ string) ([]string, cobra.ShellCompDirective) {
	o.noteGiven(cmd.Flags())
	search := o.search()
	search.Networks = nil
	found, _ := node.Discover(search)
	var names []string
	for _, n := range found.Networks {
		names = append(names, string(n.Store.Network()))
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}

// asArguments returns a flag as it could have been written.
func asArguments(f *pflag.Flag) (args []string) {
	if list, ok := f.Value.(pflag.SliceValue); ok {
		for _, value := range list.GetSlice() {
			args = append(args, "--"+f.Name+"="+value)
		}
		return args
	}
	if f.Value.Type() == "bool" && f.Value.String() == "true" {
		return []string{"--" + f.Name}
	}
	return []string{"--" + f.Name + "=" + f.Value.String()}
}

func (o *options) noteGiven(flags *pflag.FlagSet) {
	o.given = map[string]bool{}
	o.plan.Reader.Node, o.plan.Reader.Namespace = agent.Pod()
	o.plan.Observing = agent.ChangesNoReservation(agent.ModeOfPod())
	flags.Visit(func(f *pflag.Flag) {
		o.given[f.Name] = true
		if strings.HasSuffix(f.Name, "-dir") || strings.Contains(f.Name, "runtime") {
			for _, arg := range asArguments(f) {
				o.plan.Reader.Flags = append(o.plan.Reader.Flags, ident.ShellWord(arg))
				o.whereFlags = append(o.whereFlags, arg)
			}
		}
	})
}

// check finds wrong usage before anything is read.
func (o *options) check(flags *pflag.FlagSet) error {
	o.noteGiven(flags)
	switch {
	case o.given["network"] && len(o.networks) == 0:
		return errors.New("--network is empty") // an unset variable must not mean every network
	case flags.Changed("range") && !o.plan.Search.SharedRange.Valid():
		return fmt.Errorf("--range %q is no name of an IPAMRange", o.plan.Search.SharedRange)
	case slices.Contains(o.plan.Search.BinDirs, ""):
		return errors.New("--cni-bin-dir is empty")
	case o.plan.Grace < 0:
		return fmt.Errorf("--grace %s is negative", o.plan.Grace)
	case o.plan.OrphanGrace < 0:
		return fmt.Errorf("--orphan-grace %s is negative", o.plan.OrphanGrace)
	case o.plan.Timeout <= 0:
		return fmt.Errorf("--timeout %s must be above zero", o.plan.Timeout)
	case o.plan.NoRuntime && len(o.endpoints) > 0:
		return errors.New("--no-runtime and --runtime-endpoint exclude each other")
	case o.plan.NoRuntime && o.plan.Teardown && o.given["teardown-orphans"]:
		return errors.New("--teardown-orphans needs a runtime to say that it has forgotten a sandbox; " +
			"without one, use ipam-gc release --teardown ADDRESS")
	case slices.Contains(o.plan.Search.DataDirs, ""):
		return errors.New("--data-dir is empty")
	}
	for _, name := range o.networks {
		if !store.Network(name).Valid() {
			return fmt.Errorf("--network %q is not a network name", name)
		}
	}
	var (
		endpoints []string
		err       error
	)
	for _, endpoint := range o.endpoints {
		endpoints = slices.AppendSeq(endpoints, strings.SplitSeq(endpoint, ","))
	}
	if o.plan.Runtimes, err = cri.New(o.plan.Timeout, endpoints...); err != nil {
		return fmt.Errorf("--runtime-endpoint: %w", err)
	}
	// People name the directory where they see the files.
	if _, err := os.Stat(filepath.Join(o.cacheDir, "results")); err != nil && filepath.Base(o.cacheDir) == "results" {
		o.cacheDir = filepath.Dir(filepath.Clean(o.cacheDir))
	}
	o.plan.Search = o.search()
	return nil
}

func (o *options) search() node.Search {
	given := o.plan.Search
	s := node.Search{DataDirs: given.DataDirs, BinDirs: given.BinDirs, SharedRange: given.SharedRange, Clock: store.SystemClock()}
	if o.given["cni-conf-dir"] {
		s.ConfDir = o.confDir
	}
	if o.given["cni-cache-dir"] {
		s.CacheDir = o.cacheDir
	}
	for _, name := range o.networks {
		s.Networks = append(s.Networks, store.Network(name))
	}
	return s
}
