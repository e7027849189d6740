package swap

import (
	"context"
	"debug/buildinfo"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/internal/platform"
)

// Kind is which program has a plugin's name.
type Kind string

// The kinds. Stock is anything that is not ours.
const (
	Ours   Kind = "ipam-local"
	Stock  Kind = "host-local"
	Absent Kind = "none"
)

// Binary is a plugin on the disk.
type Binary struct {
	Path    string `json:"path"`
	Kind    Kind   `json:"plugin"`
	Version string `json:"version"`
}

// Status is what a runtime would run for each IPAM type. The fields are documented output.
type Status struct {
	HostLocal Binary `json:"hostLocal"`
	IPAMLocal Binary `json:"ipamLocal"`
	// StockKept is whether ours has been put in host-local's place, and not taken out since.
	StockKept bool `json:"stockKept"`
	ByAgent   bool `json:"byAgent"`
}

// Drifted reports whether something has undone an enable.
func (s Status) Drifted() bool { return s.StockKept && s.HostLocal.Kind != Ours }

// Inspect looks at the runtime's plugin directories, and changes nothing.
func Inspect(ctx context.Context, binDirs []string) Status {
	d := Choose(binDirs)
	byType := max(slices.IndexFunc(binDirs, func(dir string) bool { return Dir(dir).has(string(Ours)) }), 0)
	return Status{
		HostLocal: describe(ctx, d.path(hostLocal)), IPAMLocal: describe(ctx, Dir(binDirs[byType]).path(string(Ours))),
		StockKept: d.has(stockName) || d.has(noStockName), ByAgent: d.has(agentName),
	}
}

// Enabled reports whether the runtime runs ipam-local for the type host-local.
func Enabled(binDirs []string) bool { return isOurs(Choose(binDirs).path(hostLocal)) }

var versionInBanner = regexp.MustCompile(`CNI \S+ plugin (?:version )?([\w.+~-]{1,64})`)

func describe(ctx context.Context, path string) Binary {
	if _, err := os.Stat(path); err != nil {
		return Binary{Path: path, Kind: Absent}
	}
	b := Binary{Path: path, Kind: Stock, Version: "unknown"}
	if isOurs(path) {
		b.Kind = Ours
	}
	// With no command, a CNI plugin prints a banner and does nothing else.
	banner, _ := run(ctx, path, "")
	if match := versionInBanner.FindStringSubmatch(banner); match != nil {
		b.Version = match[1]
	}
	return b
}

func isOurs(path string) bool {
	info, err := buildinfo.ReadFile(path)
	return err == nil && strings.HasSuffix(info.Path, "/ipam-local/plugins/ipam-local")
}

const runTimeout = 10 * time.Second

func run(ctx context.Context, path, command string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, runTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, path)
	cmd.Env, cmd.Stdin, cmd.WaitDelay = []string{"CNI_COMMAND=" + command}, strings.NewReader(`{"cniVersion":"1.0.0"}`), time.Second
	out, err := cmd.CombinedOutput()
	return string(out), err
}

// verify checks that path is ipam-local, and answers a CNI call on this machine.
func verify(ctx context.Context, path string) error {
	if !isOurs(path) {
		return errors.New("it is not a build of ipam-local")
	}
	if out, err := run(ctx, path, "VERSION"); err != nil {
		return fmt.Errorf("run it: %w", err)
	} else if !strings.Contains(out, "supportedVersions") {
		return fmt.Errorf("it answers VERSION with %.200q", out)
	}
	return nil
}

// SourceVariable names ipam-local's path, where that is in a container's image.
const SourceVariable = "IPAM_LOCAL_BINARY"

// FindSource returns the ipam-local that is beside this program, or else where an install put it.
func FindSource(binDirs []string) (string, error) {
	if path := os.Getenv(SourceVariable); path != "" {
		return path, nil
	}
	self, _ := os.Executable()
	dirs := slices.Concat([]string{filepath.Dir(self), platform.BinDir}, binDirs, platform.BinDirs())
	for _, dir := range dirs {
		if path := filepath.Join(dir, string(Ours)); filepath.IsAbs(dir) && isOurs(path) {
			return path, nil
		}
	}
	return "", fmt.Errorf("ipam-local is neither beside %s nor in %s; install it, or copy it there", self, platform.BinDir)
}
