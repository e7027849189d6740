#!/bin/sh
# dpkg passes "remove" and rpm passes 0 when this is not an upgrade.
case $1 in remove | 0) ;; *) exit 0 ;; esac
if [ -z "${FORCE:-}" ] && [ -x /usr/bin/ipam-gc ] && ! /usr/bin/ipam-gc plugin dependents >/dev/null; then
	echo "ipam-local is still needed, so it stays. To remove it all the same, set FORCE=1." >&2
	exit 1
fi
[ ! -d /run/systemd/system ] || systemctl disable --now ipam-gc.timer || true
