// Package ipamnode is the custom resource in which the monitor keeps what each node's agent has told it.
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

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"

	"github.com/ipamlocal/ipam-local/internal/nodestate"
)

// Kind names the resource. deploy/chart/templates/crd.yaml has its schema.
var Kind = schema.GroupVersionKind{Group: "ipam-local.dev", Version: "v1alpha1", Kind: "IPAMNode"}

// Path is that of the collection.
const Path = "/apis/ipam-local.dev/v1alpha1/ipamnodes"

// Agent is how the monitor fares with a node's.
type Agent string

// Its values.
const (
	Answering Agent = "Answering"
	Absent    Agent = "Absent"
	Silent    Agent = "Silent"
	Garbled   Agent = "Garbled"
)

// IPAMNode has its Node's name.
type IPAMNode struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Status            Status `json:"status"`
}

// Status is documented output. It has a State only while the agent answers.
type Status struct {
	Agent Agent `json:"agent"`
	// Pod is the agent's. Message is what most needs an admin's eye, or "".
	Pod     string `json:"pod,omitempty"`
	Message string `json:"message,omitempty"`
	// Changed is when the monitor last wrote this.
	Changed metav1.Time `json:"changed,omitzero"`
	Summary *Summary    `json:"summary,omitempty"`
	*nodestate.State
}

// Summary has the columns of kubectl get. The counts are those of the fullest range set.
type Summary struct {
	Usage     string `json:"usage,omitempty"`
	Used      int    `json:"used"`
	Cooling   int    `json:"cooling"`
	Free      string `json:"free,omitempty"`
	Range     string `json:"range,omitempty"`
	Leaked    int    `json:"leaked"`
	Orphans   int    `json:"orphans"`
	Conflicts int    `json:"conflicts"`
	Problems  int    `json:"problems"`
}

// StatusOf returns that of a node whose agent answers.
func StatusOf(pod string, state nodestate.State) Status {
	state.LastGrant = time.Time{} // it changes with every pod
	sum := Summary{Leaked: state.Count("leaked"), Orphans: state.Orphans(), Conflicts: state.Count("conflict")}
	if _, set, found := state.Fullest(); found {
		sum.Usage = fmt.Sprintf("%d%%", int(100*set.Usage()))
		sum.Used = set.Used
		sum.Cooling = set.Cooling
		free, _ := strconv.ParseFloat(set.Free, 64)
		sum.Free = strconv.FormatFloat(free, 'g', 7, 64)
		sum.Range = nodestate.Clip(strings.Join(set.Ranges, ","))
	}
	status := Status{Agent: Answering, Pod: pod, Message: cmp.Or(state.Plugin.Failure, state.Plugin.Kept),
		State: &state}
	sum.Problems = len(state.Problems)
	if sum.Problems > 0 {
		status.Message = cmp.Or(status.Message, state.Problems[0].Message)
	}
	status.Summary = &sum
	return status
}

// Digests returns one of all of s, and one that leaves out what changes as pods come and go.
func (s Status) Digests() (all, state string) {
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
func List(ctx context.Context, api rest.Interface) (map[string]Status, error) {
	all := map[string]Status{}
	for next := ""; ; {
		var page struct {
			Metadata metav1.ListMeta
			Items    []IPAMNode
		}
		body, err := api.Get().AbsPath(Path).Param("limit", "500").Param("continue", next).
			SetHeader("Accept", "application/json").DoRaw(ctx)
		if err == nil {
			err = json.Unmarshal(body, &page)
		}
		if err != nil {
			return nil, fmt.Errorf("list the IPAMNodes: %w", err)
		}
		for _, item := range page.Items {
			all[item.Name] = item.Status
		}
		next = page.Metadata.Continue
		if next == "" {
			return all, nil
		}
	}
}
