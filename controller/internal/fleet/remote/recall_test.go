package remote

import (
	"strings"
	"testing"

	"github.com/ipamlocal/ipam-local/controller/internal/fleet/ipamnode"
	"github.com/ipamlocal/ipam-local/internal/nodestate"
)

func TestViewerIsToldOfAnAgentThatIsNotAsAsked(t *testing.T) {
	for want, state := range map[string]nodestate.State{
		"0 of 1 nodes are in order":   {Mode: nodestate.Leave},
		"0 of 1 nodes are in order\n": {Mode: nodestate.Replace, Plugin: nodestate.Plugin{Failure: "it fails"}},
		"1 of 1 nodes are in order":   {Mode: nodestate.Replace},
	} {
		got, _ := CheckTable([]Answer{recall("n1", ipamnode.Status{State: &state}, nil, "")}, Cluster{}, false)
		if !strings.Contains(got, want) {
			t.Errorf("%+v: got %q, want %q", state, got, want)
		}
	}
}
