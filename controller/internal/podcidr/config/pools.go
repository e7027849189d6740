package config

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/ipamlocal/ipam-local/controller/internal/podcidr/cidrpool"
	"github.com/ipamlocal/ipam-local/internal/table"
	"github.com/ipamlocal/ipam-local/internal/textfile"
)

// maxPoolsFile is far above a file with a thousand pools, and as much as a ConfigMap holds.
const maxPoolsFile = 1 << 20

// word is a value in the file, with its line for an error. The line is 0 for a key that is absent.
type word struct {
	text    string
	line    int
	isPlain bool
}

// UnmarshalYAML takes a list or a mapping too, so that the error for it can name its key.
func (w *word) UnmarshalYAML(n *yaml.Node) error {
	*w = word{strings.TrimSpace(n.Value), n.Line, n.Kind == yaml.ScalarNode}
	return nil
}

// fault names the line and the key.
func (w word) fault(key, problem string) error {
	if w.line == 0 {
		return fmt.Errorf("%s: %s", key, problem)
	}
	return fmt.Errorf("line %d: %s: %s", w.line, key, problem)
}

type poolsFile struct{ Pools []writtenPool }

type writtenPool struct {
	Name         word
	CIDRs        []word          `yaml:"cidrs"`
	MaskSizes    []word          `yaml:"maskSizes"`
	NodeSelector map[string]word `yaml:"nodeSelector"`
}

// plainWords takes this package's names out of the decoder's errors.
var plainWords = strings.NewReplacer(
	"yaml: ", "", "unmarshal errors:\n  ", "", "\n  ", "; ",
	"not found in type config.poolsFile", "is unknown; want pools",
	"not found in type config.writtenPool", "is unknown; want name, cidrs, maskSizes or nodeSelector",
	"[]config.word", "a list in [ ]", "[]config.writtenPool", "a list of pools",
	"map[string]config.word", "labels with values", "config.writtenPool", "a pool", "config.poolsFile", "the key pools",
)

func readPools(path string) ([]cidrpool.Pool, error) {
	text, err := textfile.Read(path, maxPoolsFile)
	if err != nil {
		return nil, fmt.Errorf("--pools: %w", err)
	}
	pools, err := parsePools(text)
	if err != nil {
		return nil, fmt.Errorf("--pools %s: %s", path, table.Escape(plainWords.Replace(err.Error())))
	}
	return pools, nil
}

func parsePools(text []byte) (pools []cidrpool.Pool, _ error) {
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	decoder.KnownFields(true)
	for {
		var file poolsFile
		err := decoder.Decode(&file)
		if errors.Is(err, io.EOF) {
			return pools, nil
		}
		if err != nil {
			return nil, err
		}
		for _, written := range file.Pools {
			p, err := written.check(fmt.Sprintf("pools[%d]", len(pools)), pools)
			if err != nil {
				return nil, err
			}
			pools = append(pools, p)
		}
	}
}

func (w writtenPool) check(key string, earlier []cidrpool.Pool) (p cidrpool.Pool, err error) {
	p.Name = w.Name.text
	switch {
	case len(validation.IsValidLabelValue(p.Name)) > 0 || p.Name == "":
		return p, w.Name.fault(key+".name", "want a name of up to 63 letters, digits, -, _ and .")
	case slices.ContainsFunc(earlier, func(other cidrpool.Pool) bool { return other.Name == p.Name }):
		return p, w.Name.fault(key+".name", "another pool is called "+p.Name)
	case len(w.CIDRs) == 0:
		return p, w.Name.fault(key+".cidrs", "want one CIDR, or one of each family")
	case len(w.MaskSizes) > 0 && len(w.MaskSizes) != len(w.CIDRs):
		return p, w.MaskSizes[0].fault(key+".maskSizes",
			fmt.Sprintf("there are %d for %d CIDRs; give one for each", len(w.MaskSizes), len(w.CIDRs)))
	}
	if p.Selector, err = w.selector(key + ".nodeSelector"); err != nil {
		return p, err
	}
	p.Ranges, err = w.ranges(key)
	return p, err
}

func (w writtenPool) ranges(key string) (ranges []cidrpool.Range, _ error) {
	for i, item := range w.CIDRs {
		cidrKey := fmt.Sprintf("%s.cidrs[%d]", key, i)
		cidr, err := parsePrefix(item.text)
		if err != nil {
			return nil, item.fault(cidrKey, err.Error())
		}
		if slices.ContainsFunc(ranges, func(r cidrpool.Range) bool { return FamilyOf(r.CIDR) == FamilyOf(cidr) }) {
			return nil, item.fault(cidrKey,
				fmt.Sprintf("%s is a second CIDR of the family %s; give it a pool of its own", cidr, FamilyOf(cidr)))
		}
		mask := word{line: item.line}
		if len(w.MaskSizes) > 0 {
			mask = w.MaskSizes[i]
			mask.text = cmp.Or(mask.text, "nothing") // "" would stand for the default
		}
		r, err := rangeOf(cidr, mask.text)
		if err != nil {
			return nil, mask.fault(fmt.Sprintf("%s.maskSizes[%d]", key, i), err.Error())
		}
		ranges = append(ranges, r)
	}
	return ranges, nil
}

func (w writtenPool) selector(key string) (map[string]string, error) {
	selector := map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(w.NodeSelector)) {
		value := w.NodeSelector[name]
		if !value.isPlain {
			return nil, value.fault(key+"."+name, "want a label and its value, as in {tier: edge}")
		}
		if bad := append(validation.IsQualifiedName(name), validation.IsValidLabelValue(value.text)...); len(bad) > 0 {
			return nil, value.fault(key+"."+name, bad[0])
		}
		selector[name] = value.text
	}
	return selector, nil
}
