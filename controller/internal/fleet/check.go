package fleet

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/internal/nodestate"
)

// Ignore drops from each answer the problems and warnings that have one of the codes.
func Ignore(answers []Answer, codes []string) {
	for i, a := range answers {
		var (
			fields map[string]json.RawMessage
			result checkResult
		)
		if len(codes) == 0 || json.Unmarshal(a.Result, &fields) != nil || json.Unmarshal(a.Result, &result) != nil ||
			fields == nil {
			continue
		}
		lists := map[string][]nodestate.Problem{"problems": result.Problems, "warnings": result.Warnings}
		for key, list := range lists {
			list = slices.DeleteFunc(list, func(p nodestate.Problem) bool { return slices.Contains(codes, p.Code) })
			fields[key], _ = json.Marshal(append([]nodestate.Problem{}, list...)) // it has only text
		}
		answers[i].Result, _ = json.Marshal(fields)
	}
}

// folded is one problem, as the first of its nodes has it.
type folded struct {
	label string
	nodestate.Problem
	nodes []string
}

// particular matches what differs between nodes that have one problem: counts, addresses and IDs.
var particular = regexp.MustCompile(`[[:xdigit:].:]*\d[[:xdigit:].:]*s?`)

// CheckTable lists each problem once, with its nodes and its remedy. It also returns how many should fail the check.
func CheckTable(answers []Answer, strict bool) (text string, failures int) {
	var all []*folded
	known, healthy := map[string]*folded{}, 0
	for node, result := range results[checkResult](answers) {
		if failures += len(result.Problems); len(result.Problems) == 0 {
			healthy++
		}
		if strict {
			failures += len(result.Warnings)
		}
		for i, p := range slices.Concat(result.Warnings, result.Problems) {
			label := map[bool]string{true: "warning", false: "problem"}[i < len(result.Warnings)]
			key := strings.Join([]string{label, p.Code, p.File, p.Key,
				particular.ReplaceAllString(p.Message, "")}, "\n")
			// A node's second problem of one kind gets a line of its own.
			for known[key] != nil && known[key].nodes[len(known[key].nodes)-1] == node {
				key += "\n"
			}
			if known[key] == nil {
				known[key] = &folded{label: label, Problem: p}
				all = append(all, known[key])
			}
			known[key].nodes = append(known[key].nodes, node)
		}
	}
	slices.SortStableFunc(all, func(a, b *folded) int { return strings.Compare(b.label, a.label) })
	var out strings.Builder
	for _, f := range all {
		out.WriteString(f.String())
	}
	fmt.Fprintf(&out, "%d of %d nodes are in order\n", healthy, len(answers))
	return out.String(), failures
}

func (f *folded) String() string {
	where, remedy, code := f.nodes[0], "remedy", ""
	if len(f.nodes) > 1 {
		where, remedy = fmt.Sprintf("%d nodes (%s); on %s", len(f.nodes), someOf(f.nodes), where), "remedy, for "+where
	}
	if f.Code != "" {
		code = " [" + f.Code + "]"
	} else { // an agent of an earlier release gives commands for a shell there
		remedy = "remedy, on that node"
	}
	parts := slices.DeleteFunc([]string{where, f.File, f.Key, f.Message}, func(part string) bool { return part == "" })
	return fmt.Sprintf("%s: %s%s\n  %s: %s\n", f.label, Escape(strings.Join(parts, ": ")), Escape(code), remedy,
		Escape(f.Remedy))
}
