package swap

import (
	"cmp"
	"context"
	"debug/buildinfo"
	"debug/elf"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/ipamlocal/ipam-local/internal/output"
	"github.com/ipamlocal/ipam-local/internal/platform"
)

// Inspect changes nothing.
func (p SearchPath) Inspect(ctx context.Context) (s output.Installed) {
	for i, d := range p.dirs() {
		if binary := describe(ctx, d.path(hostLocal)); i == 0 {
			s.HostLocal = binary
		} else {
			s.OtherCopies = append(s.OtherCopies, binary)
		}
		s.StockKept = s.StockKept || d.has(stockName, noStockName, brokenStockName)
		s.ByAgent = s.ByAgent || d.has(agentName)
	}
	s.IPAMLocal = describe(ctx, cmp.Or(p.Find(string(output.IPAMLocal)), Dir(p.Runtime[0]).path(string(output.IPAMLocal))))
	return s
}

var versionInBanner = regexp.MustCompile(`CNI \S+ plugin (?:version )?([\w.+~-]{1,64})`)

func describe(ctx context.Context, path string) output.Binary {
	if _, err := os.Stat(path); err != nil {
		return output.Binary{Path: path, Kind: output.NoProgram}
	}
	b := output.Binary{Path: path, Kind: output.HostLocal, Version: "unknown"}
	if isOurs(path) {
		b.Kind = output.IPAMLocal
	}
	// With no command, a CNI plugin prints a banner and does nothing else.
	banner, _ := run(ctx, path, filepath.Base(path), "")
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

// run passes name as the first argument, by which a binary that holds several plugins chooses one.
func run(ctx context.Context, path, name, command string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, runTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, path)
	cmd.Env, cmd.WaitDelay = []string{"CNI_COMMAND=" + command}, time.Second
	cmd.Stdin = strings.NewReader(`{"cniVersion":"1.0.0"}`)
	cmd.Args[0] = name
	out, err := cmd.CombinedOutput()
	return string(out), err
}

// verify checks that path is ipam-local, and answers a CNI call on this machine.
func verify(ctx context.Context, path string) error {
	if !isOurs(path) {
		return errors.New("it is not a build of ipam-local")
	}
	return Runs(ctx, path, hostLocal)
}

// Runs checks that path is a whole program, which answers a CNI call on this machine as the plugin name.
func Runs(ctx context.Context, path, name string) error {
	_, err := Versions(ctx, path, name)
	return err
}

// Versions is [Runs], and also returns the versions of the spec that the plugin supports.
func Versions(ctx context.Context, path, name string) ([]string, error) {
	out, err := run(ctx, path, name, "VERSION")
	if err != nil {
		return nil, fmt.Errorf("run it: %w", err)
	}
	if isCutShort(path) {
		return nil, errors.New("it is only the start of a program")
	}
	var answer struct{ SupportedVersions []string }
	_ = json.NewDecoder(strings.NewReader(out[max(strings.IndexByte(out, '{'), 0):])).Decode(&answer)
	if len(answer.SupportedVersions) == 0 {
		return nil, fmt.Errorf("it answers VERSION with %.200q", out)
	}
	return answer.SupportedVersions, nil
}

// isCutShort finds a fragment that has enough for VERSION, and would crash in ADD.
func isCutShort(path string) bool {
	f, err := elf.Open(path)
	if err != nil {
		return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) // a script is no fragment
	}
	defer f.Close()
	info, err := os.Stat(path)
	return err != nil || slices.ContainsFunc(f.Progs,
		func(p *elf.Prog) bool { return p.Off+p.Filesz > uint64(info.Size()) })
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
		if path := filepath.Join(dir, string(output.IPAMLocal)); filepath.IsAbs(dir) && isOurs(path) {
			return path, nil
		}
	}
	return "", fmt.Errorf("ipam-local is neither beside %s nor in %s; install it, or copy it there", self,
		platform.BinDir)
}
