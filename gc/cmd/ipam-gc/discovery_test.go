package main_test

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	. "github.com/ipamlocal/ipam-local/testbed"
)

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	Must(t, err)
	return string(data)
}

func TestFindsTheRuntimeAsCrictlDoes(t *testing.T) {
	n := NewNetwork(t, subnet)
	pods := []string{"crio", "k3s", "configured", "environment"}
	for i, pod := range pods {
		n.Write(t, "10.0.0."+string(rune('2'+i)), Owned(pod))
	}
	serve := func(socket, pod string) { NewFaultyRuntime(t, socket, nil, Sandbox{Pod: pod, Running: true}) }
	live := func() string {
		var names []string
		report := RunReport(t, n.Collector("list"))
		for _, f := range report.Findings {
			if f.Verdict == "live" {
				names = append(names, f.Pod.Name)
			}
		}
		return strings.Join(append(names, report.Errors...), " ")
	}
	config := filepath.Join(t.TempDir(), "crictl.yaml")
	t.Setenv("CRI_CONFIG_FILE", config)

	NewFaultyRuntime(t, "/run/containerd/containerd.sock", func(context.Context, string) error { return status.Error(codes.Unimplemented, "") })
	Contains(t, Run(t, n.Collector("list")).String(), "exit 0", "this host has no CRI runtime")
	n.Add(t, "a-kubernetes-pod", nil)
	Contains(t, live(), "containerd.sock: it does not serve CRI")
	serve("/run/crio/crio.sock", "crio")
	serve("/run/k3s/containerd/containerd.sock", "k3s")
	Equal(t, "the usual sockets", live(), "crio k3s")

	serve("/run/my.sock", "configured")
	for _, text := range []string{
		"runtime-endpoint: unix:///run/my.sock\n",
		"\ufeff# ours\r\ntimeout: 2\r\nruntime-endpoint: \"unix:///run/my.sock\" # quoted\r\n",
		"---\nruntime-endpoint: '/run/my.sock'",
		`{"runtime-endpoint": "unix:/run/my.sock"}`,
	} {
		WriteFile(t, config, text)
		Equal(t, text, live(), "configured")
	}
	for _, text := range []string{"runtime-endpoint: [", "runtime-endpoint: tcp://127.0.0.1:1", "runtime-endpoint=unix:///run/my.sock"} {
		WriteFile(t, config, text)
		Contains(t, live(), config)
	}

	serve("/run/env.sock", "environment")
	t.Setenv("CONTAINER_RUNTIME_ENDPOINT", "/run/env.sock")
	Equal(t, "the environment", live(), "environment")
}

func TestFindsTheDataDirsInTheConfigs(t *testing.T) {
	custom, confDir := NewNetwork(t, subnet).Using(HostLocal), t.TempDir()
	standard := custom
	standard.DataDir = "/var/lib/cni/networks" // the testbed's own
	t.Cleanup(func() { Must(t, os.RemoveAll("/var/lib/cni")) })
	custom.Write(t, "10.0.0.2", "")
	standard.Write(t, "10.0.0.3", "")
	alias := filepath.Join(t.TempDir(), "alias")
	Must(t, os.Symlink(custom.DataDir, alias))

	WriteFile(t, confDir+"/05-broken.conflist", `{"name": "x", "plugins": [`)
	WriteFile(t, confDir+"/10-good.conflist", "\ufeff"+`{"name":"net","plugins":[`+"\r\n"+custom.Config()+`,{"type":"portmap"}]}`)
	WriteFile(t, confDir+"/20-alias.conf", `{"name":"net","ipam":{"type":"host-local","dataDir":"`+alias+`"}}`)
	WriteFile(t, confDir+"/README", "not a config")
	gc := func(args ...string) *exec.Cmd {
		return exec.Command(Collector.Path(), append(args, "--no-runtime", "--cni-conf-dir", confDir)...)
	}
	Contains(t, Run(t, gc("status")).Stdout, "no cooldown, ranges from "+confDir+"/10-good.conflist", "ranges and cooldown unknown")
	Contains(t, Run(t, gc("list")).Stdout, custom.Dir(), standard.Dir())

	report := RunReport(t, gc())
	verdicts(t, report, map[string]string{"10.0.0.2": "leaked/released", "10.0.0.3": "leaked/released"})
	Contains(t, report.String(), "exit 0", "warning: passing over "+confDir+"/05-broken.conflist")
}
