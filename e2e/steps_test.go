//go:build e2e

package e2e

import (
	"context"
	"testing"
)

// stepT fails and logs in the step that is running. What a step starts lasts until the whole test ends.
type stepT struct {
	testing.TB
	whole *testing.T
}

func (s *stepT) Cleanup(f func())         { s.whole.Cleanup(f) }
func (s *stepT) Context() context.Context { return s.whole.Context() }

type step struct {
	name string
	run  func()
}

// runCases goes on after one has failed, since each makes what it needs.
func (s *stepT) runCases(cases []step) {
	for _, c := range cases {
		s.runSteps([]step{c})
	}
}

// runSteps stops at the first that fails, since each goes on from the one before it.
func (s *stepT) runSteps(steps []step) {
	for _, step := range steps {
		passed := s.whole.Run(step.name, func(t *testing.T) {
			s.TB = t
			step.run()
		})
		s.TB = s.whole
		if !passed {
			return
		}
	}
}
