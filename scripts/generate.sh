#!/bin/bash
# Makes the chart's CustomResourceDefinitions and the deep copies from the Go types.
# With --check it fails if that has changed a file.
set -euo pipefail
cd "$(dirname "$0")/.."
generator=$PWD/.tools/controller-gen
[ -x "$generator" ] || GOBIN=$PWD/.tools go install sigs.k8s.io/controller-tools/cmd/controller-gen@v0.23.0

digest() { cat deploy/chart/definitions/* $(find controller -name zz_generated.deepcopy.go) | sha256sum; }
before=$(digest)
(cd controller && "$generator" object paths='{./api/...,./internal/shared/foreign}')
rm -f deploy/chart/definitions/*
(cd controller && "$generator" crd paths=./api/... output:crd:dir=../deploy/chart/definitions)
if [ "${1:-}" = --check ] && [ "$(digest)" != "$before" ]; then
	echo "the generated files were stale, and have been made again; commit them" >&2
	exit 1
fi
