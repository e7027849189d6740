package main_test

import (
	"os/exec"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/ipamlocal/ipam-local/internal/holdings"
	"github.com/ipamlocal/ipam-local/internal/output"
	. "github.com/ipamlocal/ipam-local/testbed"
)

func TestBinariesLinkTheSpecifiedLibraries(t *testing.T) {
	for _, binary := range []Binary{Plugin, Collector} {
		Contains(t, Run(t, exec.Command("go", "version", "-m", binary.Path())).Stdout,
			"containernetworking/cni\t", "containernetworking/plugins\t", "alexflint/go-filemutex\t", "vishvananda/netns\t")
	}
}

// shown returns what the pattern's group matches in a text. A pattern that matches little has lost its meaning.
func shown(t *testing.T, text, pattern string) (names []string) {
	t.Helper()
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		names = append(names, match[1])
	}
	Equal(t, "the docs have over 10 matches of "+pattern, len(names) > 10, true)
	return names
}

func TestEachDocumentedFlagExists(t *testing.T) {
	help := Run(t, exec.Command(Collector.Path(), "--help")).Stdout
	for _, command := range []string{"collect", "status", "list", "release", "history", "check", "mend", "plugin", "agent"} {
		help += Run(t, exec.Command(Collector.Path(), command, "--help")).Stdout
	}
	var pages string
	for _, page := range []string{"commands", "collecting", "runbook", "monitoring", "migrating"} {
		pages += read(t, Root()+"/docs/"+page+".md")
	}
	for _, flag := range shown(t, strings.ReplaceAll(pages, "enable --now", ""), "[` \"](--[a-z][a-z-]+)") {
		Equal(t, flag+" is a flag", regexp.MustCompile(`(?m)^ +(-\w, )?`+flag+`\s`).MatchString(help), true)
	}
}

// keysOf adds the JSON keys of a type, at any depth.
func keysOf(of reflect.Type, keys map[string]bool) {
	switch of.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Map:
		keysOf(of.Elem(), keys)
	case reflect.Struct:
		for field := range of.Fields() {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			if field.IsExported() && name != "-" {
				keys[name] = true
				keysOf(field.Type, keys)
			}
		}
	default:
	}
}

func TestEachDocumentedJSONFieldExists(t *testing.T) {
	keys := map[string]bool{}
	keysOf(reflect.TypeFor[struct {
		Check    output.Check
		Mend     output.Mend
		Findings output.Findings
		History  output.History
		Status   output.Status
		Plugin   output.Plugin
		Line     holdings.Line
	}](), keys)
	_, section, _ := strings.Cut(read(t, Root()+"/docs/commands.md"), "\n## JSON\n")
	// A field is in a table's first column, or in a list that follows a colon or "has".
	lists := shown(t, section, "(?m)(?:^\\| |\\| In `list`: |\\]` \\| |have |has )((?:`[\\w.\\[\\]]+`(?: \\([^)]*\\))?(?:,| and)?\\s)+)")
	for _, path := range shown(t, regexp.MustCompile(`\([^)]*\)`).ReplaceAllString(strings.Join(lists, ""), ""), "`([^`]+)`") {
		for name := range strings.FieldsFuncSeq(path, func(c rune) bool { return strings.ContainsRune(".[]", c) }) {
			Equal(t, name+" is a JSON field", keys[name], true)
		}
	}
}

func TestEachDocumentedMetricExists(t *testing.T) {
	n, file := NewNetwork(t, subnet), t.TempDir()+"/gc.prom"
	running(t, n, "a")
	Run(t, n.Collector("--no-runtime", "--metrics-file", file))
	// The fleet's test has those of the agent and the monitor.
	ofARun, _, _ := strings.Cut(read(t, Root()+"/docs/monitoring.md"), "The agent adds")
	for _, name := range shown(t, ofARun, "`(ipam_gc_\\w+)`") {
		Contains(t, read(t, file), "# TYPE "+name+" ")
	}
}
