package main

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"github.com/ipamlocal/ipam-local/internal/release"
)

const usage = `ipam-local is a CNI IPAM plugin. A container runtime runs it, with CNI_COMMAND
set and a network config on standard input.

Usage:
  ipam-local gc [ARGS]   run ipam-gc: find, explain and free leaked addresses
  ipam-local --version

Examples:
  /opt/cni/bin/ipam-local gc status
  /opt/cni/bin/ipam-local gc --dry-run
`

// commandLine serves a person, and returns the exit status.
func commandLine(args []string) int {
	switch args[0] {
	case "gc":
		fmt.Fprintln(os.Stderr, "ipam-local:", execCollector(args[1:]))
		return 1
	case "--version", "version":
		fmt.Println("ipam-local version", release.Version)
		return 0
	case "--help", "-h", "help":
		fmt.Print(usage)
		return 0
	}
	fmt.Fprintf(os.Stderr, "ipam-local: unknown argument %q\n\n%s", args[0], usage)
	return 2
}

// execCollector becomes ipam-gc, and returns only if it cannot.
func execCollector(args []string) error {
	// On RHEL, sudo's PATH lacks the first of these.
	dirs := append(filepath.SplitList(os.Getenv("PATH")), "/usr/local/bin", "/usr/bin")
	if self, err := os.Executable(); err == nil {
		dirs = append([]string{filepath.Dir(self)}, dirs...)
	}
	for _, dir := range dirs {
		path := filepath.Join(dir, "ipam-gc")
		// A relative entry would have root run whatever the current directory holds.
		if info, err := os.Stat(path); err == nil && filepath.IsAbs(dir) && info.Mode().IsRegular() && info.Mode()&0o111 != 0 {
			return fmt.Errorf("run %s: %w", path, syscall.Exec(path, append([]string{"ipam-gc"}, args...), os.Environ()))
		}
	}
	return fmt.Errorf("ipam-gc is neither beside %s nor on PATH; install it with make install", os.Args[0])
}
