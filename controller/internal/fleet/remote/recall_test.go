package remote

import (
	"strings"
	"testing"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"

	"github.com/ipamlocal/ipam-local/internal/nodestate"
)

func TestViewerIsToldOfAnAgentThatIsNotAsAsked(t *testing.T) {
	for want, state := range map[string]nodestate.State{
		"0 of 1 nodes are in order":   {Mode: nodestate.Leave},
		"0 of 1 nodes are in order\n": {Mode: nodestate.Replace, Plugin: nodestate.Plugin{Failure: "it fails"}},
		"1 of 1 nodes are in order":   {Mode: nodestate.Replace},
	} {
		_, check := recall("n1", v1alpha1.NodeStatus{State: &state}, nil, "")
		got, _ := CheckTable([]Answer{check}, Cluster{}, false)
		if !strings.Contains(got, want) {
			t.Errorf("%+v: got %q, want %q", state, got, want)
		}
	}
}
