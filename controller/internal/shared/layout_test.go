package shared

import (
	"os/exec"
	"strings"
	"testing"
)

// The model can run the two plans only while they import nothing that acts. The node and the cluster meet only in the API's objects.
func TestImportsRunOneWay(t *testing.T) {
	const module = "github.com/ipamlocal/ipam-local/controller/"
	for pkg, forbidden := range map[string][]string{
		"api/v1alpha1":                        {"internal/"},
		"internal/shared/node/nodeplan":       {"internal/shared/node/leaser", "internal/shared/node/probe", "internal/shared/objects"},
		"internal/shared/cluster/clusterplan": {"internal/shared/cluster/allocator", "internal/shared/objects"},
		"internal/shared/node/leaser":         {"internal/shared/cluster/", "internal/fleet/", "internal/podcidr/"},
		"internal/shared/cluster/allocator":   {"internal/shared/node/", "internal/podcidr/"},
		"internal/podcidr/assigner":           {"internal/shared/", "internal/fleet/"},
	} {
		imports, err := exec.Command("go", "list", "-f", `{{join .Deps "\n"}}`, module+pkg).Output()
		if err != nil {
			t.Fatal(pkg, ": ", err)
		}
		for _, other := range forbidden {
			if strings.Contains(string(imports), module+other) {
				t.Errorf("%s imports %s", pkg, other)
			}
		}
	}
}
