// Package cri finds the node's container runtimes and asks them, over CRI v1,
// which sandboxes they have.
//
// Other programs may rely on [New] and [Runtimes.Absent]. The rest serves this module's commands.
package cri

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/ipamlocal/ipam-local/gc"
	"github.com/ipamlocal/ipam-local/store"
)

const (
	// maxReply is above the 80 MiB that a sandbox list has been known to reach.
	maxReply = 512 << 20
	// parallelCalls keeps a large node quick without crowding its kubelet.
	parallelCalls = 8
)

var errNoCRI = errors.New("it does not serve CRI v1 (Docker's containerd has CRI turned off)")

// Runtimes is a [gc.Runtime] that joins the answers of every runtime it finds. It is
// not safe for concurrent use.
type Runtimes struct {
	search  search
	timeout time.Duration
	pids    []int
}

var _ gc.Runtime = (*Runtimes)(nil)

// New returns the runtimes at the endpoints, which are paths or unix:// URLs. With none,
// it finds them as crictl does. timeout is for all the calls to one runtime.
func New(timeout time.Duration, endpoints ...string) (*Runtimes, error) {
	var named []socketPath
	for _, endpoint := range endpoints {
		socket, err := parseEndpoint(endpoint)
		if err != nil {
			return nil, err
		}
		named = append(named, socket)
	}
	return &Runtimes{search: asCrictl(named), timeout: timeout}, nil
}

// PIDs implements [gc.Runtime].
func (r *Runtimes) PIDs() []int { return r.pids }

// Sandboxes implements [gc.Runtime].
func (r *Runtimes) Sandboxes(ctx context.Context) ([]gc.Sandbox, error) {
	r.pids = nil
	sockets, guessed, err := r.search.sockets()
	if err != nil {
		return nil, err
	}
	var (
		all         []gc.Sandbox
		failed, off []error
	)
	for _, socket := range sockets {
		pid, err := socket.call(ctx, r.timeout, func(ctx context.Context, client service) error {
			list, err := listSandboxes(ctx, client)
			all = append(all, list...)
			return err
		})
		if err == nil {
			r.pids = append(r.pids, pid)
			continue
		}
		err = fmt.Errorf("the runtime at %s: %w", socket, err)
		if guessed && errors.Is(err, errNoCRI) {
			off = append(off, err)
		} else if guessed && len(sockets) > 1 && errors.Is(err, syscall.ECONNREFUSED) {
			failed = append(failed, fmt.Errorf("%w (if that runtime is no longer used, remove its socket)", err))
		} else {
			failed = append(failed, err)
		}
	}
	if len(off) == len(sockets) {
		failed = off
	}
	if err := errors.Join(failed...); err != nil {
		if errors.Is(err, fs.ErrPermission) {
			return nil, err
		}
		return nil, fmt.Errorf("%w; %s", err, advice)
	}
	return all, nil
}

type service = runtimeapi.RuntimeServiceClient

func onlySandbox(id string) *runtimeapi.ListPodSandboxRequest {
	return &runtimeapi.ListPodSandboxRequest{Filter: &runtimeapi.PodSandboxFilter{Id: id}}
}

// call connects, runs ask, and returns the ID of the process that listens on the socket.
func (s socketPath) call(
	ctx context.Context, timeout time.Duration, ask func(context.Context, service) error,
) (pid int, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	// We connect once by ourselves, also because gRPC would flatten the cause of
	// a failure, such as a lack of permission, to text.
	if pid, err = s.listener(ctx); err != nil {
		return 0, err
	}
	dial := func(ctx context.Context, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", string(s))
	}
	conn, err := grpc.NewClient("passthrough:///localhost", grpc.WithContextDialer(dial),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxReply)))
	if err != nil {
		return 0, err
	}
	defer conn.Close()

	switch err := ask(ctx, runtimeapi.NewRuntimeServiceClient(conn)); status.Code(err) {
	case codes.OK:
		return pid, nil
	case codes.Unimplemented:
		return 0, errNoCRI
	case codes.DeadlineExceeded:
		return 0, fmt.Errorf("no answer within --timeout %s", timeout)
	default:
		return 0, errors.New(status.Convert(err).Message())
	}
}

// listener returns 0 for a process that is outside our PID namespace.
func (s socketPath) listener(ctx context.Context) (int, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", string(s))
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	raw, err := conn.(*net.UnixConn).SyscallConn()
	if err != nil {
		return 0, err
	}
	var (
		peer    *unix.Ucred
		peerErr error
	)
	err = raw.Control(func(fd uintptr) {
		peer, peerErr = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	})
	if err = errors.Join(err, peerErr); err != nil {
		return 0, fmt.Errorf("ask which process listens there: %w", err)
	}
	return int(peer.Pid), nil
}

func listSandboxes(ctx context.Context, client service) ([]gc.Sandbox, error) {
	pods, err := client.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{})
	if err != nil {
		return nil, err
	}
	containers, err := client.ListContainers(ctx, &runtimeapi.ListContainersRequest{
		Filter: &runtimeapi.ContainerFilter{
			State: &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_RUNNING},
		},
	})
	if err != nil {
		return nil, err
	}
	running := map[store.ContainerID]bool{}
	for _, c := range containers.GetContainers() {
		if c.GetState() == runtimeapi.ContainerState_CONTAINER_RUNNING {
			running[store.ContainerID(c.GetPodSandboxId())] = true
		}
	}

	list := make([]gc.Sandbox, 0, len(pods.GetItems()))
	for _, pod := range pods.GetItems() {
		id := store.ContainerID(pod.GetId())
		meta := pod.GetMetadata()
		list = append(list, gc.Sandbox{
			ID: id, Ready: pod.GetState() == runtimeapi.PodSandboxState_SANDBOX_READY, Running: running[id],
			Pod: store.Pod{Namespace: meta.GetNamespace(), Name: meta.GetName(), UID: store.PodUID(meta.GetUid())},
		})
		delete(running, id)
	}
	calls, callCtx := errgroup.WithContext(ctx)
	calls.SetLimit(parallelCalls)
	for i := range list {
		if list[i].Ready {
			calls.Go(func() error { return addStatus(callCtx, client, &list[i]) })
		}
	}
	if err := calls.Wait(); err != nil {
		return nil, err
	}
	// containerd omits a sandbox whose metadata it cannot read.
	for id := range running {
		list = append(list, gc.Sandbox{ID: id, Running: true})
	}
	return list, nil
}

func addStatus(ctx context.Context, client service, s *gc.Sandbox) error {
	reply, err := client.PodSandboxStatus(ctx, &runtimeapi.PodSandboxStatusRequest{PodSandboxId: string(s.ID)})
	if err != nil {
		if status.Code(err) != codes.NotFound && stillListed(ctx, client, s.ID) {
			return err
		}
		s.Ready = false // removed since the list was made
		return nil
	}
	state := reply.GetStatus()
	s.HostNetwork = state.GetLinux().GetNamespaces().GetOptions().GetNetwork() == runtimeapi.NamespaceMode_NODE
	texts := []string{state.GetNetwork().GetIp()}
	for _, extra := range state.GetNetwork().GetAdditionalIps() {
		texts = append(texts, extra.GetIp())
	}
	for _, text := range texts {
		if a, err := netip.ParseAddr(text); err == nil {
			s.Addrs = append(s.Addrs, a.Unmap())
		}
	}
	return nil
}

// stillListed settles a failed status call, since not every runtime says NotFound.
func stillListed(ctx context.Context, client service, id store.ContainerID) bool {
	reply, err := client.ListPodSandbox(ctx, onlySandbox(string(id)))
	for _, pod := range reply.GetItems() {
		if pod.GetId() == string(id) {
			return true
		}
	}
	return err != nil
}
