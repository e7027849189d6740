package testbed

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Sandbox is what a Runtime says of the named pod.
type Sandbox struct {
	Pod                         string
	Ready, Running, HostNetwork bool
	Addrs                       []string
	// Unlisted leaves out the sandbox, though not its container.
	Unlisted bool
	// Padding is the size of an annotation.
	Padding int
}

// Runtime is a fake CRI server, for answers and timings that containerd cannot
// give on demand.
type Runtime struct {
	runtimeapi.UnimplementedRuntimeServiceServer
	Socket    string
	sandboxes []Sandbox
	before    func(ctx context.Context, method string) error
}

// NewRuntime serves the sandboxes until the test ends.
func NewRuntime(t T, sandboxes ...Sandbox) *Runtime {
	t.Helper()
	return NewFaultyRuntime(t, "", nil, sandboxes...)
}

// NewFaultyRuntime calls before, if set, ahead of each method, and fails the method
// if that fails. With no socket named, it makes one up.
func NewFaultyRuntime(t T, socket string, before func(ctx context.Context, method string) error, sandboxes ...Sandbox) *Runtime {
	t.Helper()
	if socket == "" {
		socket = fmt.Sprint("/run/cri-", serial.Add(1), ".sock")
	}
	r := &Runtime{Socket: socket, sandboxes: sandboxes, before: before}
	Must(t, os.MkdirAll(filepath.Dir(socket), 0o755))
	listener, err := net.Listen("unix", socket)
	Must(t, err)
	server := grpc.NewServer()
	runtimeapi.RegisterRuntimeServiceServer(server, r)
	go func() { _ = server.Serve(listener) }() // until Stop
	t.Cleanup(server.Stop)
	return r
}

// Flag points ipam-gc at the runtime.
func (r *Runtime) Flag() string { return "--runtime-endpoint=unix://" + r.Socket }

func (r *Runtime) fault(ctx context.Context, method string) error {
	if r.before == nil {
		return nil
	}
	return r.before(ctx, method)
}

// ListPodSandbox implements CRI.
func (r *Runtime) ListPodSandbox(ctx context.Context, _ *runtimeapi.ListPodSandboxRequest) (*runtimeapi.ListPodSandboxResponse, error) {
	reply := new(runtimeapi.ListPodSandboxResponse)
	for _, s := range r.sandboxes {
		item := &runtimeapi.PodSandbox{
			Id: ID(s.Pod), Metadata: &runtimeapi.PodSandboxMetadata{Namespace: "default", Name: s.Pod, Uid: "uid-" + s.Pod},
			Annotations: map[string]string{"padding": strings.Repeat("x", s.Padding)},
		}
		if !s.Ready {
			item.State = runtimeapi.PodSandboxState_SANDBOX_NOTREADY
		}
		if !s.Unlisted {
			reply.Items = append(reply.Items, item)
		}
	}
	return reply, r.fault(ctx, "ListPodSandbox")
}

// ListContainers implements CRI.
func (r *Runtime) ListContainers(ctx context.Context, _ *runtimeapi.ListContainersRequest) (*runtimeapi.ListContainersResponse, error) {
	reply := new(runtimeapi.ListContainersResponse)
	for _, s := range r.sandboxes {
		if s.Running {
			reply.Containers = append(reply.Containers, &runtimeapi.Container{PodSandboxId: ID(s.Pod), State: runtimeapi.ContainerState_CONTAINER_RUNNING})
		}
	}
	return reply, r.fault(ctx, "ListContainers")
}

// PodSandboxStatus implements CRI.
func (r *Runtime) PodSandboxStatus(ctx context.Context, req *runtimeapi.PodSandboxStatusRequest) (*runtimeapi.PodSandboxStatusResponse, error) {
	for _, s := range r.sandboxes {
		if ID(s.Pod) != req.GetPodSandboxId() {
			continue
		}
		network, options := new(runtimeapi.PodSandboxNetworkStatus), new(runtimeapi.NamespaceOption)
		for i, a := range s.Addrs {
			if i == 0 {
				network.Ip = a
			} else {
				network.AdditionalIps = append(network.AdditionalIps, &runtimeapi.PodIP{Ip: a})
			}
		}
		if s.HostNetwork {
			options.Network = runtimeapi.NamespaceMode_NODE
		}
		return &runtimeapi.PodSandboxStatusResponse{Status: &runtimeapi.PodSandboxStatus{
			Network: network, Linux: &runtimeapi.LinuxPodSandboxStatus{Namespaces: &runtimeapi.Namespace{Options: options}},
		}}, r.fault(ctx, "PodSandboxStatus")
	}
	return nil, status.Error(codes.NotFound, "no such sandbox")
}

// Cache writes libcni's cache entry for the named pod into dir/results.
func (n Network) Cache(t T, dir, pod, netns string, addrs ...string) {
	t.Helper()
	config, _ := json.Marshal([]byte(n.Config())) // base64, which cannot fail
	for i, a := range addrs {
		addrs[i] = fmt.Sprintf(`{"address":"%s/24"}`, a)
	}
	entry := fmt.Sprintf(`{"kind":"cniCacheV1","containerId":%q,"ifName":"eth0","networkName":%q,"netns":%q,"config":%s,
		"cniArgs":[["K8S_POD_NAMESPACE","default"],["K8S_POD_NAME",%q]],"result":{"ips":[%s]}}`, ID(pod), n.Name, netns, config, pod, strings.Join(addrs, ","))
	results := filepath.Join(dir, "results")
	Must(t, errors.Join(os.MkdirAll(results, 0o700), os.WriteFile(filepath.Join(results, n.Name+"-"+ID(pod)+"-eth0"), []byte(entry), 0o600)))
}
