// Command ipam-leaser gets one node its leases from the cluster's shared ranges.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/leaser"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/node/probe"
	"github.com/ipamlocal/ipam-local/controller/internal/shared/objects"
	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/internal/lease"
	"github.com/ipamlocal/ipam-local/store/leasedir"
)

// version is set by the Makefile.
var version = "devel"

const usage = `ipam-leaser gets this node its leases from the cluster's IPAMRanges, and keeps them in /run/ipam-local.

  ipam-leaser --node NAME [--kubeconfig FILE]

It needs root's files, and CAP_NET_ADMIN and CAP_NET_RAW in the host's network namespace.

  --node NAME         this node's name in the cluster
  --kubeconfig FILE   the cluster (default: $KUBECONFIG, ~/.kube/config, then the pod's service account)
  --data-dir DIR      where networks keep their reservations (repeatable; default: /var/lib/cni/networks)
  --in-container      take the node's boot ID from the agent, since a container may see another
  --version           print the version
`

type config struct {
	node, kubeconfig     string
	inContainer, version bool
	dataDirs             []string
}

func main() {
	c, err := parse(os.Args[1:])
	switch {
	case errors.Is(err, flag.ErrHelp):
		fmt.Print(usage)
	case err != nil:
		fmt.Fprintf(os.Stderr, "ipam-leaser: %v\nSee ipam-leaser --help.\n", err)
		os.Exit(2)
	case c.version:
		fmt.Println("ipam-leaser version", version)
	default:
		if err := c.run(); err != nil {
			fmt.Fprintln(os.Stderr, "ipam-leaser:", err)
			os.Exit(1)
		}
	}
}

func parse(args []string) (c config, _ error) {
	flags := flag.NewFlagSet("", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.StringVar(&c.node, "node", "", "")
	flags.StringVar(&c.kubeconfig, "kubeconfig", "", "")
	flags.BoolVar(&c.inContainer, "in-container", false, "")
	flags.BoolVar(&c.version, "version", false, "")
	flags.Func("data-dir", "", func(dir string) error { c.dataDirs = append(c.dataDirs, filepath.Clean(dir)); return nil })
	err := flags.Parse(args)
	if len(c.dataDirs) == 0 {
		c.dataDirs = []string{ident.DefaultDataDir}
	}
	switch {
	case err != nil || c.version:
		return c, err
	case flags.NArg() > 0:
		return c, fmt.Errorf("unexpected argument %q", flags.Arg(0))
	case len(validation.IsDNS1123Subdomain(c.node)) > 0:
		return c, fmt.Errorf("--node is %q, and must be the name of this node", c.node)
	}
	return c, nil
}

func (c config) run() error {
	files := clientcmd.NewDefaultClientConfigLoadingRules()
	files.ExplicitPath = c.kubeconfig
	cluster, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(files, nil).ClientConfig()
	if err != nil {
		return fmt.Errorf("find the cluster (see --kubeconfig): %w", err)
	}
	client, err := resource.NewClient(cluster)
	if err != nil {
		return err
	}
	disk, err := leaser.OpenDisk(leasedir.Default, c.dataDirs, c.identifier(), kernel.New())
	if err != nil {
		return err
	}
	defer disk.Close()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	return leaser.New(c.node, objects.New(client), disk, new(probe.Prober)).Run(ctx)
}

func (c config) identifier() func() (lease.Identity, error) {
	thisBoot := leasedir.ThisBoot()
	return func() (id lease.Identity, err error) {
		id = thisBoot
		if c.inContainer {
			id, err = leasedir.Default.Identity()
		}
		if err != nil {
			return id, fmt.Errorf("the agent has yet to say which boot this is: %w", err)
		}
		if id.Boot == "" {
			return id, errors.New("the node's boot ID cannot be read")
		}
		return id, nil
	}
}
