// Package pluginexec runs a CNI plugin so that a deadline really ends it. libcni kills only the plugin's own
// process, and then waits for any child of a wrapper script that still has its output open.
package pluginexec

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os/exec"
	"runtime"
	"syscall"
	"time"

	"github.com/containernetworking/cni/pkg/types"
)

// outputWait is how long Run waits for the output of a process that has left the plugin's process group.
const outputWait = time.Second

// Run returns what the plugin at path prints. When ctx ends, it kills the plugin's whole process group.
func Run(ctx context.Context, path string, stdin []byte, env []string, stderr io.Writer) ([]byte, error) {
	var stdout bytes.Buffer
	cmd := exec.CommandContext(ctx, path)
	cmd.Env = env
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(stdin), &stdout, stderr
	cmd.WaitDelay = outputWait
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }

	// If we are killed, our locks go, so the plugin must end too. The kernel ties that signal to this thread.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	err := cmd.Run()
	var failure types.Error
	switch {
	case err == nil:
		return stdout.Bytes(), nil
	case ctx.Err() != nil:
		return nil, fmt.Errorf("it was killed for taking too long: %w", ctx.Err())
	case json.Unmarshal(stdout.Bytes(), &failure) == nil && failure.Msg != "":
		return nil, &failure
	}
	return nil, err
}
