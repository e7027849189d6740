// Package rehearsal finds out whether a network can start a pod, by trying. It runs the network's real plugins,
// ADD and then DEL for two pods, in a child process that has scratch namespaces of its own. The kernel removes those when the
// child ends, so nothing is left on the host even if it is killed.
package rehearsal

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipamlocal/ipam-local/internal/netconf"
)

// Command is the argument that makes this program call [Perform].
const Command = "rehearse"

const (
	// timeout is for all the calls. With IPv6, a plugin may wait ten seconds for an address.
	timeout = 20 * time.Second
	tooSlow = "the plugins had not finished after 20 s"
	// An outcome also depends on what its key does not show, such as iptables, so it is kept only this long.
	successLasts, failureLasts = time.Hour, 5 * time.Minute
)

// Outcome is what a rehearsal has shown. If Failure and Obstacle are both empty, ADD and DEL worked.
type Outcome struct {
	// Failure is the plugins' own error.
	Failure string
	// Obstacle is why there could be no rehearsal.
	Obstacle string
	At       time.Time
}

// Worked reports whether ADD and DEL were seen to work.
func (o Outcome) Worked() bool { return o.Failure == "" && o.Obstacle == "" }

// Memory has outcomes, by a digest of all that went into each. The agent passes it from one run to the next.
type Memory map[string]Outcome

// Forget drops the outcomes that are too old to go by.
func (m Memory) Forget(now time.Time) {
	for key, outcome := range m {
		lasts := failureLasts
		if outcome.Worked() {
			lasts = successLasts
		}
		if now.Sub(outcome.At).Abs() > lasts {
			delete(m, key)
		}
	}
}

// Stage is the node that rehearsals imitate.
type Stage struct {
	// BinDirs are the runtime's plugin directories.
	BinDirs []string
	// HostLocal, if it is set, is the program that runs for the type host-local.
	HostLocal string
	// Memory must not be nil.
	Memory Memory
}

// request is what the child reads.
type request struct {
	Script    Script
	StandIns  []standIn
	BinDirs   []string
	HostLocal string
}

// Run rehearses a script, unless the memory has its outcome.
func (s Stage) Run(ctx context.Context, script Script) Outcome {
	standIns, err := standInsFor(script)
	if err != nil {
		return Outcome{Obstacle: err.Error()}
	}
	input, err := json.Marshal(request{script, standIns, s.BinDirs, s.HostLocal})
	if err != nil {
		return Outcome{Obstacle: err.Error()}
	}
	key := s.digest(input, script)
	if outcome, known := s.Memory[key]; known {
		return outcome
	}
	outcome := inChild(ctx, input)
	if outcome.Failure == tooSlow { // a moment's load must not count against the config
		outcome = inChild(ctx, input)
	}
	if ctx.Err() != nil {
		return Outcome{Obstacle: "it was cut short"}
	}
	outcome.At = time.Now()
	s.Memory[key] = outcome
	return outcome
}

// digest changes with the request, with each plugin that it runs, and with the node's defaults.
func (s Stage) digest(input []byte, script Script) string {
	sum := sha256.New()
	sum.Write(input)
	paths := []string{netconf.DefaultsFile}
	for _, name := range script.Types() {
		paths = append(paths, s.find(name))
	}
	for _, path := range paths {
		var st unix.Stat_t
		_ = unix.Stat(path, &st) // a missing file leaves zeros
		fmt.Fprintln(sum, path, st.Ino, st.Size, st.Mode, st.Mtim)
	}
	return hex.EncodeToString(sum.Sum(nil))
}

// find returns the path of the plugin of a type, or "".
func (s Stage) find(name string) string {
	for _, dir := range s.BinDirs {
		path := filepath.Join(dir, name)
		if _, err := os.Stat(path); err == nil {
			return path
		}
	}
	return ""
}

func inChild(ctx context.Context, input []byte) (outcome Outcome) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "/proc/self/exe", Command)
	cmd.Args[0], cmd.Dir = os.Args[0], "/"
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	cmd.WaitDelay = time.Second
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID}
	// The pipe stays open until the child has ended. If it closes sooner, the child knows that we were killed.
	stdin, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if errors.Is(err, fs.ErrPermission) {
		return Outcome{Obstacle: "it takes root to make scratch namespaces"}
	}
	if err != nil {
		return Outcome{Obstacle: "make scratch namespaces: " + err.Error()}
	}
	_, _ = stdin.Write(input) // if the child has ended, Wait says why
	err = cmd.Wait()
	switch {
	case json.Unmarshal(stdout.Bytes(), &outcome) == nil:
		return outcome
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		return Outcome{Failure: tooSlow}
	}
	return Outcome{Obstacle: fmt.Sprintf("%v: %.200s", err, strings.TrimSpace(stderr.String()))}
}

// Blame returns a key of a failing script without which it works, as in "plugins[0].mtu", or "".
func (s Stage) Blame(ctx context.Context, script Script) string {
	const mostTries = 16
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	tries := 0
	for key, reduced := range script.withoutEachKey() {
		tries++
		if tries > mostTries || ctx.Err() != nil {
			break
		}
		if s.Run(ctx, reduced).Worked() {
			return key
		}
	}
	return ""
}
