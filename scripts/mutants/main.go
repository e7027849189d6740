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
	chosen := slices.DeleteFunc(slices.Clone(rules), func(r rule) bool { return len(names) > 0 && !slices.Contains(names, r.name) })
	w := workspace(dir)
	var errs []error
	for _, r := range chosen {
		if err := w.try(r); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", r.name, err))
		} else {
			fmt.Printf("%-24s caught by %s\n", r.name, r.test.name)
		}
	}
	// This comes last, when CI's end-to-end tests no longer take the processors from it.
	return errors.Join(append(errs, w.passWith(chosen))...)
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

// workspace is the directory of the copy.
type workspace string

func (w workspace) runTests(pkg string, names ...string) ([]byte, error) {
	return exec.Command("go", "test", "-C", filepath.Join(string(w), pkg),
		"-count=1", "-vet=off", "-failfast", "-timeout=30m", "-run", "^("+strings.Join(names, "|")+")$").CombinedOutput()
}

// passWith checks that the tests pass with the rules in place. It runs each package's together, so that each is linked once.
func (w workspace) passWith(chosen []rule) error {
	names := map[string][]string{}
	for _, r := range chosen {
		names[r.test.pkg] = append(names[r.test.pkg], r.test.name)
	}
	for pkg := range names {
		if out, err := w.runTests(pkg, names[pkg]...); err != nil {
			return fmt.Errorf("a test in %s fails with every rule in place: %w\n%s", pkg, err, out)
		}
	}
	return nil
}

func (w workspace) try(r rule) (err error) {
	path := filepath.Join(string(w), r.file)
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
	if out, _ := w.runTests(r.test.pkg, r.test.name); !bytes.Contains(out, []byte("--- FAIL: "+r.test.name)) {
		return fmt.Errorf("%s does not fail without the rule:\n%s", r.test.name, out)
	}
	return nil
}
