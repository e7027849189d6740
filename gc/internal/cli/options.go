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

	"github.com/ipamlocal/ipam-local/gc/cnicache"
	"github.com/ipamlocal/ipam-local/gc/cri"
	"github.com/ipamlocal/ipam-local/gc/internal/node"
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
	if *f = format(value); *f != asTable && *f != asJSON {
		return errors.New("want table or json")
	}
	return nil
}

// options is the flags of all commands.
type options struct {
	dataDirs, networks, endpoints, binDirs []string
	confDir, cacheDir, metricsFile         string
	timeout, grace, orphanGrace            time.Duration
	noRuntime, dryRun, teardown, force     bool
	output                                 format

	sockets []cri.Socket
}

func (o *options) addSharedFlags(root *cobra.Command) {
	o.output = asTable
	f := root.PersistentFlags()
	f.StringArrayVar(&o.dataDirs, "data-dir", nil, "a data `DIR`, in place of "+store.DefaultDataDir+" and those in the CNI configs (repeatable)")
	f.StringSliceVar(&o.networks, "network", nil, "only this network; naming it vouches that `NAME` is the runtime's (repeatable)")
	f.StringArrayVar(&o.endpoints, "runtime-endpoint", nil, "a CRI socket, as a path or a unix:// `URL`; found as crictl does if not given (repeatable)")
	f.BoolVar(&o.noRuntime, "no-runtime", false, "use the kernel's evidence alone, as on podman, nerdctl and Nomad hosts")
	f.DurationVar(&o.timeout, "timeout", 30*time.Second, "how long to wait for a runtime, a lock or an orphan's DEL")
	f.StringVar(&o.confDir, "cni-conf-dir", "/etc/cni/net.d", "the `DIR` of the CNI configs")
	f.StringVar(&o.cacheDir, "cni-cache-dir", cnicache.DefaultDir, "libcni's cache `DIR`, which holds results/")
	f.StringArrayVar(&o.binDirs, "cni-bin-dir", []string{"/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"}, "a `DIR` of CNI plugins, for --teardown-orphans (repeatable)")
	f.VarP(&o.output, "output", "o", "table or json")

	for _, name := range []string{"data-dir", "cni-conf-dir", "cni-cache-dir", "cni-bin-dir"} {
		cobra.CheckErr(root.MarkPersistentFlagDirname(name))
	}
	cobra.CheckErr(root.RegisterFlagCompletionFunc("output", cobra.FixedCompletions([]string{string(asTable), string(asJSON)}, cobra.ShellCompDirectiveNoFileComp)))
	cobra.CheckErr(root.RegisterFlagCompletionFunc("network", o.completeNetworks))
}

func (o *options) addGraceFlag(cmd *cobra.Command) {
	cmd.Flags().DurationVar(&o.grace, "grace", 2*time.Minute, "never call a reservation leaked that is newer than this")
}

func (o *options) completeNetworks(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
	search := o.search()
	search.Networks = nil
	found, _ := node.Discover(search)
	var names []string
	for _, n := range found.Networks {
		names = append(names, string(n.Store.Network()))
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}

// check finds wrong usage before anything is read.
func (o *options) check() error {
	switch {
	case o.grace < 0:
		return fmt.Errorf("--grace %s is negative", o.grace)
	case o.orphanGrace < 0:
		return fmt.Errorf("--orphan-grace %s is negative", o.orphanGrace)
	case o.timeout <= 0:
		return fmt.Errorf("--timeout %s must be above zero", o.timeout)
	case o.noRuntime && len(o.endpoints) > 0:
		return errors.New("--no-runtime and --runtime-endpoint exclude each other")
	case o.noRuntime && o.teardown:
		return errors.New("--teardown-orphans needs a runtime to say that it has forgotten a sandbox; drop --no-runtime")
	case slices.Contains(o.dataDirs, ""):
		return errors.New("--data-dir is empty")
	}
	for _, name := range o.networks {
		if !store.Network(name).Valid() {
			return fmt.Errorf("--network %q is not a network name", name)
		}
	}
	for _, endpoint := range o.endpoints {
		for one := range strings.SplitSeq(endpoint, ",") {
			socket, err := cri.ParseEndpoint(one)
			if err != nil {
				return fmt.Errorf("--runtime-endpoint: %w", err)
			}
			o.sockets = append(o.sockets, socket)
		}
	}
	// People name the directory where they see the files.
	if _, err := os.Stat(filepath.Join(o.cacheDir, "results")); err != nil && filepath.Base(o.cacheDir) == "results" {
		o.cacheDir = filepath.Dir(filepath.Clean(o.cacheDir))
	}
	return nil
}

func (o *options) search() node.Search {
	s := node.Search{DataDirs: o.dataDirs, ConfDir: o.confDir, CacheDir: o.cacheDir, Clock: store.SystemClock()}
	for _, name := range o.networks {
		s.Networks = append(s.Networks, store.Network(name))
	}
	return s
}
