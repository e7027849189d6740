#!/bin/sh
# Fetches into .tools/ what the end-to-end tests need, and names what it cannot.
# With --install it also installs the missing Debian packages.
set -eu
tools=$PWD/.tools
mkdir -p "$tools"
[ "$(id -u)" = 0 ] || { echo "the end-to-end tests need root, for containerd and cgroups" >&2; exit 1; }
PATH=$PATH:/usr/sbin:/sbin
# As the Makefile builds, so that what these programs share with ours is compiled once.
export CGO_ENABLED=0 GOFLAGS="${GOFLAGS:-} -trimpath -gcflags=all=-dwarf=false"

missing=
for need in containerd:containerd runc:runc iptables:iptables nft:nftables bindfs:bindfs ip:iproute2 nsenter:util-linux systemd-analyze:systemd \
	sysctl:procps man:man-db rpm:rpm git:git openssl:openssl \
	qemu-system-x86_64:qemu-system-x86 qemu-aarch64:qemu-user cpio:cpio depmod:kmod mkfs.ext4:e2fsprogs; do
	command -v "${need%:*}" >/dev/null || missing="$missing ${need#*:}"
done
if ! command -v busybox >/dev/null || ldd "$(command -v busybox)" >/dev/null 2>&1; then
	missing="$missing busybox-static"
fi
if [ -n "$missing" ]; then
	if [ "${1:-}" != --install ]; then
		echo "the end-to-end tests need more: apt-get install$missing" >&2
		exit 1
	fi
	apt-get update -qq
	# shellcheck disable=SC2086 # a list of names
	DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
fi

# unpack NAME PACKAGE... extracts Debian packages into .tools/NAME. Installing them would
# start a Prometheus server, write to /etc/cni, or change the machine's boot loader.
unpack() {
	target=$tools/$1
	shift
	[ ! -d "$target" ] || return 0
	work=$(mktemp -d)
	chmod 777 "$work"
	(cd "$work" && apt-get download -qq "$@") || { rm -rf "$work"; return 1; }
	rm -rf "$target.new"
	for package in "$work"/*.deb; do dpkg-deb -x "$package" "$target.new"; done
	rm -rf "$work"
	mv "$target.new" "$target"
}
[ "${1:-}" != --install ] || [ -d "$tools/kernel" ] || apt-get update -qq
unpack prometheus promtool 2>/dev/null || unpack prometheus prometheus
ln -sf prometheus/usr/bin/promtool "$tools/promtool"
unpack podman podman conmon golang-github-containers-common golang-github-containers-image libgpgme11 libsubid4 libassuan0 libgpg-error0 libdevmapper1.02.1 libglib2.0-0
unpack cni containernetworking-plugins
unpack rootless slirp4netns libslirp0 uidmap catatonit
unpack kernel "$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ {print $2}')"
for modules in "$tools"/kernel/lib/modules/*; do
	[ -e "$modules/modules.dep" ] || depmod -b "$tools/kernel" "${modules##*/}"
done

[ -x "$tools/containerd2/containerd" ] || GOBIN=$tools/containerd2 go install \
	github.com/containerd/containerd/v2/cmd/containerd@v2.4.2 github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2@v2.4.2
[ -x "$tools/crictl" ] || GOBIN=$tools go install sigs.k8s.io/cri-tools/cmd/crictl@v1.37.0

if [ ! -x "$tools/kube/bin/helm" ]; then
	command -v micromamba >/dev/null || { echo "the Kubernetes tests need micromamba, to fetch kubelet, etcd and helm from conda-forge" >&2; exit 1; }
	rm -rf "$tools/kube"
	micromamba create -y -q -p "$tools/kube" -c conda-forge kubernetes-server kubernetes-node kubernetes-client kubernetes-helm etcd
fi

scripts/conda-tools.sh nomad prometheus cosign=3 syft

# A test builds a release on a machine with no route out.
for module in . controller scripts/image; do go -C $module mod download; done
