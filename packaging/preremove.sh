#!/bin/sh
# dpkg passes "remove" and rpm passes 0 when this is not an upgrade.
case $1 in remove | 0) ;; *) exit 0 ;; esac
[ ! -d /run/systemd/system ] || systemctl disable --now ipam-gc.timer || true
grep -ls '"ipam-local"' /etc/cni/net.d/* | while read -r config; do
	echo "warning: $config still names ipam-local; no pod can start until it names host-local" >&2
done
