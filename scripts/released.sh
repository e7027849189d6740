#!/bin/bash
# Takes each release out of git's history into .tools/released/COMMIT, and builds its node binaries.
set -euo pipefail
for release in testdata/released/*/; do
	commit=$(basename "$release")
	to=.tools/released/$commit
	[ ! -x "$to/bin/ipam-gc" ] || continue
	mkdir -p "$to"
	git archive "$commit" | tar -x -C "$to"
	CGO_ENABLED=0 go build -C "$to" -o bin/ ./plugins/ipam-local ./gc/cmd/ipam-gc
done
