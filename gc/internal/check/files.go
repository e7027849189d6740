// Package check finds what is wrong with CNI configs, and with a node's set-up.
package check

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/store"
	"github.com/ipamlocal/ipam-local/internal/textfile"
)

// Problem is one thing that is wrong. The fields are documented output.
type Problem struct {
	// File and Key are empty for a problem of the node's.
	File    string `json:"file"`
	Key     string `json:"key"`
	Message string `json:"message"`
	Remedy  string `json:"remedy"`
}

// Result is the outcome of a check. The fields are documented output.
type Result struct {
	Problems []Problem `json:"problems"`
	// Passed says what was found to be in order.
	Passed []string `json:"passed"`

	networks []network
}

// NewResult returns one with nothing in it.
func NewResult() *Result { return &Result{Problems: []Problem{}, Passed: []string{}} }

func (r *Result) fail(p Problem) { r.Problems = append(r.Problems, p) }
func (r *Result) pass(text string) {
	if !slices.Contains(r.Passed, text) { // two files can name one network
		r.Passed = append(r.Passed, text)
	}
}

// source is a CNI config and where it was found.
type source struct {
	file string
	// key leads to the config inside a manifest, and line is its first line there.
	key  string
	line int
	name store.Network
	text []byte
}

// Files checks CNI configs, and manifests that hold some. It needs nothing but the files.
func (r *Result) Files(paths []string) {
	found := 0
	for _, path := range expandDirs(paths) {
		sources := r.read(path)
		for _, s := range sources {
			r.config(s)
		}
		found += len(sources)
	}
	r.overlaps()
	if found == 0 && len(r.Problems) == 0 && len(paths) > 0 {
		r.fail(Problem{File: strings.Join(paths, ", "), Message: "there is no CNI config here", Remedy: "name a .conf, a .conflist, a ConfigMap or a NetworkAttachmentDefinition"})
	}
}

// expandDirs puts in place of each directory the configs and manifests that are directly in it.
func expandDirs(paths []string) (files []string) {
	for _, path := range paths {
		entries, notADir := os.ReadDir(path)
		if notADir != nil || path == stdinName {
			files = append(files, path)
			continue
		}
		for _, entry := range entries {
			if !entry.IsDir() && slices.Contains([]string{".conf", ".conflist", ".json", ".yaml", ".yml"}, filepath.Ext(entry.Name())) {
				files = append(files, filepath.Join(path, entry.Name()))
			}
		}
	}
	return files
}

// stdinName is the file name that stands for standard input.
const stdinName = "-"

func readFile(path string) ([]byte, error) {
	if path == stdinName {
		return textfile.ReadAtMost(os.Stdin, "standard input", netconf.MaxSize)
	}
	return textfile.ReadRaw(path, netconf.MaxSize)
}

func (r *Result) read(path string) []source {
	raw, err := readFile(path)
	if err != nil {
		r.fail(Problem{File: path, Message: err.Error(), Remedy: "name a file that can be read"})
		return nil
	}
	text := textfile.Normalise(raw)
	var manifest struct{ APIVersion, Kind string }
	isJSON := json.Unmarshal(text, &manifest) == nil
	ext := filepath.Ext(path)
	meantAsJSON := slices.Contains([]string{".conf", ".conflist", ".json"}, ext) || (path == stdinName && bytes.HasPrefix(bytes.TrimSpace(text), []byte("{")))
	if manifest.Kind != "" || (!isJSON && !meantAsJSON) {
		return r.readManifests(path, text)
	}
	if !json.Valid(raw) && json.Valid(text) {
		r.fail(Problem{File: path, Message: "line 1: the file starts with a byte order mark, which runtimes refuse", Remedy: "save it as UTF-8 without one"})
	}
	return []source{{file: path, line: 1, text: text, name: store.Network(nameOfListDir(path))}}
}

// nameOfListDir returns the network's name if the file is one plugin of a list that
// keeps its plugins in a directory of that name.
func nameOfListDir(path string) string {
	dir := filepath.Dir(path)
	siblings, _ := filepath.Glob(filepath.Join(filepath.Dir(dir), "*.conflist"))
	for _, list := range siblings {
		if data, _ := os.ReadFile(list); string(netconf.NameOf(data)) == filepath.Base(dir) {
			return filepath.Base(dir)
		}
	}
	return ""
}

// manifest has the parts of a Kubernetes object that can hold a CNI config.
type manifest struct {
	Kind     string
	Metadata struct{ Name string }
	Data     map[string]yaml.Node
	Spec     struct{ Config yaml.Node }
	Items    []yaml.Node
}

func (r *Result) readManifests(path string, text []byte) (sources []source) {
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		err := decoder.Decode(&document)
		if errors.Is(err, io.EOF) {
			return sources
		} else if err != nil {
			r.fail(Problem{File: path, Message: strings.TrimPrefix(err.Error(), "yaml: "), Remedy: "mend the YAML"})
			return sources
		}
		sources = append(sources, r.configsIn(path, &document)...)
	}
}

// looksLikeCNI tells a network config from a ConfigMap's other values.
var looksLikeCNI = regexp.MustCompile(`(?s)^\s*\{.*"(cniVersion|plugins|ipam|delegates?)"`)

func (r *Result) configsIn(path string, document *yaml.Node) (sources []source) {
	var kind struct{ Kind string }
	if document.Decode(&kind) != nil || (kind.Kind != "ConfigMap" && kind.Kind != "NetworkAttachmentDefinition" && !strings.HasSuffix(kind.Kind, "List")) {
		return nil
	}
	var m manifest
	if err := document.Decode(&m); err != nil {
		r.fail(Problem{File: path, Message: strings.Join(strings.Fields(strings.TrimPrefix(err.Error(), "yaml: ")), " "), Remedy: "mend the YAML"})
	}
	add := func(key string, value yaml.Node, name string) {
		line := value.Line
		if value.Style&(yaml.LiteralStyle|yaml.FoldedStyle) != 0 {
			line++
		}
		sources = append(sources, source{path, m.Kind + " " + m.Metadata.Name + ": " + key + ": ", line, store.Network(name), fillTemplate(value.Value)})
	}
	for _, key := range slices.Sorted(maps.Keys(m.Data)) {
		if looksLikeCNI.MatchString(m.Data[key].Value) {
			add("data."+key, m.Data[key], "")
		}
	}
	if config := m.Spec.Config; config.Kind == yaml.MappingNode {
		r.fail(Problem{File: path, Key: m.Kind + " " + m.Metadata.Name + ": spec.config", Message: fmt.Sprintf("line %d: it is a mapping, and Multus takes only text", config.Line), Remedy: `write it as JSON after "config: |"`})
	} else if config.Value != "" {
		add("spec.config", config, m.Metadata.Name)
	}
	for i := range m.Items {
		sources = append(sources, r.configsIn(path, &m.Items[i])...)
	}
	return sources
}

// templateNumber is a placeholder outside quotes, as Calico's ConfigMap has for its MTU.
var templateNumber = regexp.MustCompile(`(:\s*)__[A-Z_]+__`)

func fillTemplate(text string) []byte { return []byte(templateNumber.ReplaceAllString(text, "${1}0")) }

// syntaxError gives the line of the file, or returns "".
func (s source) syntaxError() string {
	var skipped json.RawMessage
	bad, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(s.text, &skipped))
	if !ok {
		return ""
	}
	before := bytes.TrimRight(s.text[:min(int(bad.Offset), len(s.text))], "\n")
	return fmt.Sprintf("line %d: %s", cmp.Or(s.line, 1)+bytes.Count(before, []byte("\n")), bad)
}
