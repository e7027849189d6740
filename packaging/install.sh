#!/bin/sh
# Installs or removes ipam-local and ipam-gc. It never edits a CNI config, starts
# a unit or touches a reservation.
#
#   [DESTDIR=] [PREFIX=/usr/local] [CNI_BIN_DIR=/opt/cni/bin] [FORCE=1] ./install.sh [uninstall]
set -eu
here=$(dirname "$0")
: "${DESTDIR:=}" "${PREFIX:=/usr/local}" "${CNI_BIN_DIR:=/opt/cni/bin}" "${BIN:=$here/bin}" "${SHARE:=$here/share}"
action=${1:-install}
case $action in install | uninstall) ;; *) echo "usage: $0 [uninstall]" >&2; exit 2 ;; esac
umask 022

# place MODE SOURCE TARGET replaces by rename. A runtime may be running the old
# file at that moment, and the target may be a link to a multi-call binary.
place() {
	target=$DESTDIR$3
	if [ "$action" = uninstall ]; then
		rm -fv "$target"
		return
	fi
	mkdir -p "$(dirname "$target")"
	staged=$(dirname "$target")/.ipam-local-new.$$
	trap 'rm -f "$staged"' EXIT
	case $2 in
	*.service) sed "s|/usr/bin/ipam-gc|$PREFIX/bin/ipam-gc|" "$2" >"$staged" ;;
	*) cp "$2" "$staged" ;;
	esac
	chmod "$1" "$staged"
	mv -fT "$staged" "$target"
	echo "installed $target"
}

collector=$PREFIX/bin/ipam-gc
if [ "$action" = uninstall ] && [ -z "${FORCE:-}$DESTDIR" ] && [ -e "$CNI_BIN_DIR/ipam-local" ] && [ -x "$collector" ] &&
	! "$collector" plugin dependents >/dev/null; then
	echo "ipam-local is still needed, so it stays. To remove it all the same, pass FORCE=1." >&2
	exit 1
fi
if [ "$action" = uninstall ] && [ -z "$DESTDIR" ] && [ -d /run/systemd/system ] && [ -e "$PREFIX/lib/systemd/system/ipam-gc.timer" ]; then
	systemctl disable --now ipam-gc.timer
fi

place 755 "$BIN/ipam-local" "$CNI_BIN_DIR/ipam-local"
place 755 "$BIN/ipam-gc" "$PREFIX/bin/ipam-gc"
for unit in ipam-gc.service ipam-gc.timer; do
	place 644 "$SHARE/$unit" "$PREFIX/lib/systemd/system/$unit"
done
for page in ipam-local ipam-gc ipam-gc-status ipam-gc-list ipam-gc-release ipam-gc-history ipam-gc-check ipam-gc-plugin ipam-gc-agent; do
	place 644 "$SHARE/$page.8" "$PREFIX/share/man/man8/$page.8"
done
place 644 "$SHARE/completion.bash" "$PREFIX/share/bash-completion/completions/ipam-gc"
place 644 "$SHARE/completion.zsh" "$PREFIX/share/zsh/site-functions/_ipam-gc"
place 644 "$SHARE/completion.fish" "$PREFIX/share/fish/vendor_completions.d/ipam-gc.fish"
place 644 "$SHARE/alerts.yaml" "$PREFIX/share/ipam-local/alerts.yaml"

# The admin's flags outlive upgrades and removal.
flags=/etc/default/ipam-gc
if [ "$action" = install ] && [ ! -e "$DESTDIR$flags" ] && { [ -n "$DESTDIR" ] || [ -w /etc ]; }; then
	place 644 "$SHARE/ipam-gc.env" $flags
elif [ "$action" = uninstall ] && cmp -s "$SHARE/ipam-gc.env" "$DESTDIR$flags" && { [ -n "$DESTDIR" ] || [ -w /etc ]; }; then
	place 644 "$SHARE/ipam-gc.env" $flags
fi
[ "$action" = install ] || rmdir "$DESTDIR$PREFIX/share/ipam-local" 2>/dev/null || true

copy=$DESTDIR$CNI_BIN_DIR/host-local
if grep -qs /ipam-local/plugins/ipam-local "$copy" && ! cmp -s "$copy" "$DESTDIR$CNI_BIN_DIR/ipam-local"; then
	case $action in
	install) echo "note: $copy is a copy of another ipam-local; to upgrade it, run: $collector plugin enable" ;;
	uninstall) echo "note: $copy is still a copy of ipam-local; to go back: mv $copy.stock $copy" ;;
	esac
fi
# This says what to do if the runtime looks for plugins in another directory.
if [ "$action" = install ] && [ -z "$DESTDIR" ]; then
	IPAM_LOCAL_BINARY=$CNI_BIN_DIR/ipam-local "$collector" plugin status --timeout 3s || true
	if grep -qs '^Defaults.*secure_path' /etc/sudoers && ! grep -s '^Defaults.*secure_path' /etc/sudoers | grep -qF "$PREFIX/bin"; then
		echo "note: sudo does not search $PREFIX/bin; so that sudo ipam-gc works, run: ln -s $collector /usr/bin/ipam-gc"
	fi
fi
