package cli

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// explainWrongUsage makes each slip an error of one line that says what was meant.
func explainWrongUsage(root *cobra.Command) {
	root.SuggestionsMinimumDistance = 2
	root.Args = noSuchCommand
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		if unknown, ok := errors.AsType[*pflag.NotExistError](err); ok {
			return fmt.Errorf("%w%s", err, likelyFlag(cmd, unknown.GetSpecifiedName(), unknown.GetSpecifiedShortnames()))
		}
		if bad, ok := errors.AsType[*pflag.InvalidValueError](err); ok && bad.GetFlag().Value.Type() == "duration" {
			return fmt.Errorf("--%s %q is not a duration such as 0s, 90s or 5m", bad.GetFlag().Name, bad.GetValue())
		}
		return err
	})

	// Left alone, cobra answers an unknown shell or topic with success.
	root.InitDefaultCompletionCmd()
	root.InitDefaultHelpCmd()
	for _, cmd := range root.Commands() {
		switch cmd.Name() {
		case "completion":
			cmd.RunE = func(*cobra.Command, []string) error { return errors.New("name a shell: bash, zsh, fish or powershell") }
		case "help":
			cmd.Args = func(_ *cobra.Command, args []string) error {
				if topic, _, _ := root.Find(args); topic == root {
					return noSuchCommand(root, args)
				}
				return nil
			}
		}
	}
}

func noSuchCommand(root *cobra.Command, args []string) error {
	if len(args) == 0 {
		return nil
	}
	hint := likelyFlag(root, args[0])
	if near := root.SuggestionsFor(args[0]); len(near) > 0 {
		hint = "; did you mean " + near[0] + "?"
	}
	return fmt.Errorf("unknown command %q%s", args[0], hint)
}

// likelyFlag names the flag that differs from one of typed only in its dashes.
func likelyFlag(cmd *cobra.Command, typed ...string) (hint string) {
	bare := strings.NewReplacer("-", "", "_", "").Replace
	for _, word := range typed {
		if word == string(asJSON) {
			return "; did you mean -o json?"
		}
		cmd.Flags().VisitAll(func(f *pflag.Flag) {
			if bare(f.Name) == bare(word) {
				hint = "; did you mean --" + f.Name + "?"
			}
		})
	}
	return hint
}
