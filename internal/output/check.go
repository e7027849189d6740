package output

import (
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/internal/advice"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// Check is the output of check.
type Check struct {
	Outcome
	Problems []Problem `json:"problems"`
	Warnings []Problem `json:"warnings"`
	// Passed says what was found to be in order.
	Passed []string `json:"passed"`
	// Skipped says what could not be checked, and why.
	Skipped []string `json:"skipped"`
}

// Code is the stable name of a kind of problem or warning. docs/runbook.md has an entry for each.
type Code string

// Problem is one thing that is wrong, or as a warning probably is.
type Problem struct {
	// Code names its kind.
	Code Code `json:"code"`
	// File is the config that has it, and is empty for a problem of the node's.
	File string `json:"file"`
	// Key is where in that file.
	Key string `json:"key"`
	// Message says what is wrong.
	Message string `json:"message"`
	// Remedy is short lines. If there is a command, the first is "run: " and that command.
	Remedy string `json:"remedy"`
	// Steps are the remedy's commands, if it has any that must run on the node.
	Steps []advice.Step `json:"-"`
	// WhileFull is the directory of a network, if the problem lasts only while that network is full.
	WhileFull string `json:"-"`
}

// Text returns the lines for people. where is a node, or "".
func (p Problem) Text(label, where string) string {
	parts := slices.DeleteFunc([]string{label, where, p.File, p.Key, p.Message}, func(part string) bool { return part == "" })
	text := table.Line(strings.Join(parts, ": "))
	if p.Code != "" {
		text += " [" + table.Line(string(p.Code)) + "]"
	}
	indent := "\n  remedy: "
	for line := range strings.Lines(p.Remedy) {
		text += indent + table.Line(strings.TrimSuffix(line, "\n"))
		indent = "\n          "
	}
	return text + "\n"
}

// Mend is the output of mend.
type Mend struct {
	Outcome
	DryRun bool `json:"dryRun"`
	// Commands are those that were run, or would be.
	Commands []string `json:"commands"`
}
