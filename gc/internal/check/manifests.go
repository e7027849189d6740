package check

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"go.yaml.in/yaml/v3"

	"github.com/ipamlocal/ipam-local/internal/ident"
	"github.com/ipamlocal/ipam-local/store"
)

// This file finds the CNI configs in Kubernetes manifests.

// manifest has the parts of a Kubernetes object that can hold a CNI config.
type manifest struct {
	Kind     kind
	Metadata struct{ Name string }
	Data     map[string]yaml.Node
	Spec     struct {
		Config yaml.Node
		// IPAM is what the operators for SR-IOV and their like put in a NetworkAttachmentDefinition.
		IPAM yaml.Node
		// OpenShift's operator makes a NetworkAttachmentDefinition of each of these.
		AdditionalNetworks []additionalNetwork `yaml:"additionalNetworks"`
	}
	Items []yaml.Node
}

// additionalNetwork is one in OpenShift's object Network.
type additionalNetwork struct {
	Name         store.Network
	RawCNIConfig yaml.Node `yaml:"rawCNIConfig"`
}

// manifestFile is one that is being read.
type manifestFile struct {
	*Result
	path    string
	text    []byte
	sources []*source
	// passedOver names the objects that hold no CNI config.
	passedOver []string
	hasRange   bool
}

func (r *Result) readManifests(path string, text []byte) []*source {
	const mostNamed = 10
	file := manifestFile{Result: r, path: path, text: text}
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		err := decoder.Decode(&document)
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			file.badYAML(err)
			return file.sources
		}
		file.read(&document)
	}
	names := file.passedOver
	if len(names) > mostNamed {
		names = append(names[:mostNamed], fmt.Sprintf("and %d more", len(names)-mostNamed))
	}
	if len(names) > 0 {
		r.skip(path + ": no CNI config was found in " + strings.Join(names, ", "))
	} else if len(file.sources) == 0 && !file.hasRange {
		r.skip(path + ": no CNI config was found in it")
	}
	return file.sources
}

// looksLikeCNI tells a network config from a ConfigMap's other values.
var looksLikeCNI = regexp.MustCompile(`(?s)^\s*\{.*"(cniVersion|plugins|ipam|delegates?)"`)

func (f *manifestFile) read(document *yaml.Node) {
	var m manifest
	// Another kind of object may use these keys in its own way.
	if err := document.Decode(&m); err != nil && (m.Kind == configMap || m.Kind == networkAttachment) {
		f.badYAML(err)
		return
	}
	before := len(f.sources) + f.found
	title := strings.TrimSpace(string(m.Kind) + " " + m.Metadata.Name)
	ipam := followed(m.Spec.IPAM)
	switch {
	case strings.HasSuffix(string(m.Kind), "List"):
		for i := range m.Items {
			f.read(&m.Items[i])
		}
		return
	case m.Kind == rangeKind:
		f.readRange(title, ident.RangeName(m.Metadata.Name), document)
		f.hasRange = true
		return
	case m.Kind == configMap:
		for _, key := range slices.Sorted(maps.Keys(m.Data)) {
			if value := followed(m.Data[key]); looksLikeCNI.MatchString(value.Value) {
				f.add(&source{kind: configMap, key: title + ": data." + key + ": "}, value, "", "")
			}
		}
	case m.Kind == networkAttachment:
		f.readAttachment(title+": spec.config", store.Network(m.Metadata.Name), m.Spec.Config)
	case len(m.Spec.AdditionalNetworks) > 0:
		for i, network := range m.Spec.AdditionalNetworks {
			key := fmt.Sprintf("%s: spec.additionalNetworks[%d].rawCNIConfig", title, i)
			f.readAttachment(key, network.Name, network.RawCNIConfig)
		}
	case strings.HasPrefix(strings.TrimSpace(ipam.Value), "{"):
		s := &source{kind: networkAttachment, key: title + ": spec: ", name: store.Network(m.Metadata.Name)}
		f.add(s, ipam, `{"type":"sriov","ipam":`, "}")
	}
	if len(f.sources)+f.found == before && m.Kind != "" {
		f.passedOver = append(f.passedOver, title)
	}
}

// readAttachment reads the config of one of Multus's networks, if it has one.
func (f *manifestFile) readAttachment(key string, name store.Network, value yaml.Node) {
	switch config := followed(value); {
	case config.Kind == yaml.MappingNode:
		f.fail(Problem{
			Code: Syntax, File: f.path, Key: key,
			Message: fmt.Sprintf("line %d: it is a mapping, and Multus takes only text", config.Line),
			Remedy:  syntaxRemedy(f.text, `YAML: write it as JSON after "`+key[strings.LastIndexByte(key, '.')+1:]+`: |"`),
		})
	case config.Value != "":
		f.add(&source{kind: networkAttachment, key: key + ": ", name: name}, config, "", "")
	}
}

func followed(value yaml.Node) yaml.Node {
	if value.Alias != nil {
		return *value.Alias
	}
	return value
}

// add gives s the text of value, between what makes a whole config of it.
func (f *manifestFile) add(s *source, value yaml.Node, opening, closing string) {
	s.file = f.path
	s.text = []byte(opening + fillNumbers(value.Value) + closing)
	s.lineAt = func(offset int) int { return lineOf(f.text, value, offset-len(opening)) }
	f.sources = append(f.sources, s)
}

// numberPlaceholder is one outside quotes, as Calico's ConfigMap has for its MTU.
var numberPlaceholder = regexp.MustCompile(`:\s*__[A-Z_]+__`)

// fillNumbers keeps each byte at its offset.
func fillNumbers(text string) string {
	return numberPlaceholder.ReplaceAllStringFunc(text, func(found string) string { return fmt.Sprintf(":%*d", len(found)-1, 0) })
}

// lineOf returns the file's line for an offset in a YAML string. YAML folds lines and undoes escapes, so it
// counts the marks that neither changes.
func lineOf(file []byte, value yaml.Node, offset int) int {
	escapes := strings.NewReplacer(`\\`, "", `\n`, "", `\t`, "", `\r`, "")
	marks := func(text string) (count int) {
		for _, c := range text {
			if !unicode.IsSpace(c) && c != '\\' && c != '\'' {
				count++
			}
		}
		return count
	}
	left := marks(value.Value[:min(max(offset, 0), len(value.Value))])
	lines := strings.Split(string(file), "\n")
	for i := value.Line - 1; i < len(lines); i++ {
		line := lines[i]
		if i == value.Line-1 { // it has the key, and the string's start if that is no block
			_, rest, isHere := strings.Cut(string([]rune(line)[min(value.Column-1, len([]rune(line))):]), "{")
			line = ""
			if isHere {
				line = "{" + rest
			}
		}
		if value.Style == yaml.DoubleQuotedStyle {
			line = escapes.Replace(line)
		}
		left -= marks(line)
		if left <= 0 {
			return i + 1
		}
	}
	return value.Line
}

func (f *manifestFile) badYAML(err error) {
	words := strings.Fields(strings.TrimPrefix(err.Error(), "yaml: "))
	f.fail(Problem{Code: Syntax, File: f.path, Message: strings.Join(words, " "), Remedy: syntaxRemedy(f.text, "YAML")})
}
