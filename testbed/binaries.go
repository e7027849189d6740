package testbed

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Binary is a program that Main has built.
type Binary string

// Ours, the real CNI plugins, and a plugin that stores nothing.
const (
	Plugin    Binary = "ipam-local"
	Collector Binary = "ipam-gc"
	HostLocal Binary = "host-local"
	Bridge    Binary = "bridge"
	PTP       Binary = "ptp"
	Macvlan   Binary = "macvlan"
	Loopback  Binary = "loopback"
	Floor     Binary = "floor"
	// LastRelease is the plugin that scripts/last-release.sh builds.
	LastRelease Binary = "../last-release/bin/ipam-local"
)

// Path returns where b is.
func (b Binary) Path() string { return filepath.Join(BinDir(), string(b)) }

// Root returns the top of the checkout.
func Root() string { return os.Getenv(rootVar) }

// binDirVar names a directory of binaries to test in place of the checkout's, such as a release's.
const binDirVar = "TESTBED_BINARIES"

// BinDir holds every Binary.
func BinDir() string {
	if dir := os.Getenv(binDirVar); dir != "" {
		return dir
	} else if racing() {
		return filepath.Join(Root(), ".tools", "test-race")
	}
	return filepath.Join(Root(), ".tools", "test")
}

func racing() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// build takes turns with the other test packages, of which only the first finds
// anything to do.
func build() error {
	if os.Getenv(binDirVar) != "" && Root() != "" { // as in a virtual machine, which has no Go
		return nil
	}
	goMod, err := exec.Command("go", "env", "GOMOD").Output()
	if err != nil {
		return fmt.Errorf("go env GOMOD: %w", err)
	}
	if err := errors.Join(os.Setenv(rootVar, filepath.Dir(strings.TrimSpace(string(goMod)))),
		os.MkdirAll(BinDir(), 0o755)); err != nil {
		return err
	}
	if os.Getenv(binDirVar) != "" {
		return nil
	}
	turn, err := os.Open(BinDir())
	if err != nil {
		return err
	}
	defer turn.Close()
	if err := unix.Flock(int(turn.Fd()), unix.LOCK_EX); err != nil {
		return err
	}
	goBuild := func(cgo string, args ...string) error {
		cmd := exec.Command("go", slices.Concat([]string{"build", "-trimpath", "-buildvcs=false", "-ldflags=-s -w",
			"-o", BinDir() + "/"}, args)...)
		cmd.Dir, cmd.Env, cmd.Stderr = Root(), append(os.Environ(), "CGO_ENABLED="+cgo), os.Stderr
		return cmd.Run()
	}
	static, collector := []string{"tool", "./plugins/ipam-local", "./testbed/floor"}, "./gc/cmd/ipam-gc"
	if racing() {
		return errors.Join(goBuild("0", static...), goBuild("1", "-race", collector))
	}
	return goBuild("0", append(static, collector)...)
}

// Scale returns n, or that many times SOAK if the variable is set.
func Scale(n int) int {
	factor, _ := strconv.Atoi(os.Getenv("SOAK"))
	return n * max(factor, 1)
}
