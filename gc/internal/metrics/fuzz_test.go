package metrics

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// Whatever the old file holds, a new one is written.
func FuzzOldFile(f *testing.F) {
	for _, seed := range []string{"ipam_gc_releases_total 3\n", "ipam_gc_releases_total -1", "ipam_gc_restores_total NaN", "\x00"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, old []byte) {
		path := filepath.Join(t.TempDir(), "gc.prom")
		if err := os.WriteFile(path, old, 0o600); err != nil {
			t.Fatal(err)
		}
		err := Write(path, Run{})
		if text, _ := os.ReadFile(path); err != nil || !strings.Contains(string(text), "ipam_gc_last_run_success 0") || strings.Contains(string(text), "NaN") {
			t.Fatalf("%v: %s", err, text)
		}
	})
}
