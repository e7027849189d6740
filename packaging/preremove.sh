#!/bin/sh
# dpkg passes "remove" and rpm passes 0 when this is not an upgrade.
case $1 in
remove | 0) [ ! -d /run/systemd/system ] || systemctl disable --now ipam-gc.timer || true ;;
esac
