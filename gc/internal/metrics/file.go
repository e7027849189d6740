package metrics

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/ipamlocal/ipam-local/internal/dirlock"
	"github.com/ipamlocal/ipam-local/internal/textfile"
)

const maxFile = 64 << 20

// Write replaces the file by rename. The totals and the time of the last success
// carry on from the old file, which is their only store.
func Write(path string, run Run) error {
	if _, err := os.Stat(filepath.Dir(path)); errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("--metrics-file %s: the directory does not exist; use node_exporter's textfile directory", path)
	}
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() { // a rename would replace even /dev/null
		return fmt.Errorf("--metrics-file %s is not a regular file; name one such as ipam-gc.prom", path)
	}
	// Runs that overlap take turns, so that neither's releases are lost. If some other
	// program keeps the directory locked, we go on after a second and may lose a count.
	if dir, err := os.Open(filepath.Dir(path)); err == nil {
		defer dir.Close()
		_, _ = dirlock.Take(context.Background(), int(dir.Fd()), time.Second)
	}
	old, _ := textfile.Read(path, maxFile)
	totals := totalsIn(old)
	totals.Add(run)
	if err := prometheus.WriteToTextfile(path, Describe(run, totals)); err != nil {
		return fmt.Errorf("write --metrics-file %s: %w", path, err)
	}
	return nil
}

// totalsIn gives the parser one line at a time, so that a damaged line costs only its
// own total. Without its TYPE line, a sample is untyped.
func totalsIn(file []byte) (t Totals) {
	wanted := map[string]*float64{
		Prefix + "releases_total": &t.Releases, Prefix + "restores_total": &t.Restores, Prefix + "teardowns_total": &t.Teardowns,
		Prefix + "last_success_timestamp_seconds": &t.LastSuccess,
	}
	parser := expfmt.NewTextParser(model.LegacyValidation)
	for line := range bytes.Lines(file) {
		if !bytes.HasPrefix(line, []byte(Prefix)) || bytes.ContainsRune(line, '{') {
			continue
		}
		families, _ := parser.TextToMetricFamilies(bytes.NewReader(append(bytes.Clone(line), '\n')))
		for name, family := range families {
			for _, m := range family.GetMetric() {
				if value := m.GetUntyped().GetValue(); wanted[name] != nil && value >= 0 && value < 1<<53 {
					*wanted[name] = value
				}
			}
		}
	}
	return t
}
