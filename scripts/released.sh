#!/bin/bash
# Takes each release out of git's history into .tools/released/COMMIT, and builds its node binaries.
# With --image it also builds the agent's image of each that has a chart, with the tag that its chart expects.
set -euo pipefail
for release in testdata/released/*/; do
	commit=$(basename "$release")
	to=.tools/released/$commit
	if [ ! -x "$to/bin/ipam-gc" ]; then
		mkdir -p "$to"
		git archive "$commit" | tar -x -C "$to"
		CGO_ENABLED=0 go build -C "$to" -o bin/ ./plugins/ipam-local ./gc/cmd/ipam-gc
	fi
	if [ "${1:-}" = --image ] && [ -d "$to/deploy/chart" ] && [ ! -e "$to/dist/ipam-agent.oci.tar" ]; then
		version=$(sed -n 's/^appVersion: //p' "$to/deploy/chart/Chart.yaml")
		MAKEFLAGS= make -s -C "$to" image IMAGES=agent ARCHES="$(go env GOARCH)" VERSION="$version"
	fi
done
