// Package cli is ipam-gc's command line.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/ipamlocal/ipam-local/gc/internal/agent"
	"github.com/ipamlocal/ipam-local/internal/release"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// The exit statuses.
const (
	exitDone   = 0
	exitFailed = 1
	exitUsage  = 2
)

// failure is an error of a command that was used rightly. Any other error, such
// as one of cobra's, is wrong usage.
type failure struct{ error }

func (f failure) Unwrap() error { return f.error }

// Run runs ipam-gc and returns its exit status.
func Run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	root := Command()
	if cmd, _, _ := root.Find(args); os.Getenv(agent.OnHostVariable) != "" && cmd.Name() != "agent" {
		fmt.Fprintln(stderr, "ipam-gc:", agent.ExecOnHost(args))
		return exitFailed
	}
	root.SetArgs(append([]string{}, args...)) // nil would mean os.Args
	root.SetOut(stdout)
	root.SetErr(stderr)
	used, err := root.ExecuteContextC(ctx)
	if err == nil {
		return exitDone
	}
	for _, line := range errorLines(err) {
		fmt.Fprintln(stderr, "ipam-gc:", table.Escape(line))
	}
	if _, failed := errors.AsType[failure](err); failed {
		return exitFailed
	}
	fmt.Fprintf(stderr, "Run '%s --help' for usage.\n", used.CommandPath())
	return exitUsage
}

// errorLines gives each gathered error a line, and is never nil.
func errorLines(err error) []string {
	lines := []string{}
	if err == nil {
		return lines
	}
	if errors.Is(err, context.Canceled) {
		lines = append(lines, "stopped by a signal; the next run carries on")
	}
	for line := range strings.SplitSeq(err.Error(), "\n") {
		line = strings.TrimSpace(line)
		if line != "" && !strings.HasSuffix(line, context.Canceled.Error()) &&
			!slices.Contains(lines, line) {
			lines = append(lines, line)
		}
	}
	if errors.Is(err, fs.ErrPermission) {
		advice := "too few privileges: run it as root"
		if os.Geteuid() == 0 {
			advice = "too few privileges: it needs root's capabilities in the host's user namespace"
		}
		lines = append(lines, advice)
	}
	return lines
}

// Command returns the command tree.
func Command() *cobra.Command {
	o := new(options)
	root := rootCommand(o)
	root.Version = release.Version
	root.SilenceErrors, root.SilenceUsage = true, true
	o.addSharedFlags(root)
	root.AddCommand(collectCommand(o), statusCommand(o), listCommand(o), releaseCommand(o), historyCommand(o))
	root.AddCommand(checkCommand(o), mendCommand(o), pluginCommand(o))
	root.AddCommand(agentCommand(o), agentRunCommand(o), rehearseCommand(), flatFileCommand())
	refuseUnknownTopics(root)
	return root
}

// refuseUnknownTopics makes an unknown shell or help topic wrong usage. Left alone, cobra answers with success.
func refuseUnknownTopics(root *cobra.Command) {
	root.InitDefaultCompletionCmd()
	root.InitDefaultHelpCmd()
	for _, cmd := range root.Commands() {
		switch cmd.Name() {
		case "completion":
			cmd.RunE = func(*cobra.Command, []string) error { return errors.New("name a shell: bash, zsh, fish or powershell") }
		case "help":
			cmd.Args = func(_ *cobra.Command, args []string) error {
				_, _, err := root.Find(args)
				return err
			}
		}
	}
}
