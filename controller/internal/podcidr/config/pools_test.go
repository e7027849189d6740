package config

import (
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
)

const goodPools = `# The small nodes.
pools:
  - name: edge
    nodeSelector: {tier: edge}
    cidrs: [10.1.0.0/16, fd00::/48]
    maskSizes: [auto, 64]
  - name: rest
    cidrs: [10.2.0.0/16]
`

func parseFile(t *testing.T, text string) (Config, error) {
	path := t.TempDir() + "/pools.yaml"
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return Parse([]string{"--pools", path, "--cluster-cidrs", "10.3.0.0/16"}, io.Discard)
}

func TestPoolsFileAsPeopleSaveIt(t *testing.T) {
	const want = "10.1.0.0/16 by -1; fd00::/48 by 64; 10.2.0.0/16 by 24; 10.3.0.0/16 by 24; "
	for _, text := range []string{goodPools, "\ufeff" + strings.ReplaceAll(goodPools, "\n", "\r\n"), "---\n" + goodPools + "\n\n"} {
		if c, err := parseFile(t, text); err != nil || describe(c) != want || c.Pools[0].Selector["tier"] != "edge" {
			t.Errorf("%q gave %s, %v", text, describe(c), err)
		}
	}
}

func TestBadPoolsNameTheLineAndTheKey(t *testing.T) {
	for _, c := range [][3]string{
		{"maskSizes", "maskSize", "line 6: field maskSize is unknown; want name, cidrs, maskSizes"},
		{"name: rest", "name: rest\n    name: again", `line 8: mapping key "name" already defined`},
		{"[10.2.0.0/16]", "10.2.0.0/16", "into a list in [ ]"},
		{"name: rest", "name: edge", "line 7: pools[1].name: another pool"},
		{"10.2.0.0/16", "10.2.0.1/16", "line 8: pools[1].cidrs[0]: 10.2.0.1/16 has host bits"},
		{"auto, 64", "8, 64", "line 6: pools[0].maskSizes[0]: /8 is shorter"},
		{"fd00::/48", "10.9.0.0/16", "line 5: pools[0].cidrs[1]: 10.9.0.0/16 is a second CIDR"},
		{"{tier: edge}", "{tier: [edge]}", "line 4: pools[0].nodeSelector.tier"},
		{"{tier: edge}", "{a b: edge}", "line 4: pools[0].nodeSelector.a b"},
	} {
		if _, err := parseFile(t, strings.Replace(goodPools, c[0], c[1], 1)); !strings.Contains(fmt.Sprint(err), c[2]) {
			t.Errorf("want %q, got %v", c[2], err)
		}
	}
}

func TestEveryPoolHasTheFirstOnesFamilyFirst(t *testing.T) {
	c, err := parseFile(t, strings.Replace(goodPools, "[10.2.0.0/16]", `["fd02::/48", 10.2.0.0/16]`, 1))
	if want := "10.2.0.0/16 by 24; fd02::/48 by 64"; err != nil || !strings.Contains(describe(c), want) {
		t.Errorf("got %s, %v", describe(c), err)
	}
}
