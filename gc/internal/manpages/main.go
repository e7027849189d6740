// Command manpages writes ipam-gc's man pages and shell completions into a directory.
package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"

	"github.com/ipamlocal/ipam-local/gc/internal/cli"
)

func main() {
	if len(os.Args) != 2 {
		fmt.Fprintln(os.Stderr, "usage: manpages DIR")
		os.Exit(2)
	}
	root, dir := cli.Command(), os.Args[1]
	errs := []error{
		root.GenBashCompletionFileV2(filepath.Join(dir, "completion.bash"), true),
		root.GenZshCompletionFile(filepath.Join(dir, "completion.zsh")),
		root.GenFishCompletionFile(filepath.Join(dir, "completion.fish"), true),
	}
	// Those without examples are cobra's own.
	all := slices.DeleteFunc(append([]*cobra.Command{root}, root.Commands()...), func(c *cobra.Command) bool { return c.Example == "" })
	for _, cmd := range all {
		errs = append(errs, os.WriteFile(filepath.Join(dir, pageName(cmd)+".8"), []byte(page(cmd, all)), 0o644))
	}
	if err := errors.Join(errs...); err != nil {
		fmt.Fprintln(os.Stderr, "manpages:", err)
		os.Exit(1)
	}
}
