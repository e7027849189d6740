package check

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ipamlocal/ipam-local/internal/advice"
)

const (
	goodConfig = `{"cniVersion":"1.0.0","name":"a","type":"ptp","ipam":{"type":"host-local","subnet":"10.1.0.0/24"}}`
	attachment = "kind: NetworkAttachmentDefinition\nmetadata: {name: a}\nspec:\n"
	// slipInLine4 lacks a comma.
	slipInLine4 = "{\n    \"cniVersion\": \"1.0.0\",\n    \"type\": \"ptp\"\n    \"ipam\": {}\n    }"
)

func TestManifests(t *testing.T) {
	escaped := strings.NewReplacer("\n", "\\n\\\n", `"`, `\"`).Replace(slipInLine4)
	for name, c := range map[string]struct{ text, want string }{
		"a slip in a block":          {attachment + "  config: |\n    " + slipInLine4, "problem: line 8:"},
		"a slip in a folded block":   {attachment + "  config: >-\n    " + slipInLine4, "problem: line 8:"},
		"a slip in single quotes":    {attachment + "  config: '" + slipInLine4 + "'", "problem: line 7:"},
		"a slip in double quotes":    {attachment + `  config: "` + escaped + `"`, "problem: line 7:"},
		"a slip in one escaped line": {attachment + fmt.Sprintf("  config: %q", slipInLine4), "problem: line 4:"},
		"an alias":                   {attachment + "  shared: &it '" + goodConfig + "'\n  config: *it", "warning: every node"},
		"a template":                 {attachment + "  config: {{ toJson .Values.config }}\n{{- end }}", "render it first"},
		"a template in a string":     {attachment + "  config: '{\"mtu\": {{ .Values.mtu }}}'", "render it first"},
		"an operator's network": {
			"kind: SriovNetwork\nmetadata: {name: fast}\nspec:\n  ipam: '{\"type\":\"host-local\",\"subnet\":\"10.1.0.0/33\"}'",
			"10.1.0.0/33",
		},
		"another object": {"kind: Deployment\nmetadata: {name: web}\nspec: {config: [1]}", "no CNI config was found in Deployment web"},
	} {
		dir := t.TempDir()
		for file, text := range map[string]string{"it.yaml": c.text, "good.conf": strings.ReplaceAll(goodConfig, "10.1.", "10.2.")} {
			if err := os.WriteFile(filepath.Join(dir, file), []byte(text), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		result := NewResult(advice.Reader{})
		result.Files([]string{dir})
		got := strings.Join(result.Skipped, "\n")
		for _, p := range result.Problems {
			got += "problem: " + p.Message + "\n" + p.Remedy
		}
		for _, p := range result.Warnings {
			got += "warning: " + p.Message
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}
