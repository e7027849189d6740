// Command ipam-controller gives each Kubernetes Node its pod CIDRs.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"

	"github.com/go-logr/logr"
	_ "golang.org/x/crypto/x509roots/fallback" // for EC2's endpoint, since the image has no certificates
	typedv1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/ipamlocal/ipam-local/controller/internal/allocator"
	"github.com/ipamlocal/ipam-local/controller/internal/config"
	"github.com/ipamlocal/ipam-local/controller/internal/ec2prefix"
	"github.com/ipamlocal/ipam-local/controller/internal/lease"
	"github.com/ipamlocal/ipam-local/controller/internal/nodes"
)

const name = "ipam-controller"

// version is set by the Makefile.
var version = "devel"

func main() {
	switch c, err := config.Parse(os.Args[1:], os.Stdout); {
	case errors.Is(err, flag.ErrHelp):
	case err != nil:
		fmt.Fprintf(os.Stderr, "%s: %v\nSee %[1]s --help.\n", name, err)
		os.Exit(2)
	case c.Version:
		fmt.Println(name, "version", version)
	default:
		if err := run(signals.SetupSignalHandler(), c); err != nil {
			fmt.Fprintf(os.Stderr, "%s: %v\n", name, err)
			os.Exit(1)
		}
	}
}

// sources returns one for each family, the primary first.
func sources(ctx context.Context, c config.Config) (all []allocator.Source, err error) {
	add := func(family config.Family, source allocator.Source) {
		if family == c.Primary {
			all = append([]allocator.Source{source}, all...)
		} else {
			all = append(all, source)
		}
	}
	for _, p := range c.Pools {
		add(config.FamilyOf(p.CIDR), allocator.FromPool(p))
	}
	if c.EC2 {
		source, err := ec2prefix.New(ctx)
		if err != nil {
			return nil, err
		}
		add(config.IPv6, source)
	}
	return all, nil
}

func run(ctx context.Context, c config.Config) error {
	logger := logr.FromSlogHandler(slog.NewTextHandler(os.Stderr, nil))
	log.SetLogger(logger)
	klog.SetLogger(logger)

	families, err := sources(ctx, c)
	if err != nil {
		return err
	}
	files := clientcmd.NewDefaultClientConfigLoadingRules()
	files.ExplicitPath = c.Kubeconfig
	cluster, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(files, nil).ClientConfig()
	if err != nil {
		return fmt.Errorf("find the cluster (see --kubeconfig): %w", err)
	}
	cluster.QPS, cluster.Burst = float32(c.QPS), c.Burst
	core, err := typedv1.NewForConfig(cluster)
	if err != nil {
		return err
	}

	options := manager.Options{
		Cache:                  nodes.CacheOptions(core),
		Metrics:                server.Options{BindAddress: c.MetricsAddress},
		HealthProbeBindAddress: c.ProbeAddress,
	}
	var lock *lease.Lock
	if c.LeaderElect {
		if lock, err = lease.New(cluster, c.LeaseNamespace); err != nil {
			return err
		}
		options.LeaderElection, options.LeaderElectionReleaseOnCancel = true, true
		options.LeaderElectionID, options.LeaderElectionResourceLockInterface = lease.Name, lock
		options.LeaseDuration, options.RenewDeadline = new(lease.Duration), new(lease.RenewDeadline)
	}
	m, err := manager.New(cluster, options)
	if err != nil {
		return err
	}
	a := allocator.New(nodes.API{Cache: m.GetCache(), Client: core, Events: m.GetEventRecorder(name)}, lock, families, c.Services)
	if err := errors.Join(
		m.AddHealthzCheck("ping", healthz.Ping),
		m.AddReadyzCheck("ping", healthz.Ping),
		m.Add(manager.RunnableFunc(lock.Watch)),
		m.Add(manager.RunnableFunc(func(ctx context.Context) error {
			metrics.Registry.MustRegister(a.Metrics(c.Pools)...) // a standby has counted nothing
			return a.Run(ctx, m.GetCache())
		})),
	); err != nil {
		return err
	}
	return m.Start(ctx)
}
