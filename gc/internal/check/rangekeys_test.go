package check

import (
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

type schema struct {
	Properties map[string]schema
	Items      *schema
}

// at follows keys, and goes through any lists.
func (s schema) at(path string) schema {
	for key := range strings.SplitSeq(path, ".") {
		for s = s.Properties[key]; s.Items != nil; {
			s = *s.Items
		}
	}
	return s
}

func TestKeysAreThoseOfTheSchema(t *testing.T) {
	var definition struct {
		Spec struct {
			Versions []struct {
				Schema struct {
					Root schema `yaml:"openAPIV3Schema"`
				}
			}
		}
	}
	text, err := os.ReadFile("../../../deploy/chart/definitions/ipam-local.dev_ipamranges.yaml")
	if err != nil {
		t.Fatal(err)
	}
	if err := yaml.Unmarshal(text, &definition); err != nil {
		t.Fatal(err)
	}
	for path, keys := range map[string][]string{
		"spec": specKeys, "spec.ranges": rangeKeys, "spec.whereabouts": whereaboutsKeys,
		"spec.namespaceSelector": selectorKeys, "spec.namespaceSelector.matchExpressions": labelTestKeys,
	} {
		want := slices.Sorted(maps.Keys(definition.Spec.Versions[0].Schema.Root.at(path).Properties))
		if !slices.Equal(keys, want) {
			t.Errorf("got the keys %q for %s, want %q", keys, path, want)
		}
	}
}
