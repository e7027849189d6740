// Package layout has only tests, of how the project's packages fit together.
package layout

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/ipamlocal/ipam-local/"

// Each top-level folder may import only those before it. So nothing that is shipped imports the test bed.
func TestImportsRunOneWay(t *testing.T) {
	order := []string{"internal", "store", "gc", "plugins", "testbed", "scripts"}
	out, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, module+"...").Output()
	if err != nil {
		t.Fatal(err)
	}
	rank := func(path string) int {
		folder, _, _ := strings.Cut(strings.TrimPrefix(path, module), "/")
		return slices.Index(order, folder)
	}
	checked := 0
	for line := range strings.Lines(string(out)) {
		paths := strings.Fields(line)
		from := paths[0]
		for _, to := range paths[1:] {
			if !strings.HasPrefix(to, module) {
				continue
			}
			if checked++; rank(to) > rank(from) || rank(to) < 0 {
				t.Errorf("%s imports %s", from, to)
			}
		}
	}
	if checked == 0 {
		t.Fatal("no import was checked")
	}
}
