//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	. "github.com/ipamlocal/ipam-local/testbed"
)

const (
	image     = "localhost/pause:e2e"
	dualStack = `"ranges":[[{"subnet":"10.88.0.0/24"}],[{"subnet":"fd00:88::/64"}]],"routes":[{"dst":"0.0.0.0/0"},{"dst":"::/0"}]`
	bridge    = `"type":"bridge","bridge":"cni0","isGateway":true`
	confFile  = "/etc/cni/net.d/10-podnet.conflist"

	containerdConfig = `version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "` + image + `"
  restrict_oom_score_adj = true # where root lacks CAP_SYS_RESOURCE
  stream_server_address = "127.0.0.1"
`
	// makeImage packs a static busybox the way `docker save` would.
	makeImage = `mkdir -p $NODE/image/bin; cd $NODE/image; cp "$(command -v busybox)" bin/; ln -s busybox bin/sleep; tar -cf layer.tar bin
sum=$(sha256sum layer.tar | cut -c-64)
echo '{"architecture":"` + runtime.GOARCH + `","os":"linux","config":{"Entrypoint":["/bin/sleep","999999"]},"rootfs":{"type":"layers","diff_ids":["sha256:'$sum'"]}}' >config.json
echo '[{"Config":"config.json","RepoTags":["` + image + `"],"Layers":["layer.tar"]}]' >manifest.json
tar -cf ../image.tar manifest.json config.json layer.tar`
)

func conflist(main string, plugin Binary, ipam string) string {
	return fmt.Sprintf(`{"cniVersion":"1.0.0","name":"podnet","plugins":[{%s,"ipam":{"type":%q,%s}}]}`, main, plugin, ipam)
}

// node is a machine with containerd and the CNI plugins, all on their usual paths.
type node struct {
	*machine
	containerd string
	runtime    cri.RuntimeServiceClient
}

// bareNode has none of our binaries, and containerd is not yet started.
func bareNode(t testing.TB, config string) *node {
	t.Helper()
	n := &node{machine: newMachine(t)}
	n.sh(makeImage)
	n.sh(`mkdir -p /opt/cni/bin /etc/cni/net.d; cp "$TESTBED_ROOT"/.tools/test/{bridge,ptp,loopback,host-local} /opt/cni/bin/`)
	n.write("/etc/containerd/config.toml", containerdConfig)
	if config != "" {
		n.write(confFile, config)
	}
	return n
}

func (n *node) copyOurs() {
	n.sh(`cd "$TESTBED_ROOT"/.tools/test; cp ipam-local /opt/cni/bin/; cp --remove-destination ipam-gc /usr/local/bin/`)
}

func newNode(t testing.TB, config string) *node {
	t.Helper()
	n := bareNode(t, config)
	n.copyOurs()
	n.startRuntime()
	return n
}

func (n *node) startRuntime() {
	n.t.Helper()
	n.containerd = n.daemon("containerd", "containerd")
	n.await("ctr --connect-timeout 200ms -n k8s.io images import $NODE/image.tar")
	conn, err := grpc.NewClient("unix://"+n.path("/run/containerd/containerd.sock"), grpc.WithTransportCredentials(insecure.NewCredentials()))
	Must(n.t, err)
	n.t.Cleanup(func() { conn.Close() })
	n.runtime = cri.NewRuntimeServiceClient(conn)
	eventually(n.t, "the image", func() error {
		status, err := cri.NewImageServiceClient(conn).ImageStatus(n.t.Context(), &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: image}})
		if err == nil && status.GetImage() == nil {
			return os.ErrNotExist
		}
		return err
	})
}

func (n *node) restartRuntime() { n.t.Helper(); n.kill(n.containerd); n.startRuntime() }
func (n *node) reboot()         { n.t.Helper(); n.halt(); n.boot(); n.startRuntime() }

// wipeRuntime makes containerd forget every sandbox, and ends their processes but
// for the pauses of survivors. Their namespaces stay pinned.
func (n *node) wipeRuntime(survivors ...*pod) {
	n.t.Helper()
	n.kill(n.containerd)
	// Each task's directory names its process, whose parent is the shim.
	pids := strings.Fields(n.sh(`shopt -s nullglob; for f in /run/containerd/io.containerd.runtime.v2.task/k8s.io/*/init.pid; do
		p=$(cat $f); [ ! -e /proc/$p ] || awk '$4 != 1 {print $4} {print $1}' /proc/$p/stat; done`))
	n.kill(slices.DeleteFunc(pids, func(pid string) bool {
		return slices.ContainsFunc(survivors, func(p *pod) bool { return p.pause == pid })
	})...)
	n.sh(`awk '$2 ~ "^/(run|var/lib)/containerd/" {print $2}' /proc/mounts | xargs -r umount -l; rm -rf /run/containerd /var/lib/containerd`)
	n.startRuntime()
}

// pod is a sandbox that has started.
type pod struct {
	id, pause, netns string
	addrs            []string
	config           *cri.PodSandboxConfig
}

func (n *node) tryPod(ctx context.Context, name string, network cri.NamespaceMode, ports ...*cri.PortMapping) (*pod, error) {
	p := &pod{config: &cri.PodSandboxConfig{
		Metadata:     &cri.PodSandboxMetadata{Namespace: "default", Name: name, Uid: "uid-" + name},
		PortMappings: ports,
		Linux: &cri.LinuxPodSandboxConfig{CgroupParent: "/pods", SecurityContext: &cri.LinuxSandboxSecurityContext{
			NamespaceOptions: &cri.NamespaceOption{Network: network, Pid: cri.NamespaceMode_CONTAINER},
		}},
	}}
	started, err := n.runtime.RunPodSandbox(ctx, &cri.RunPodSandboxRequest{Config: p.config})
	if err != nil {
		return nil, err
	}
	p.id = started.GetPodSandboxId()
	return p, n.describe(ctx, p)
}

func (n *node) describe(ctx context.Context, p *pod) error {
	status, err := n.runtime.PodSandboxStatus(ctx, &cri.PodSandboxStatusRequest{PodSandboxId: p.id, Verbose: true})
	if err != nil {
		return err
	}
	var info struct {
		PID         int
		RuntimeSpec struct {
			Linux struct{ Namespaces []struct{ Type, Path string } }
		}
	}
	err = json.Unmarshal([]byte(status.GetInfo()["info"]), &info)
	p.pause, p.addrs = fmt.Sprint(info.PID), strings.Fields(status.GetStatus().GetNetwork().GetIp())
	for _, ip := range status.GetStatus().GetNetwork().GetAdditionalIps() {
		p.addrs = append(p.addrs, ip.GetIp())
	}
	for _, ns := range info.RuntimeSpec.Linux.Namespaces {
		if ns.Type == "network" {
			p.netns = ns.Path
		}
	}
	return err
}

func (n *node) pod(name string) *pod {
	n.t.Helper()
	p, err := n.tryPod(n.t.Context(), name, cri.NamespaceMode_POD)
	Must(n.t, err)
	return p
}

func (n *node) runContainer(p *pod) {
	n.t.Helper()
	created, err := n.runtime.CreateContainer(n.t.Context(), &cri.CreateContainerRequest{PodSandboxId: p.id, SandboxConfig: p.config, Config: &cri.ContainerConfig{
		Metadata: &cri.ContainerMetadata{Name: "app"}, Image: &cri.ImageSpec{Image: image},
		Linux: &cri.LinuxContainerConfig{SecurityContext: &cri.LinuxContainerSecurityContext{NamespaceOptions: p.config.GetLinux().GetSecurityContext().GetNamespaceOptions()}},
	}})
	Must(n.t, err)
	_, err = n.runtime.StartContainer(n.t.Context(), &cri.StartContainerRequest{ContainerId: created.GetContainerId()})
	Must(n.t, err)
}

func (n *node) killPause(p *pod) {
	n.t.Helper()
	n.kill(p.pause)
	eventually(n.t, "NOTREADY", func() error {
		status, err := n.runtime.PodSandboxStatus(n.t.Context(), &cri.PodSandboxStatusRequest{PodSandboxId: p.id})
		if err == nil && status.GetStatus().GetState() == cri.PodSandboxState_SANDBOX_READY {
			return os.ErrExist
		}
		return err
	})
}

func (n *node) remove(p *pod) error {
	if _, err := n.runtime.StopPodSandbox(n.t.Context(), &cri.StopPodSandboxRequest{PodSandboxId: p.id}); err != nil {
		return err
	}
	_, err := n.runtime.RemovePodSandbox(n.t.Context(), &cri.RemovePodSandboxRequest{PodSandboxId: p.id})
	return err
}

// unmount ends the namespaces of pods that have no process, and waits for the
// kernel to take their veths away. It detaches them as a runtime does, since a
// plugin or the collector may have one open for a moment.
func (n *node) unmount(pods ...*pod) {
	n.t.Helper()
	var paths string
	for _, p := range pods {
		paths += " " + p.netns
	}
	// By index, since kubelet may be making other veths meanwhile.
	peers := strings.Fields(n.sh(`for ns in` + paths + `; do nsenter --net=$ns ip -o link show type veth | grep -oP '@if\K\d+'; umount -l $ns; done`))
	n.awaitNone("cat /sys/class/net/*/ifindex", peers...)
}

func (n *node) files() Network {
	return Network{Name: "podnet", DataDir: n.path("/var/lib/cni/networks")}
}

// gc runs ipam-gc, which must succeed.
func (n *node) gc(args ...string) Report {
	n.t.Helper()
	report := RunReport(n.t, n.command(append([]string{"ipam-gc"}, args...)...))
	Equal(n.t, report.String(), report.Status, 0)
	return report
}

// ownOnly checks that the reservations are exactly those of pods.
func (n *node) ownOnly(pods ...*pod) {
	n.t.Helper()
	want := map[string]string{}
	for _, p := range pods {
		for _, a := range p.addrs {
			want[a] = p.id + "\r\neth0"
		}
	}
	Equal(n.t, "reservations", fmt.Sprintf("%q", n.files().Reservations(n.t)), fmt.Sprintf("%q", want))
	n.files().CheckWhole(n.t)
}

// addressesInUse asks ip, not our code, and fails if two namespaces share one.
func (n *node) addressesInUse() []string {
	n.t.Helper()
	addrs, err := n.tryAddressesInUse()
	Must(n.t, err)
	return addrs
}

func (n *node) tryAddressesInUse() ([]string, error) {
	listed, err := n.try(`for ns in $(awk '$3 == "nsfs" {print $2}' /proc/mounts | sort -u); do
		nsenter --net=$ns ip -o addr show scope global 2>/dev/null || true; done | awk '{sub("/.*", "", $4); print $4}'`)
	addrs := slices.Sorted(strings.FieldsSeq(listed))
	if len(slices.Compact(slices.Clone(addrs))) != len(addrs) {
		return nil, fmt.Errorf("an address is in two namespaces: %s", addrs)
	}
	return addrs, err
}

// expect checks the verdict on every address of each pod.
func expect(t testing.TB, report Report, want map[*pod]string) {
	t.Helper()
	for p, verdict := range want {
		Equal(t, "the pod has addresses", len(p.addrs) > 0, true)
		for _, addr := range p.addrs {
			Equal(t, addr+" in "+report.String(), report.Of(addr), verdict)
		}
	}
}
