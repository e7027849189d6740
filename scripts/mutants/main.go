// Command mutants removes each safety rule from a copy of the source, and fails
// unless the rule's test passes with the rule and fails without it. Run it from
// the top of the checkout; arguments choose rules by name.
package main

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "mutants:", err)
		os.Exit(1)
	}
}

func run(names []string) error {
	for _, name := range names {
		if !slices.ContainsFunc(rules, func(r rule) bool { return r.name == name }) {
			return fmt.Errorf("no rule is named %q", name)
		}
	}
	dir, err := os.MkdirTemp("", "mutants")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if err := copySource(dir); err != nil {
		return err
	}
	var errs []error
	w := workspace{dir, map[test]bool{}}
	for _, r := range rules {
		if len(names) > 0 && !slices.Contains(names, r.name) {
			continue
		}
		if err := w.try(r); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", r.name, err))
		} else {
			fmt.Printf("%-24s caught by %s\n", r.name, r.test.name)
		}
	}
	return errors.Join(errs...)
}

func copySource(to string) error {
	return filepath.WalkDir(".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case slices.Contains([]string{".git", ".tools", "bin", "dist"}, path) && entry.IsDir():
			return fs.SkipDir
		case entry.IsDir():
			return os.MkdirAll(filepath.Join(to, path), 0o755)
		}
		data, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		return os.WriteFile(filepath.Join(to, path), data, 0o644)
	})
}

// workspace is the copy, with the tests that are known to pass in it.
type workspace struct {
	dir    string
	passes map[test]bool
}

func (w workspace) runTest(t test) ([]byte, error) {
	return exec.Command("go", "test", "-C", filepath.Join(w.dir, t.pkg),
		"-count=1", "-vet=off", "-failfast", "-run", "^"+t.name+"$").CombinedOutput()
}

func (w workspace) try(r rule) (err error) {
	if !w.passes[r.test] {
		if out, err := w.runTest(r.test); err != nil {
			return fmt.Errorf("%s fails with the rule in place: %w\n%s", r.test.name, err, out)
		}
		w.passes[r.test] = true
	}
	path := filepath.Join(w.dir, r.file)
	source, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if !bytes.Contains(source, []byte(r.with)) {
		return fmt.Errorf("%s no longer has %q; bring rules.go up to date", r.file, r.with)
	}
	defer func() { err = errors.Join(err, os.WriteFile(path, source, 0o644)) }()
	if err := os.WriteFile(path, []byte(strings.ReplaceAll(string(source), r.with, r.without)), 0o644); err != nil {
		return err
	}
	// A build that breaks is not a test that fails.
	if out, _ := w.runTest(r.test); !bytes.Contains(out, []byte("--- FAIL: "+r.test.name)) {
		return fmt.Errorf("%s does not fail without the rule:\n%s", r.test.name, out)
	}
	return nil
}
