// Command ipam-controller gives each Kubernetes Node its pod CIDRs.
package main

import (
	"context"
	"errors"
	"os"

	_ "golang.org/x/crypto/x509roots/fallback" // for EC2's endpoint, since the image has no certificates
	typedv1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/ipamlocal/ipam-local/controller/internal/kube/boot"
	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/assigner"
	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/config"
	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/ec2prefix"
	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/nodes"
)

const name = "ipam-controller"

// version is set by the Makefile.
var version = "devel"

func main() {
	var c config.Config
	parse := func() (_ boot.Flags, err error) { c, err = config.Parse(os.Args[1:], os.Stdout); return c.Flags, err }
	boot.Main(name, version, parse, func(ctx context.Context) error { return run(ctx, c) })
}

func run(ctx context.Context, c config.Config) (err error) {
	var a *assigner.Assigner
	plan := assigner.Plan{Pools: c.Pools, Services: c.Services, IPv6First: c.Primary == config.IPv6}
	if c.EC2 {
		wake := func(node string) {
			if !c.DryRun {
				a.Wake(node)
			}
		}
		if plan.IPv6, err = ec2prefix.New(ctx, wake); err != nil {
			return err
		}
	}
	cluster, err := c.Cluster()
	if err != nil {
		return err
	}
	api := nodes.API{Slim: nodes.Slim(c.LabelKeys())}
	if api.Client, err = typedv1.NewForConfig(cluster); err != nil {
		return err
	}
	if c.DryRun {
		all, err := api.List(ctx)
		if err != nil {
			return err
		}
		return assigner.DryRun(ctx, plan, all, os.Stdout)
	}
	m, lock, err := c.Manager(cluster, name, boot.SlimCache(api.Slim))
	if err != nil {
		return err
	}
	api.Cache = m.GetCache()
	api.Teller = &nodes.Teller{Recorder: m.GetEventRecorder(name)}
	a = assigner.New(api, lock, plan)
	lead := manager.RunnableFunc(func(ctx context.Context) error {
		metrics.Registry.MustRegister(a.Metrics()...) // a standby has counted nothing
		return a.Run(ctx, m.GetCache())
	})
	if err := errors.Join(m.Add(manager.RunnableFunc(api.Run)), m.Add(lead)); err != nil {
		return err
	}
	return m.Start(ctx)
}
