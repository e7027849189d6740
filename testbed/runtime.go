package testbed

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"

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
	// ListedFrom, if set, leaves it out of the lists before the nth.
	ListedFrom int32
	// Padding is the size of an annotation.
	Padding int
}

// Runtime is a fake CRI server, for answers and timings that containerd cannot
// give on demand.
type Runtime struct {
	runtimeapi.UnimplementedRuntimeServiceServer
	Socket    string
	sandboxes []Sandbox
	lists     atomic.Int32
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

// Version implements CRI.
func (r *Runtime) Version(ctx context.Context, _ *runtimeapi.VersionRequest) (*runtimeapi.VersionResponse, error) {
	return &runtimeapi.VersionResponse{RuntimeName: "fake"}, r.fault(ctx, "Version")
}

// ListPodSandbox implements CRI.
func (r *Runtime) ListPodSandbox(ctx context.Context, _ *runtimeapi.ListPodSandboxRequest) (*runtimeapi.ListPodSandboxResponse, error) {
	reply, nth := new(runtimeapi.ListPodSandboxResponse), r.lists.Add(1)
	for _, s := range r.sandboxes {
		item := &runtimeapi.PodSandbox{
			Id: ID(s.Pod), Metadata: &runtimeapi.PodSandboxMetadata{Namespace: "default", Name: s.Pod, Uid: "uid-" + s.Pod},
			Annotations: map[string]string{"padding": strings.Repeat("x", s.Padding)},
		}
		if !s.Ready {
			item.State = runtimeapi.PodSandboxState_SANDBOX_NOTREADY
		}
		if !s.Unlisted && nth >= s.ListedFrom {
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
	CacheEntry{Network: n.Name, ID: ID(pod), Namespace: "default", Pod: pod, NetNS: netns, Config: n.Config(), Addrs: addrs}.Write(t, dir)
}

// CacheEntry is a file of libcni's cache. IfName defaults to eth0.
type CacheEntry struct {
	Network, ID, IfName, Namespace, Pod, NetNS, Config string
	Addrs                                              []string
	// HostPort, if set, is mapped to the pod's port 80.
	HostPort int
}

// Write puts it into dir/results.
func (e CacheEntry) Write(t T, dir string) {
	t.Helper()
	config, _ := json.Marshal([]byte(e.Config)) // base64, which cannot fail
	var ips []string
	for _, a := range e.Addrs {
		ips = append(ips, fmt.Sprintf(`{"address":"%s/24"}`, a))
	}
	e.IfName = cmp.Or(e.IfName, "eth0")
	mappings := ""
	if e.HostPort != 0 {
		mappings = fmt.Sprintf(`{"hostPort":%d,"containerPort":80,"protocol":"tcp"}`, e.HostPort)
	}
	entry := fmt.Sprintf(`{"kind":"cniCacheV1","capabilityArgs":{"portMappings":[`+mappings+`]},"containerId":%q,"ifName":%q,"networkName":%q,"netns":%q,"config":%s,
		"cniArgs":[["IgnoreUnknown","1"],["K8S_POD_NAMESPACE",%q],["K8S_POD_NAME",%q]],"result":{"cniVersion":"1.0.0","ips":[%s]}}`,
		e.ID, e.IfName, e.Network, e.NetNS, config, e.Namespace, e.Pod, strings.Join(ips, ","))
	WriteFile(t, filepath.Join(dir, "results", e.Network+"-"+e.ID+"-"+e.IfName), entry)
}

// WriteFile makes the file's directory too.
func WriteFile(t T, path, text string) {
	t.Helper()
	Must(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644)))
}

// UseDefaultPaths lets a test write to the testbed's own /var/lib and /run, and empties
// what it leaves there.
func UseDefaultPaths(t T) {
	t.Cleanup(func() {
		for _, dir := range []string{"/var/lib/cni", "/var/lib/rancher", "/run/flannel", "/run/antrea", "/run/cni"} {
			Must(t, os.RemoveAll(dir))
		}
	})
}
