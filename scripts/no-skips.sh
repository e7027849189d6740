#!/bin/sh
# Runs `go test` with the given arguments, and fails if a test fails or is skipped.
# It shows what the tests logged after a failure, or with VERBOSE=1.
set -u
log=$(mktemp)
trap 'rm -f "$log" "$log.status"' EXIT
# make lint runs go vet. GOGC and GOMEMLIMIT are meant for the compiler, and would change what is tested.
{ go test -v -count=1 -vet=off -exec 'env -u GOGC -u GOMEMLIMIT' "$@" 2>&1; echo $? >"$log.status"; } | tee "$log" | grep --line-buffered -E '^(ok|FAIL)[[:space:]]'
status=$(cat "$log.status")
if [ "$status" != 0 ] || [ -n "${VERBOSE:-}" ]; then
	grep -vE '^ *(=== |--- PASS|PASS$|\? |ok )' "$log"
fi
if grep -E '^ *--- SKIP' "$log"; then
	echo "a skipped test counts as a failure" >&2
	exit 1
fi
exit "$status"
