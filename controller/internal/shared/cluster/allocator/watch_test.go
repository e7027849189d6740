package allocator

import (
	"testing"
	"time"

	"github.com/ipamlocal/ipam-local/controller/internal/shared/lending"
	"github.com/ipamlocal/ipam-local/internal/lease"
)

// An agent that counts as answering overrules every fence.
func TestLateAnswerOfADeletedNodeDoesNotLast(t *testing.T) {
	l, report := New(lending.API{}, nil), &lease.Report{Identity: lease.Identity{Boot: "boot"}}
	for _, nodes := range []map[string]lending.NodeFacts{{"a": {UID: "1"}}, {}} {
		l.SeeNodes(nodes)
		l.Hear("a", report, time.Now())
		if got, want := l.view.IsAnswering("a", "boot"), len(nodes) > 0; got != want {
			t.Errorf("with the Nodes %v: got that it answers: %v, want %v", nodes, got, want)
		}
	}
}
