//go:build e2e

package e2e

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"syscall"
)

// process is a controller, ours or Kubernetes's.
type process struct {
	*exec.Cmd
	logFile, metricsURL, probeURL string
}

// lastPort is free to choose, as the network namespace is the tests' own.
var lastPort = 20000

func (c *cluster) launch(path string, args ...string) *process {
	c.t.Helper()
	p := &process{Cmd: exec.Command(path, args...), logFile: c.file(nil)}
	log, err := os.Create(p.logFile)
	must(c.t, err)
	defer log.Close()
	p.Stderr = log
	must(c.t, p.Start())
	c.t.Cleanup(func() {
		p.end(syscall.SIGKILL)
		if text := p.log(); strings.Contains(text, "is forbidden: User") {
			c.t.Error("the RBAC lacks something: ", text)
		} else if c.t.Failed() {
			c.t.Log(text[max(0, len(text)-4000):])
		}
	})
	return p
}

// start runs ipam-controller as the service account.
func (c *cluster) start(args string) *process {
	c.t.Helper()
	kubeconfig, err := c.account.KubeConfig()
	must(c.t, err)
	lastPort += 2
	metrics, probes := fmt.Sprint("127.0.0.1:", lastPort), fmt.Sprint("127.0.0.1:", lastPort+1)
	p := c.launch("../../bin/ipam-controller", append([]string{
		"--kubeconfig", c.file(kubeconfig), "--metrics-bind-address", metrics, "--health-probe-bind-address", probes,
	}, strings.Fields(args)...)...)
	p.metricsURL, p.probeURL = "http://"+metrics+"/metrics", "http://"+probes
	c.await("ok", func() string { return get(p.probeURL + "/readyz") })
	return p
}

// end returns the exit status.
func (p *process) end(signal syscall.Signal) int {
	_, _ = p.Process.Signal(signal), p.Wait() // it may have ended already
	return p.ProcessState.ExitCode()
}

func (p *process) log() string {
	text, err := os.ReadFile(p.logFile)
	if err != nil {
		return err.Error()
	}
	return string(text)
}

func get(url string) string {
	reply, err := http.Get(url)
	if err != nil {
		return err.Error()
	}
	defer reply.Body.Close()
	body, _ := io.ReadAll(reply.Body)
	return string(body)
}

func (p *process) metrics() (text string) {
	for line := range strings.Lines(get(p.metricsURL)) {
		if rest, ok := strings.CutPrefix(line, "ipam_controller_"); ok {
			text += rest
		}
	}
	return text
}

func used(pool string, blocks int) string {
	return fmt.Sprintf("used_blocks{pool=%q} %d\n", pool, blocks)
}
