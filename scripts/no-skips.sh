#!/bin/sh
# Runs `go test -v` with the given arguments, shows all but the lines of passing
# tests, and fails if a test fails or is skipped.
set -u
log=$(mktemp)
trap 'rm -f "$log" "$log.status"' EXIT
{ go test -v -count=1 "$@" 2>&1; echo $? >"$log.status"; } | tee "$log" |
	grep --line-buffered -vE '^ *(=== |--- PASS|PASS$|\? )'
if grep -E '^ *--- SKIP' "$log"; then
	echo "a skipped test counts as a failure" >&2
	exit 1
fi
exit "$(cat "$log.status")"
