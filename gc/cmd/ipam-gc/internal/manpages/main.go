// Command manpages writes ipam-gc's man pages and shell completions into a
// directory. It is a program of its own so that ipam-gc does not link a Markdown
// renderer.
package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra/doc"

	"github.com/ipamlocal/ipam-local/gc/cmd/ipam-gc/internal/cli"
)

func main() {
	if len(os.Args) != 2 {
		fmt.Fprintln(os.Stderr, "usage: manpages DIR")
		os.Exit(2)
	}
	root := cli.Command()
	if completion, _, err := root.Find([]string{"completion"}); err == nil {
		completion.Hidden = true // five pages that say what its --help says
	}
	header := &doc.GenManHeader{Section: "8", Source: "ipam-local", Manual: "System Administration"}
	dir := os.Args[1]
	err := errors.Join(
		doc.GenManTree(root, header, dir),
		root.GenBashCompletionFileV2(filepath.Join(dir, "completion.bash"), true),
		root.GenZshCompletionFile(filepath.Join(dir, "completion.zsh")),
		root.GenFishCompletionFile(filepath.Join(dir, "completion.fish"), true),
	)
	if err != nil {
		fmt.Fprintln(os.Stderr, "manpages:", err)
		os.Exit(1)
	}
}
