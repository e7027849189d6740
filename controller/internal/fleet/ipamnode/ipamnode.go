// Package ipamnode fills in and reads the IPAMNodes, in which the monitor keeps what each node's agent has told it.
package ipamnode

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/controller/api/v1alpha1"
	"github.com/ipamlocal/ipam-local/controller/internal/kube/resource"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/ipamlocal/ipam-local/internal/nodestate"
)

// Path is that of the collection.
const Path = "/apis/" + v1alpha1.APIVersion + "/ipamnodes"

// StatusOf returns that of a node whose agent answers.
func StatusOf(pod string, state nodestate.State) v1alpha1.NodeStatus {
	state.LastGrant = time.Time{} // it changes with every pod
	sum := v1alpha1.NodeSummary{Leaked: state.Count("leaked"), Orphans: state.Orphans(), Conflicts: state.Count("conflict")}
	if _, set, found := state.Fullest(); found {
		sum.Usage = fmt.Sprintf("%d%%", int(100*set.Usage()))
		sum.Used = set.Used
		sum.Cooling = set.Cooling
		free, _ := strconv.ParseFloat(set.Free, 64)
		sum.Free = strconv.FormatFloat(free, 'g', 7, 64)
		sum.Range = nodestate.Clip(strings.Join(set.Ranges, ","))
	}
	status := v1alpha1.NodeStatus{Agent: v1alpha1.Answering, Pod: pod, Message: cmp.Or(state.Plugin.Failure, state.Plugin.Kept),
		State: &state}
	sum.Problems = len(state.Problems)
	if sum.Problems > 0 {
		status.Message = cmp.Or(status.Message, state.Problems[0].Message)
	}
	status.Summary = &sum
	return status
}

// Digests returns one of all of s, and one that leaves out what changes as pods come and go.
func Digests(s v1alpha1.NodeStatus) (all, state string) {
	s.Changed = metav1.Time{}
	text, _ := json.Marshal(s) // it has nothing that could fail
	essence := fmt.Sprint(s.Agent, s.Pod)
	if s.State != nil {
		essence += fmt.Sprint(s.Version, s.Mode, s.Plugin, s.Supply == nodestate.None, s.Summary.Conflicts > 0,
			s.Summary.Orphans > 0)
		for _, n := range s.Networks {
			essence += fmt.Sprint(n.Name, n.DataDir, n.ForPods, n.Settings)
			for _, set := range n.Sets {
				essence += fmt.Sprint(set.Ranges, set.Capacity)
			}
		}
		for _, p := range slices.Concat(s.Problems, s.Warnings) {
			essence += fmt.Sprint(p.Code, p.File, p.Key)
		}
	}
	digest := func(data []byte) string { return fmt.Sprintf("%.8x", sha256.Sum256(data)) }
	return digest(text), digest([]byte(essence))
}

// List returns them by name. api may be the client of any group.
func List(ctx context.Context, api rest.Interface) (map[string]v1alpha1.NodeStatus, error) {
	kind := resource.Kind{APIVersion: v1alpha1.APIVersion, Name: "IPAMNode", Plural: "ipamnodes"}
	all := map[string]v1alpha1.NodeStatus{}
	err := resource.Collection[*v1alpha1.IPAMNode]{Kind: kind, Client: api}.Each(ctx, func(n *v1alpha1.IPAMNode) { all[n.Name] = n.Status })
	return all, err
}
