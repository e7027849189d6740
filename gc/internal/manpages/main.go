// Command manpages writes ipam-gc's man pages and shell completions into a directory.
package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"

	"github.com/spf13/cobra/doc"

	"github.com/ipamlocal/ipam-local/gc/internal/cli"
)

const files = `

The default data directory is /var/lib/cni/networks. /etc/default/ipam-gc has the flags of ipam-gc.service,
which ipam-gc.timer runs once a minute. ipam-local(8) describes the plugin.`

// tables matches lines of aligned columns, which cobra would take for Markdown and fill.
var tables = regexp.MustCompile(`(?m)(^.*\S {2,}\S.*\n(^ .*\n)*)+`)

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
	root.Long += files
	root.DisableAutoGenTag = true
	for _, cmd := range append(root.Commands(), root) {
		cmd.Hidden = cmd.Example == "" // those are cobra's own
		cmd.Long = tables.ReplaceAllString(cmd.Long, "\n```\n$0```\n")
	}
	header := &doc.GenManHeader{Section: "8", Source: "ipam-local", Manual: "System Administration"}
	errs = append(errs, doc.GenManTree(root, header, dir))
	if err := errors.Join(errs...); err != nil {
		fmt.Fprintln(os.Stderr, "manpages:", err)
		os.Exit(1)
	}
}
