#!/bin/sh
# Fetches into .tools/ what the end-to-end tests need, and names what it cannot.
# With --install it also installs the missing Debian packages.
set -eu
tools=$PWD/.tools
mkdir -p "$tools"
[ "$(id -u)" = 0 ] || { echo "the end-to-end tests need root, for containerd and cgroups" >&2; exit 1; }
PATH=$PATH:/usr/sbin:/sbin

missing=
for need in containerd:containerd runc:runc iptables:iptables ip:iproute2 nsenter:util-linux systemd-analyze:systemd \
	man:man-db rpm:rpm git:git openssl:openssl; do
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

# Unpacked, since installing Debian's package would start a Prometheus server.
if [ ! -x "$tools/promtool" ]; then
	work=$(mktemp -d)
	trap 'rm -rf "$work"' EXIT
	chmod 777 "$work"
	(
		cd "$work"
		fetch() { apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus; }
		fetch || { [ "${1:-}" = --install ] && apt-get update -qq && fetch; }
		dpkg-deb -x ./*.deb .
		cp usr/bin/promtool "$tools/"
	)
fi

if [ ! -x "$tools/kube/bin/kubelet" ]; then
	command -v micromamba >/dev/null || { echo "the Kubernetes tests need micromamba, to fetch kubelet and etcd from conda-forge" >&2; exit 1; }
	micromamba create -y -q -p "$tools/kube" -c conda-forge kubernetes-server kubernetes-node kubernetes-client etcd
fi
