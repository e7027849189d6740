package gc

import (
	"net/netip"

	"github.com/ipamlocal/ipam-local/gc/kernel"
	"github.com/ipamlocal/ipam-local/store"
)

// Judging calls no kernel and reads no disk. Where it needs a fact that is too costly to gather for
// every address, it notes a question and goes on without. The survey then gathers the answers, and
// judges again. Only a pass that left no question open counts.

// answers holds what has been gathered for one kind of question.
type answers[Question comparable, Answer kernel.Sighting | bool] struct {
	known map[Question]Answer
	open  []Question
}

// get returns the zero Answer for a question that is new, and notes it.
func (a *answers[Question, Answer]) get(q Question) Answer {
	answer, isKnown := a.known[q]
	if !isKnown {
		if a.known == nil {
			a.known = map[Question]Answer{}
		}
		a.known[q], a.open = answer, append(a.open, q)
	}
	return answer
}

// gather answers the open questions, and returns how many there were.
func (a *answers[Question, Answer]) gather(ask func(Question) Answer) int {
	open := a.open
	for _, q := range open {
		a.known[q] = ask(q)
	}
	a.open = nil
	return len(open)
}

// fileOf names one address of a network, and the container that is thought to have had it.
type fileOf struct {
	network *store.Store
	addr    netip.Addr
	id      store.ContainerID
}

// questions is all that judging can ask.
type questions struct {
	// atRecordedPath and atCachedPath say what is at the path of a netns.
	atRecordedPath answers[*store.Record, kernel.Sighting]
	atCachedPath   answers[string, kernel.Sighting]
	// madeSince is whether a file has appeared since the files were read.
	madeSince answers[fileOf, bool]
	// justReleased is whether our own DEL has lately removed it.
	justReleased answers[fileOf, bool]
	// wantNeighbours asks for the other networks in the targets' data directories.
	wantNeighbours bool
}
