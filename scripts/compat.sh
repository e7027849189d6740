#!/bin/bash
# Fails if an exported Go name of the release is gone or has changed.
# Usage: compat.sh APIDIFF
set -euo pipefail
module=github.com/ipamlocal/ipam-local
changes() { "$apidiff" -incompatible "testdata/released/$1.api" "$module/$2"; }
apidiff=$1

# The release declared these types in package store, which now has aliases of them.
# apidiff calls that a change, though callers cannot tell. So a report is dropped if
# its two sides differ only in that package, and the types themselves are compared last.
moved='ContainerID|IfName|Network|Owner|Pod|PodUID'
real_changes() {
	changes "$1" "$1" | sed -E "s#$module/(store|internal/ident)\.($moved)\b#\2#g" | { grep -vE ': changed from (.*) to \1$' || true; }
}
broken=$(
	set -e
	real_changes store
	real_changes gc
	changes store internal/ident | { grep -E "^- \(?\*?($moved)\)?[.:]" || true; }
)
[ -z "$broken" ] || { printf 'This breaks programs written for the release:\n%s\n' "$broken" >&2; exit 1; }
