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
	"github.com/ipamlocal/ipam-local/internal/textfile"
	"github.com/ipamlocal/ipam-local/store"
)

// kind is that of the manifest that holds a config. It is empty for a file that is the config.
type kind string

const configMap, networkAttachment kind = "ConfigMap", "NetworkAttachmentDefinition"

// source is a CNI config and where it was found.
type source struct {
	file string
	kind kind
	// key leads to the config inside a manifest, and line is its first line there.
	key  string
	line int
	name store.Network
	text []byte
	// chosen is whether it is the one that a CRI runtime should use. spare is whether it is
	// a sample or a leftover that nothing uses, so that its faults are only warnings.
	chosen, spare bool
	hasBOM        bool
}

func (s *source) problem(code Code, key, message, remedy string) Problem {
	return Problem{Code: code, File: s.file, Key: strings.TrimSuffix(s.key+key, ": "), Message: message, Remedy: remedy}
}

// Files checks CNI configs, manifests that hold some, and defaults files. It needs nothing but the files.
func (r *Result) Files(paths []string) {
	for _, path := range expandDirs(paths) {
		r.configs = append(r.configs, r.read(path)...)
	}
	r.findWinners()
	for _, s := range r.configs {
		r.lint(s)
	}
	r.sharedBridges()
	r.overlaps()
	if len(r.configs)+len(r.Problems)+len(r.Passed) == 0 && len(paths) > 0 {
		r.fail(Problem{Code: NoConfig, File: strings.Join(paths, ", "), Message: "there is no CNI config here",
			Remedy: "name a .conf, a .conflist, a ConfigMap or a NetworkAttachmentDefinition"})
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
			if !entry.IsDir() && slices.Contains([]string{".conf", ".conflist", ".json", ".yaml", ".yml"},
				filepath.Ext(entry.Name())) {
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

func (r *Result) read(path string) []*source {
	raw, err := readFile(path)
	if err != nil {
		r.fail(Problem{Code: Unreadable, File: path, Message: err.Error(), Remedy: "name a file that can be read"})
		return nil
	}
	text := textfile.Normalise(raw)
	if filepath.Base(path) == filepath.Base(netconf.DefaultsFile) || netconf.LooksLikeDefaults(text) {
		if _, errs := netconf.ParseDefaults(text); len(errs) > 0 {
			r.defaults(path, errs)
		} else {
			r.pass(path + ": the defaults are in order")
		}
		return nil
	}
	var manifest struct{ APIVersion, Kind string }
	isJSON := json.Unmarshal(text, &manifest) == nil
	ext := filepath.Ext(path)
	meantAsJSON := slices.Contains([]string{".conf", ".conflist", ".json"}, ext) ||
		(path == stdinName && bytes.HasPrefix(bytes.TrimSpace(text), []byte("{")))
	if manifest.Kind != "" || (!isJSON && !meantAsJSON) {
		return r.readManifests(path, text)
	}
	hasBOM := !json.Valid(raw) && json.Valid(text)
	if hasBOM {
		r.fail(Problem{
			Code: Syntax, File: path, Message: "line 1: the file starts with a byte order mark, which runtimes refuse",
			Remedy: "save it as UTF-8 without one",
		})
	}
	return []*source{{file: path, line: 1, text: text, hasBOM: hasBOM, name: r.nameOfListDir(path)}}
}

// nameOfListDir returns the network's name if the file is one plugin of a list that
// keeps its plugins in a directory of that name.
func (r *Result) nameOfListDir(path string) store.Network {
	dir := filepath.Dir(path)
	name, known := r.listDirs[dir]
	if !known {
		lists, _ := filepath.Glob(filepath.Join(filepath.Dir(dir), "*.conflist"))
		for _, list := range lists {
			if data, _ := textfile.Read(list, netconf.MaxSize); string(netconf.NameOf(data)) == filepath.Base(dir) {
				name = netconf.NameOf(data)
			}
		}
		r.listDirs[dir] = name
	}
	return name
}

// manifest has the parts of a Kubernetes object that can hold a CNI config.
type manifest struct {
	Kind     string
	Metadata struct{ Name string }
	Data     map[string]yaml.Node
	Spec     struct{ Config yaml.Node }
	Items    []yaml.Node
}

func (r *Result) readManifests(path string, text []byte) (sources []*source) {
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		err := decoder.Decode(&document)
		if errors.Is(err, io.EOF) {
			return sources
		} else if err != nil {
			r.fail(badYAML(path, err))
			return sources
		}
		sources = append(sources, r.configsIn(path, &document)...)
	}
}

// looksLikeCNI tells a network config from a ConfigMap's other values.
var looksLikeCNI = regexp.MustCompile(`(?s)^\s*\{.*"(cniVersion|plugins|ipam|delegates?)"`)

func (r *Result) configsIn(path string, document *yaml.Node) (sources []*source) {
	var head struct{ Kind kind }
	if document.Decode(&head) != nil ||
		(head.Kind != configMap && head.Kind != networkAttachment && !strings.HasSuffix(string(head.Kind), "List")) {
		return nil
	}
	var m manifest
	if err := document.Decode(&m); err != nil {
		r.fail(badYAML(path, err))
	}
	add := func(key string, value yaml.Node, name string) {
		line := value.Line
		if value.Style&(yaml.LiteralStyle|yaml.FoldedStyle) != 0 {
			line++
		}
		sources = append(sources, &source{
			file: path, kind: kind(m.Kind), key: m.Kind + " " + m.Metadata.Name + ": " + key + ": ", line: line,
			name: store.Network(name), text: fillTemplate(value.Value),
		})
	}
	for _, key := range slices.Sorted(maps.Keys(m.Data)) {
		if looksLikeCNI.MatchString(m.Data[key].Value) {
			add("data."+key, m.Data[key], "")
		}
	}
	if config := m.Spec.Config; config.Kind == yaml.MappingNode {
		r.fail(Problem{
			Code: Syntax, File: path, Key: m.Kind + " " + m.Metadata.Name + ": spec.config",
			Message: fmt.Sprintf("line %d: it is a mapping, and Multus takes only text", config.Line),
			Remedy:  `write it as JSON after "config: |"`,
		})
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
func (s *source) syntaxError() string {
	var skipped json.RawMessage
	bad, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(s.text, &skipped))
	if !ok {
		return ""
	}
	before := bytes.TrimRight(s.text[:min(int(bad.Offset), len(s.text))], "\n")
	return fmt.Sprintf("line %d: %s", cmp.Or(s.line, 1)+bytes.Count(before, []byte("\n")), bad)
}

func badYAML(path string, err error) Problem {
	words := strings.Fields(strings.TrimPrefix(err.Error(), "yaml: "))
	return Problem{Code: Syntax, File: path, Message: strings.Join(words, " "), Remedy: "mend the YAML"}
}
