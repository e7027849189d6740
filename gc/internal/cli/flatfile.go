package cli

import (
	"errors"
	"io/fs"
	"slices"

	"github.com/spf13/cobra"

	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/internal/textfile"
	"github.com/ipamlocal/ipam-local/internal/whereabouts"
)

// flatFileCommand is for kubectl ipam adopt, which has no other way to read a node's file.
func flatFileCommand() *cobra.Command {
	return &cobra.Command{
		Use: whereabouts.FlatFileCommand + " [PATH]", Hidden: true, Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			const limit = 1 << 20
			var doc output.FlatFile
			for _, path := range slices.Concat(args, whereabouts.FlatFiles()) {
				text, err := textfile.Read(path, limit)
				if !errors.Is(err, fs.ErrNotExist) {
					doc = output.FlatFile{Outcome: output.Outcome{Complete: err == nil, Errors: errorLines(err)}, Path: path, Text: string(text)}
					break
				}
			}
			return output.Write(cmd.OutOrStdout(), doc)
		},
	}
}
