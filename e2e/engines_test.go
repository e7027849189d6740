//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	. "github.com/ipamlocal/ipam-local/testbed"
)

const (
	// The denylist keeps Nomad from calling anything.
	nomadConfig = `data_dir = "/var/lib/nomad"
bind_addr = "10.77.0.1"
disable_update_check = true
server {
  enabled = true
  bootstrap_expect = 1
}
consul {
  server_auto_join = false
  client_auto_join = false
  auto_advertise = false
}
client {
  enabled = true
  cpu_total_compute = 4000
  network_interface = "lan"
  bridge_network_subnet = "10.90.0.0/29"
  options = {"fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault", "driver.allowlist" = "raw_exec"}
}
plugin "raw_exec" {
  config { enabled = true }
}
`
	nomadJob = `job "NAME" {
  group "g" {
    count = 5
    network { mode = "bridge" }
    task "t" {
      driver = "raw_exec"
      config {
        command = "/bin/sleep"
        args = ["99999"]
      }
      logs { disabled = true }
      resources {
        cpu = 10
        memory = 32
      }
    }
  }
}`
)

// Five tasks fill the range, Nomad crashes and loses its state, and five more must start.
func TestNomadHealsAfterACrash(t *testing.T) {
	n := bareNode(t, "")
	n.copyOurs()
	n.write("/etc/nomad.hcl", nomadConfig)
	n.write("/etc/cni/ipam-local/defaults.json", `{"cooldown":"1s"}`)
	n.sh(`cp "$TESTBED_ROOT"/.tools/cni/usr/lib/cni/{firewall,portmap} /opt/cni/bin/; ipam-gc plugin enable
		ip link add lan type veth peer name router; ip addr add 10.77.0.1/24 dev lan; ip link set lan up; ip link set router up`)
	const nomad = `env NOMAD_ADDR=http://10.77.0.1:4646 "$TESTBED_ROOT"/.tools/conda/bin/nomad `
	run := func(job string) (agent string) {
		agent = n.daemon("nomad", nomad+"agent -config /etc/nomad.hcl")
		n.write("/etc/job.hcl", strings.Replace(nomadJob, "NAME", job, 1))
		n.await(nomad + "node status | grep ready")
		n.sh(nomad + "job run -detach /etc/job.hcl")
		n.await("test $(" + nomad + "job allocs " + job + " | grep -c 'run  *running') = 5")
		return agent
	}
	agent := run("first")
	Equal(t, "held while they run", strings.Count(n.sh("ipam-gc --grace 0s --dry-run"), " held  "), 5)
	n.kill(agent)
	n.kill(strings.Fields(n.sh(`for ns in $(ls /run/netns); do for p in $(ip netns pids $ns); do awk '$4 != 1 {print $4} {print $1}' /proc/$p/stat; done; done`))...)
	n.sh(`ip -all netns delete; awk '$2 ~ "^/var/lib/nomad/" {print $2}' /proc/mounts | xargs -r umount -l; rm -rf /var/lib/nomad`)
	run("second")
	Contains(t, n.sh("ipam-gc status"), "cooldown 1s (wait)", "5 of them reclaimed by the plugin")
}

// A rootless engine runs the plugin in user, mount and network namespaces of its own.
func TestRootlessPodmanHeals(t *testing.T) {
	h := newPodmanHost(t)
	h.withPortmap()
	h.sh(`ipam-gc plugin enable; cp -rn "$TESTBED_ROOT"/.tools/rootless/usr /; chmod u+s /usr/bin/new{u,g}idmap
		echo 'dev:x:4242:4242::/var/lib/dev:/bin/sh' >>/etc/passwd; echo dev:200000:65536 | tee /etc/sub{u,g}id
		mkdir -p /var/lib/dev/.config/cni/net.d /var/lib/dev/image/bin /run/user/4242 /run/own-dev/{net,shm,pts} /var/lib/cni
		cp -a $NODE/image/bin /var/lib/dev/image/; cp ` + confFile + ` /var/lib/dev/.config/cni/net.d/; chown -R 4242:4242 /var/lib/dev /run/user/4242
		cp -a /dev/{null,zero,full,random,urandom,tty,ptmx,fd,stdin,stdout,stderr} /run/own-dev/; mknod -m 666 /run/own-dev/net/tun c 10 200
		mkdir /run/own-proc; mount -t proc proc /run/own-proc # a user may mount /proc only where one is wholly visible
		chmod 1777 /run/own-dev/shm; mount --rbind /run/own-dev /dev; rm /etc/containers/storage.conf`)
	const podman = "cd /; setpriv --reuid 4242 --regid 4242 --clear-groups env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/var/lib/dev " +
		"XDG_RUNTIME_DIR=/run/user/4242 STORAGE_DRIVER=vfs podman "
	const run = podman + "run --network podnet "
	start := func(name string, flags ...string) *pod {
		h.sh(run + "-d --name " + name + " " + strings.Join(flags, " ") + " --rootfs /var/lib/dev/image /bin/sleep 9999")
		f := strings.Fields(h.sh(podman + "inspect " + name + " --format '{{.State.Pid}} {{.NetworkSettings.SandboxKey}} {{.NetworkSettings.Networks.podnet.IPAddress}}'"))
		return &pod{pause: f[0], netns: f[1], addrs: f[2:]}
	}
	live := start("live")
	const rules = podman + "unshare --rootless-netns iptables-save -t nat | grep -c -e --to-destination || true"
	for i, name := range []string{"a", "b", "c", "d"} {
		p := start(name, fmt.Sprintf("-p 808%d:80", i))
		h.crash(p)
		h.sh(podman + "unshare umount -l " + p.netns)
	}
	Equal(t, "the dead containers' host ports", h.sh(rules), "4")
	for range 7 {
		got := h.sh(run + "--rm --rootfs /var/lib/dev/image /bin/busybox ip -4 addr show eth0")
		Contains(t, got, "inet 10.89.0.")
		Equal(t, "a job has the live container's address", strings.Contains(got, live.addrs[0]+"/"), false)
	}
	Equal(t, "host ports that are left", h.sh(rules), "0")
}
