// Package boot starts a controller: it finds the cluster, and makes a manager that works only while it leads.
package boot

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strings"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/ipamlocal/ipam-local/controller/internal/kube/leader"
)

// Flags are those that ipam-controller and ipam-monitor share.
type Flags struct {
	Kubeconfig                   string
	LeaderElect                  bool
	LeaseNamespace               string
	QPS                          float64
	Burst                        int
	MetricsAddress, ProbeAddress string
	Version                      bool
}

// Add defines them.
func (f *Flags) Add(flags *flag.FlagSet) {
	flags.StringVar(&f.Kubeconfig, "kubeconfig", "",
		"the cluster's `FILE` (default: $KUBECONFIG, ~/.kube/config, then the pod's service account)")
	flags.BoolVar(&f.LeaderElect, "leader-elect", true, "work only while holding the Lease")
	flags.StringVar(&f.LeaseNamespace, "leader-elect-namespace", "kube-system", "the `NAMESPACE` of the Lease")
	flags.Float64Var(&f.QPS, "kube-api-qps", 50, "`REQUESTS` a second for Nodes, and as many for Events")
	flags.IntVar(&f.Burst, "kube-api-burst", 100, "`REQUESTS` in a burst")
	flags.StringVar(&f.MetricsAddress, "metrics-bind-address", "0", "serve /metrics on `HOST:PORT`; 0 is off")
	flags.StringVar(&f.ProbeAddress, "health-probe-bind-address", "0",
		"serve /healthz and /readyz on `HOST:PORT`; 0 is off")
	flags.BoolVar(&f.Version, "version", false, "print the version")
}

// Parse reads args. For --help it writes usage and the flags to help, and returns flag.ErrHelp.
func (f *Flags) Parse(flags *flag.FlagSet, args []string, usage string, help io.Writer) error {
	flags.SetOutput(io.Discard)
	switch err := flags.Parse(args); {
	case errors.Is(err, flag.ErrHelp):
		var defaults strings.Builder
		flags.SetOutput(&defaults)
		flags.PrintDefaults()
		_, _ = io.WriteString(help, usage+strings.ReplaceAll(defaults.String(), "  -", "  --"))
		return err
	case err != nil || f.Version:
		return err
	case flags.NArg() > 0:
		return fmt.Errorf("unexpected argument %q; join lists with commas, and write --leader-elect=false with its =",
			flags.Arg(0))
	case !(f.QPS > 0) || f.Burst < 1:
		return fmt.Errorf("--kube-api-qps %v and --kube-api-burst %d must be above 0", f.QPS, f.Burst)
	}
	return nil
}

// Cluster finds it, and sends all logs to standard error.
func (f Flags) Cluster() (*rest.Config, error) {
	logger := logr.FromSlogHandler(slog.NewTextHandler(os.Stderr, nil))
	log.SetLogger(logger)
	klog.SetLogger(logger)
	files := clientcmd.NewDefaultClientConfigLoadingRules()
	files.ExplicitPath = f.Kubeconfig
	cluster, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(files, nil).ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("find the cluster (see --kubeconfig): %w", err)
	}
	cluster.QPS, cluster.Burst = float32(f.QPS), f.Burst
	return cluster, nil
}

// Manager returns one that holds the Lease of this name. The lock is nil without --leader-elect.
func (f Flags) Manager(
	cluster *rest.Config, name string, watched cache.Options,
) (m manager.Manager, lock *leader.Lock, err error) {
	options := manager.Options{
		Cache: watched, Metrics: server.Options{BindAddress: f.MetricsAddress}, HealthProbeBindAddress: f.ProbeAddress,
	}
	if f.LeaderElect {
		if lock, err = leader.New(cluster, f.LeaseNamespace, name); err != nil {
			return nil, nil, err
		}
		options.LeaderElection, options.LeaderElectionReleaseOnCancel = true, true
		options.LeaderElectionID, options.LeaderElectionResourceLockInterface = name, lock
		options.LeaseDuration = new(leader.Duration)
		options.RenewDeadline = new(leader.RenewDeadline)
	}
	if m, err = manager.New(cluster, options); err != nil {
		return nil, nil, err
	}
	return m, lock, errors.Join(
		m.AddHealthzCheck("ping", healthz.Ping),
		m.AddReadyzCheck("ping", healthz.Ping),
		m.Add(manager.RunnableFunc(lock.Watch)),
	)
}

// Main runs a program, and exits with 2 for wrong usage and with 1 for a failure.
func Main(name, version string, parse func() (Flags, error), run func(context.Context) error) {
	switch flags, err := parse(); {
	case errors.Is(err, flag.ErrHelp):
	case err != nil:
		fmt.Fprintf(os.Stderr, "%s: %v\nSee %[1]s --help.\n", name, err)
		os.Exit(2)
	case flags.Version:
		fmt.Println(name, "version", version)
	default:
		metrics.Registry.MustRegister(prometheus.NewGaugeFunc(prometheus.GaugeOpts{
			Name: strings.ReplaceAll(name, "-", "_") + "_info", Help: "The version. Always 1.",
			ConstLabels: prometheus.Labels{"version": version},
		}, func() float64 { return 1 }))
		if err := run(signals.SetupSignalHandler()); err != nil {
			fmt.Fprintf(os.Stderr, "%s: %v\n", name, err)
			os.Exit(1)
		}
	}
}
