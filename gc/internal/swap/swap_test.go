package swap

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const workingPlugin = "#!/bin/sh\necho '{\"supportedVersions\":[\"1.0.0\"]}'\n"

func dirWith(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, text := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func contents(t *testing.T, dir string) (text string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	if err != nil {
		t.Fatal(err)
	}
	for _, entry := range entries {
		data, _ := os.ReadFile(filepath.Join(dir, entry.Name()))
		text += entry.Name() + ": " + string(data) + "\n"
	}
	return text
}

func TestEnableRefusesAnotherProgram(t *testing.T) {
	dir := dirWith(t, map[string]string{hostLocal: workingPlugin, "other": workingPlugin + "# other"})
	want := contents(t, dir)
	_, err := SearchPath{Runtime: []string{dir}}.Enable(t.Context(), dir+"/other", nil)
	if err == nil || !strings.Contains(err.Error(), "not a build of ipam-local") {
		t.Errorf("got %v, want a refusal", err)
	}
	if got := contents(t, dir); got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestDisablePutsTheKeptBinaryInPlaceOfABrokenOne(t *testing.T) {
	dir := dirWith(t, map[string]string{hostLocal: "#!/bin/sh\nexit 1", stockName: workingPlugin, agentName: ""})
	if _, err := (SearchPath{Runtime: []string{dir}}).Disable(t.Context()); err != nil {
		t.Fatal(err)
	}
	if got, want := contents(t, dir), hostLocal+": "+workingPlugin+"\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestInstallRefusesAnotherProgram(t *testing.T) {
	source, dir := dirWith(t, map[string]string{"new": workingPlugin}), t.TempDir()
	if err := (SearchPath{Runtime: []string{dir}}).Install(t.Context(), source+"/new"); err == nil {
		t.Error("got no error, want a refusal")
	}
	if got := contents(t, dir); got != "" {
		t.Errorf("got %q, want an empty directory", got)
	}
}
