#!/bin/bash
# Takes the last release out of git's history into .tools/last-release, and builds its node binaries, which
# the upgrade tests and the benchmark run. With --image it also builds the cluster's programs, and the images that its chart expects.
# With --bench it builds those programs, and its own benchmarks of them.
set -euo pipefail
commit=798ab59 to=.tools/last-release
if [ "$(cat $to/.commit 2>/dev/null)" != $commit ]; then
	rm -rf $to
	mkdir -p $to
	git archive $commit | tar -x -C $to
	CGO_ENABLED=0 go build -C $to -ldflags '-s -w' -o bin/ ./plugins/ipam-local ./gc/cmd/ipam-gc
	echo $commit >$to/.commit
fi
if [ "${1:-}" = --image ] && [ ! -e $to/dist/ipam-controller.oci.tar ]; then
	MAKEFLAGS= make -s -C $to controller image ARCHES="$(go env GOARCH)" VERSION="$(cat $to/VERSION)"
fi
if [ "${1:-}" = --bench ] && [ ! -e $to/bin/e2e.test ]; then
	ln -sfn .. $to/.tools
	MAKEFLAGS= make -s -C $to controller VERSION="$(cat $to/VERSION)"
	go test -C $to/controller -c -tags e2e -o ../bin/e2e.test ./e2e
fi
