package check

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/ipamlocal/ipam-local/gc/internal/node"
	"github.com/ipamlocal/ipam-local/internal/netconf"
	"github.com/ipamlocal/ipam-local/internal/output"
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
	// key leads to the config inside a manifest, and lineAt finds the line there of an offset in text.
	key    string
	lineAt func(offset int) int
	name   store.Network
	text   []byte
	// chosen is whether it is the one that a CRI runtime should use. spare is whether it is
	// a sample or a leftover that nothing uses, so that its faults are only warnings.
	chosen, spare bool
	hasBOM        bool
}

func (s *source) problem(code output.Code, key, message, remedy string) Problem {
	return Problem{Code: code, File: s.file, Key: strings.TrimSuffix(s.key+key, ": "), Message: message, Remedy: remedy}
}

// Files checks CNI configs, manifests that hold some, and defaults files. It needs nothing but the files.
func (r *Result) Files(paths []string) {
	var files []node.File
	for _, path := range expandDirs(paths) {
		files = append(files, readFile(path))
	}
	r.configFiles(files)
	if len(r.configs)+len(r.Problems)+len(r.Passed) == 0 {
		r.fail(Problem{Code: NoConfig, File: strings.Join(paths, ", "), Message: "there is no CNI config here",
			Remedy: "name a .conf, a .conflist, a ConfigMap or a NetworkAttachmentDefinition"})
	}
}

func (r *Result) configFiles(files []node.File) {
	for _, file := range files {
		r.configs = append(r.configs, r.configsInFile(file)...)
	}
	r.findWinners()
	for _, s := range r.configs {
		r.lint(s)
	}
	r.sharedBridges()
	r.overlaps()
	r.overlapsWithWhereabouts()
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

func readFile(path string) node.File {
	if path != stdinName {
		return node.ReadFile(path)
	}
	raw, err := textfile.ReadAtMost(os.Stdin, "standard input", netconf.MaxSize)
	return node.File{Path: path, Raw: raw, Err: err}
}

func (r *Result) configsInFile(file node.File) []*source {
	path, raw := file.Path, file.Raw
	if file.Err != nil {
		r.fail(Problem{Code: Unreadable, File: path, Message: file.Err.Error(), Remedy: "name a file that can be read"})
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
	return []*source{{file: path, text: text, hasBOM: hasBOM, name: r.nameOfListDir(path)}}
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

// syntaxError gives the line of the file, or returns "".
func (s *source) syntaxError() string {
	var skipped json.RawMessage
	bad, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(s.text, &skipped))
	if !ok {
		return ""
	}
	before := bytes.TrimRight(s.text[:min(int(bad.Offset), len(s.text))], "\n")
	line := 1 + bytes.Count(before, []byte("\n"))
	if s.lineAt != nil {
		line = s.lineAt(len(before))
	}
	return fmt.Sprintf("line %d: %s", line, bad)
}

// syntaxRemedy is for a text that is no JSON or no YAML.
func syntaxRemedy(text []byte, format string) string {
	if templateAction.Match(text) {
		return "it looks like a template, so render it first\nfor a chart: helm template CHART | ipam-gc check -"
	}
	return "mend the " + format
}

var templateAction = regexp.MustCompile(`\{\{-?\s*[.$a-z/]`)
