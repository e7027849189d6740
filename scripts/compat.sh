#!/bin/bash
# Fails if an exported Go name of a release is gone or has changed.
# Usage: compat.sh APIDIFF
set -euo pipefail
module=github.com/ipamlocal/ipam-local
apidiff=$1

# Many released types are now aliases of internal ones. apidiff calls that a change, though callers
# cannot tell. So a report is dropped if its two sides differ only in the names of our packages.
changes() {
	"$apidiff" -incompatible "$1" "$module/$2" | sed -E "s#$module/[a-z/]+\.##g" |
		{ grep -vE ': changed from (.*) to \1$' || true; }
}

# The aliased types themselves are compared with the released ones in the package that now declares them.
changes_of_moved_types() {
	local aliases home
	aliases=$(go doc -all "./$2" | sed -nE 's/^(type |\t)(\w+) += \w+\.\2$/\2/p' | paste -sd '|')
	for home in internal/{ident,store,kernel,engine} gc/internal/cri; do
		changes "$1" "$home" | { grep -E "^- \(?\*?(${aliases:-none})\)?(\.|: changed)" || true; }
	done
}

status=0
for api in testdata/released/*/*.api; do
	package=$(basename "$api" .api | tr - /)
	broken=$(set -e; changes "$api" "$package"; changes_of_moved_types "$api" "$package")
	[ -z "$broken" ] || { printf 'This breaks programs written for %s:\n%s\n' "$api" "$broken" >&2; status=1; }
done
exit "$status"
