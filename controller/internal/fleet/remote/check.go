package remote

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/internal/table"
)

// Ignore drops from each answer the problems and warnings that have one of the codes.
func Ignore(answers []Answer, codes []string) {
	for i, a := range answers {
		var result output.Check
		if len(codes) == 0 || json.Unmarshal(a.Result, &result) != nil {
			continue
		}
		result.Problems, result.Warnings = Without(result.Problems, codes), Without(result.Warnings, codes)
		answers[i].Result, _ = json.Marshal(result) // it has only text
	}
}

// Without returns the problems that have none of the codes. It is never nil.
func Without(problems []output.Problem, codes []string) []output.Problem {
	return slices.DeleteFunc(append([]output.Problem{}, problems...),
		func(p output.Problem) bool { return slices.Contains(codes, string(p.Code)) })
}

// folded is one problem, as the first of its nodes has it.
type folded struct {
	label string
	output.Problem
	nodes []string
}

// particular matches what differs between nodes that have one problem: counts, addresses and IDs.
var particular = regexp.MustCompile(`[[:xdigit:].:]*\d[[:xdigit:].:]*s?`)

// folder gathers what many nodes say, so that each thing is printed once.
type folder struct {
	all   []*folded
	known map[string]*folded
}

func (f *folder) add(label, node string, p output.Problem) {
	key := strings.Join([]string{label, string(p.Code), p.File, p.Key, particular.ReplaceAllString(p.Message, "")}, "\n")
	// A node's second problem of one kind gets a line of its own.
	for f.known[key] != nil && f.known[key].nodes[len(f.known[key].nodes)-1] == node {
		key += "\n"
	}
	if f.known[key] == nil {
		f.known[key] = &folded{label: label, Problem: p}
		f.all = append(f.all, f.known[key])
	}
	f.known[key].nodes = append(f.known[key].nodes, node)
}

// labels are in the order of the output, which ends with what matters most.
var labels = []string{"not checked", "warning", "problem"}

// CheckTable lists each problem once, with its nodes and its remedy. It also returns how many should fail the check.
func CheckTable(answers []Answer, cluster Cluster, strict bool) (text string, failures int) {
	said, inOrder := folder{known: map[string]*folded{}}, 0
	for a, result := range results[output.Check](answers) {
		for _, skipped := range result.Skipped {
			said.add("not checked", a.Node, output.Problem{Message: skipped})
		}
		for _, p := range result.Warnings {
			said.add("warning", a.Node, p)
		}
		for _, p := range result.Problems {
			said.add("problem", a.Node, p)
		}
		failures += len(result.Problems)
		if strict {
			failures += len(result.Warnings)
		}
		if len(result.Problems)+len(a.Errors) == 0 && !cluster.faults(a.Node) {
			inOrder++
		}
	}
	for _, skipped := range cluster.Skipped {
		said.add("not checked", "", output.Problem{Message: skipped})
	}
	for _, p := range cluster.Warnings {
		said.add("warning", p.Node, p.Problem)
	}
	for _, p := range cluster.Problems {
		said.add("problem", p.Node, p.Problem)
	}
	failures += len(cluster.Problems)
	if strict {
		failures += len(cluster.Warnings)
	}
	slices.SortStableFunc(said.all, func(a, b *folded) int { return slices.Index(labels, a.label) - slices.Index(labels, b.label) })
	var out strings.Builder
	for _, f := range said.all {
		out.WriteString(f.String())
	}
	fmt.Fprintf(&out, "%d of %d nodes are in order\n", inOrder, len(answers))
	return out.String(), failures
}

func (f *folded) String() string {
	where := f.nodes[0]
	if len(f.nodes) > 1 {
		where = fmt.Sprintf("%d nodes (%s); on %s", len(f.nodes), table.SomeOf(f.nodes), where)
	}
	return f.Text(f.label, where)
}
