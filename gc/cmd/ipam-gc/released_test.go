package main_test

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	. "github.com/ipamlocal/ipam-local/internal/testbed"
)

// interfaceOf lists, one to a line, the flags, JSON fields and metrics of the ipam-gc in dir.
// testdata/released has its result for each release.
func interfaceOf(t *testing.T, dir Binary) []string {
	t.Helper()
	binary := (dir + Collector).Path()
	n, metrics := NewNetwork(t, subnet).Using(dir+Plugin), t.TempDir()+"/gc.prom"
	_, live := running(t, n, "live")
	n.Write(t, "10.0.0.9", "router")
	runtime, lines := NewRuntime(t, live).Flag(), map[string]bool{}
	for command, args := range map[string][]string{
		"run": {"--metrics-file", metrics}, "status": {"status"}, "list": {"list"}, "release": {"release", "10.0.0.9", "--dry-run"},
	} {
		help := Run(t, exec.Command(binary, append(args, "--help")...)).Stdout
		for _, flag := range regexp.MustCompile(`(?m)^ +((?:-\w, )?--[\w-]+(?: \w+)?)  `).FindAllStringSubmatch(help, -1) {
			lines["flag "+command+" "+flag[1]] = true
		}
		out := Run(t, exec.Command(binary, append(args, runtime, "--data-dir", n.DataDir, "-o", "json")...))
		listFields(t, lines, "json "+command+" ", json.RawMessage(out.Stdout))
	}
	values := regexp.MustCompile(`(data_dir="[^"]*")| \S+$`)
	for line := range strings.SplitSeq(read(t, metrics), "\n") {
		if strings.HasPrefix(line, "# TYPE ") {
			lines["metric "+strings.TrimPrefix(line, "# TYPE ")] = true
		} else if strings.HasPrefix(line, "ipam_gc_") {
			lines["series "+values.ReplaceAllStringFunc(line, func(v string) string { return map[bool]string{true: "data_dir"}[v[0] == 'd'] })] = true
		}
	}
	return slices.Sorted(maps.Keys(lines))
}

// listFields notes the path and the kind of each value.
func listFields(t *testing.T, lines map[string]bool, path string, value json.RawMessage) {
	t.Helper()
	var (
		object map[string]json.RawMessage
		list   []json.RawMessage
	)
	switch value[0] {
	case '{':
		Must(t, json.Unmarshal(value, &object))
		for key, member := range object {
			listFields(t, lines, path+"."+key, member)
		}
	case '[':
		Must(t, json.Unmarshal(value, &list))
		lines[path+" list"] = true
		for _, item := range list {
			listFields(t, lines, path+"[]", item)
		}
	default:
		lines[fmt.Sprint(path, " ", cmp.Or(map[byte]string{'"': "text", 't': "bool", 'f': "bool", 'n': "null"}[value[0]], "number"))] = true
	}
}

// RECORD_RELEASE=COMMIT records the interface of a new release, once scripts/released.sh has built it.
func TestReleasedInterfaceIsKept(t *testing.T) {
	if commit := os.Getenv("RECORD_RELEASE"); commit != "" {
		lines := interfaceOf(t, Binary("../released/"+commit+"/bin/"))
		WriteFile(t, Root()+"/testdata/released/"+commit+"/ipam-gc.txt", strings.Join(lines, "\n")+"\n")
	}
	releases, err := os.ReadDir(Root() + "/testdata/released")
	Must(t, err)
	now := interfaceOf(t, "")
	for _, release := range releases {
		released := strings.Split(strings.TrimSpace(read(t, Root()+"/testdata/released/"+release.Name()+"/ipam-gc.txt")), "\n")
		Equal(t, "the release's list is whole", len(released) > 100, true)
		for _, line := range released {
			if !slices.Contains(now, line) {
				t.Error(release.Name(), " had: ", line)
			}
		}
	}
}

func TestBinariesLinkTheSpecifiedLibraries(t *testing.T) {
	for _, binary := range []Binary{Plugin, Collector} {
		Contains(t, Run(t, exec.Command("go", "version", "-m", binary.Path())).Stdout,
			"containernetworking/cni\t", "containernetworking/plugins\t", "alexflint/go-filemutex\t", "vishvananda/netns\t")
	}
}
