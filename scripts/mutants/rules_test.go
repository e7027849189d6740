package main

import (
	"os"
	"strings"
	"testing"
)

// make mutants takes minutes, so this says at once when a change has outdated a rule.
func TestEachRuleIsStillInItsFile(t *testing.T) {
	for _, r := range rules {
		source, err := os.ReadFile("../../" + r.file)
		if err != nil || !strings.Contains(string(source), r.with) {
			t.Errorf("%s: want %q in %s (%v)", r.name, r.with, r.file, err)
		}
	}
}
