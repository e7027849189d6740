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

	"github.com/ipamlocal/ipam-local/controller/internal/pool"
	"github.com/ipamlocal/ipam-local/internal/table"
	"github.com/ipamlocal/ipam-local/internal/textfile"
)

// maxPoolsFile is far above a file with a thousand pools, and as much as a ConfigMap holds.
const maxPoolsFile = 1 << 20

// fault names the line and the key.
func fault(at *yaml.Node, key, problem string) error {
	return fmt.Errorf("line %d: %s: %s", at.Line, key, problem)
}

func readPools(path string) ([]pool.Pool, error) {
	text, err := textfile.Read(path, maxPoolsFile)
	if err != nil {
		return nil, fmt.Errorf("--pools: %w", err)
	}
	pools, err := parsePools(text)
	if err != nil {
		return nil, fmt.Errorf("--pools %s: %s", path, table.Escape(strings.TrimPrefix(err.Error(), "yaml: ")))
	}
	return pools, nil
}

func parsePools(text []byte) (pools []pool.Pool, _ error) {
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return pools, nil
		} else if err != nil {
			return nil, err
		}
		top, err := mapping(document.Content[0], "the file", "pools")
		if err != nil {
			return nil, err
		}
		list, err := sequence(top["pools"], "pools")
		if err != nil {
			return nil, err
		}
		for _, item := range list {
			p, err := parsePool(item, fmt.Sprintf("pools[%d]", len(pools)), pools)
			if err != nil {
				return nil, err
			}
			pools = append(pools, p)
		}
	}
}

// resolved follows an alias, and returns nil for a null.
func resolved(n *yaml.Node) *yaml.Node {
	if n != nil && n.Alias != nil {
		n = n.Alias
	}
	if n == nil || n.Tag == "!!null" {
		return nil
	}
	return n
}

// mapping refuses a key that is repeated, or that is not among known, if there are any.
func mapping(n *yaml.Node, key string, known ...string) (map[string]*yaml.Node, error) {
	fields := map[string]*yaml.Node{}
	if n = resolved(n); n == nil {
		return fields, nil
	} else if n.Kind != yaml.MappingNode {
		return nil, fault(n, key, "want keys with values")
	}
	for pair := range slices.Chunk(n.Content, 2) {
		name := pair[0].Value
		path := strings.TrimPrefix(key+"."+name, "the file.")
		if fields[name] != nil {
			return nil, fault(pair[0], path, "the key is repeated")
		} else if len(known) > 0 && !slices.Contains(known, name) {
			return nil, fault(pair[0], path, "there is no such key; want "+strings.Join(known, ", "))
		}
		fields[name] = pair[1]
	}
	return fields, nil
}

func sequence(n *yaml.Node, key string) ([]*yaml.Node, error) {
	if n = resolved(n); n == nil {
		return nil, nil
	} else if n.Kind != yaml.SequenceNode {
		return nil, fault(n, key, "want a list in [ ]")
	}
	return n.Content, nil
}

// textOf returns "" for anything but a plain value.
func textOf(n *yaml.Node) string {
	if n = resolved(n); n == nil {
		return ""
	}
	return strings.TrimSpace(n.Value)
}

func parsePool(n *yaml.Node, key string, earlier []pool.Pool) (p pool.Pool, _ error) {
	fields, err := mapping(n, key, "name", "cidrs", "maskSizes", "nodeSelector")
	if err != nil {
		return p, err
	}
	p.Name = textOf(fields["name"])
	switch at := cmp.Or(fields["name"], n); {
	case len(validation.IsValidLabelValue(p.Name)) > 0 || p.Name == "":
		return p, fault(at, key+".name", "want a name of up to 63 letters, digits, -, _ and .")
	case slices.ContainsFunc(earlier, func(other pool.Pool) bool { return other.Name == p.Name }):
		return p, fault(at, key+".name", "another pool is called "+p.Name)
	}
	if p.Selector, err = parseSelector(fields["nodeSelector"], key+".nodeSelector"); err != nil {
		return p, err
	}
	cidrs, err := sequence(fields["cidrs"], key+".cidrs")
	masks, masksErr := sequence(fields["maskSizes"], key+".maskSizes")
	switch err := cmp.Or(err, masksErr); {
	case err != nil:
		return p, err
	case len(cidrs) == 0:
		return p, fault(cmp.Or(fields["cidrs"], n), key+".cidrs", "want one CIDR, or one of each family")
	case len(masks) > 0 && len(masks) != len(cidrs):
		return p, fault(fields["maskSizes"], key+".maskSizes",
			fmt.Sprintf("there are %d for %d CIDRs; give one for each", len(masks), len(cidrs)))
	}
	for i, item := range cidrs {
		cidrKey, maskAt, mask := fmt.Sprintf("%s.cidrs[%d]", key, i), item, ""
		cidr, err := parsePrefix(textOf(item))
		if err != nil {
			return p, fault(item, cidrKey, err.Error())
		} else if slices.ContainsFunc(p.Ranges, func(r pool.Range) bool { return FamilyOf(r.CIDR) == FamilyOf(cidr) }) {
			return p, fault(item, cidrKey,
				fmt.Sprintf("%s is a second CIDR of the family %s; give it a pool of its own", cidr, FamilyOf(cidr)))
		}
		if len(masks) > 0 {
			maskAt, mask = masks[i], cmp.Or(textOf(masks[i]), "null")
		}
		r, err := rangeOf(cidr, mask)
		if err != nil {
			return p, fault(maskAt, fmt.Sprintf("%s.maskSizes[%d]", key, i), err.Error())
		}
		p.Ranges = append(p.Ranges, r)
	}
	return p, nil
}

func parseSelector(n *yaml.Node, key string) (map[string]string, error) {
	fields, err := mapping(n, key)
	selector := map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		value := resolved(fields[name])
		if value == nil || value.Kind != yaml.ScalarNode {
			return nil, fault(fields[name], key+"."+name, "want a label and its value, as in {tier: edge}")
		}
		bad := append(validation.IsQualifiedName(name), validation.IsValidLabelValue(value.Value)...)
		if len(bad) > 0 {
			return nil, fault(value, key+"."+name, bad[0])
		}
		selector[name] = value.Value
	}
	return selector, err
}
