// Command kubectl-ipam is a kubectl plugin that runs ipam-gc's commands on every node.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/ipamlocal/ipam-local/internal/table"
)

// version is set by the Makefile.
var version = "devel"

// errFailed is a command that was used rightly and has printed what went wrong. Any
// other error is wrong usage.
var errFailed = errors.New("failed")

func main() { os.Exit(run(os.Args[1:], os.Stdin, os.Stdout, os.Stderr)) }

func run(args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	o := &options{stdin: stdin, stdout: stdout, stderr: stderr, files: clientcmd.NewDefaultClientConfigLoadingRules()}
	root := &cobra.Command{
		Use: "kubectl-ipam", Annotations: map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl ipam"},
		Short: "See and heal the pod addresses of every node",
		Long: `kubectl ipam runs ipam-gc in the agent's pod on each node, and joins the answers. It needs
the rights to list nodes, and to list and exec into pods in the agents' namespace. Without
the right to exec, status and check answer from the IPAMNodes.

A node that cannot be asked is named and makes the exit status 1. The others are still shown.`,
		Version: version, SilenceErrors: true, SilenceUsage: true,
	}
	f := root.PersistentFlags()
	f.StringVar(&o.files.ExplicitPath, "kubeconfig", "", "the kubeconfig `FILE`")
	names := clientcmd.RecommendedConfigOverrideFlags("")
	names.ClusterOverrideFlags.APIServer.ShortName = "s"
	names.ContextOverrideFlags.Namespace.Default = "kube-system"
	names.ContextOverrideFlags.Namespace.Description = "the namespace of the agents"
	clientcmd.BindOverrideFlags(&o.overrides, f, names)
	f.StringSliceVar(&o.fleet.Nodes, "node", nil, "only this `NODE` (repeatable)")
	f.StringVarP(&o.fleet.Selector, "selector", "l", "", "only nodes with these `LABELS`")
	f.IntVar(&o.fleet.Parallel, "parallel", 16, "how many nodes to ask at a time")
	f.DurationVar(&o.fleet.Timeout, "timeout", time.Minute, "how long each node may take")
	f.StringVarP(&o.output, "output", "o", "table", "table or json")
	root.AddCommand(o.commands()...)
	root.SetArgs(append([]string{}, args...)) // nil would mean os.Args
	root.SetOut(stdout)
	root.SetErr(stderr)

	switch err := root.ExecuteContext(context.Background()); {
	case err == nil:
		return 0
	case errors.Is(err, errFailed):
		return 1
	default:
		fmt.Fprintf(stderr, "kubectl ipam: %s\nRun 'kubectl ipam --help' for usage.\n", table.Line(err.Error()))
		return 2
	}
}
