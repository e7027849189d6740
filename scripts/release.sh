#!/bin/bash
# Adds to the packages and images in dist/ the rest of a release. Run it through `make release`.
set -euo pipefail
PATH=$PATH:$PWD/.tools/conda/bin:$PWD/.tools/kube/bin
command -v helm >/dev/null || { echo "a release needs helm; scripts/e2e-setup.sh fetches one" >&2; exit 1; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
module=$(go list -m)
repository=${PUSH:-localhost}
repository=${repository%/}
downloads=${DOWNLOADS:-https://$module/releases/download/v$VERSION}
epoch=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct)}
rm -f dist/kubectl-ipam* dist/*.spdx.json dist/*.tgz dist/*.yaml dist/SHA256SUMS*

# pack FILE DIR NAME... gives the same bytes whenever it is run, which `helm package` does not.
pack() { tar -C "$2" --owner=0 --group=0 --mode=go=rX --sort=name --mtime="@$epoch" -c "${@:3}" | gzip -n >"$1"; }
sum() { sha256sum "$1" | cut -c-64; }

chart=$work/ipam-local
cp -r deploy/chart "$chart"
sed -i -E "s/^(version|appVersion): .*/\1: $VERSION/" "$chart/Chart.yaml"
sed -i "s|^  repository: .*|  repository: \"$repository\"|" "$chart"/{values,defaults}.yaml
# The digests are not values, which --reuse-values would carry into the next release.
cat >>"$chart/Chart.yaml" <<END
annotations:
  ipam-local.dev/agent-digest: $(cat dist/ipam-agent.digest)
  ipam-local.dev/controller-digest: $(cat dist/ipam-controller.digest)
END
(cd "$work" && find ipam-local -type f | LC_ALL=C sort >files)
pack "dist/ipam-local-$VERSION.tgz" "$work" -T "$work/files"
scripts/manifests.sh dist "dist/ipam-local-$VERSION.tgz"

cat >dist/ipam.yaml <<END
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata: {name: ipam}
spec:
  version: v$VERSION
  homepage: https://$module
  shortDescription: See and heal the pod addresses of every node
  platforms:
END
for platform in ${PLATFORMS:-linux/amd64 linux/arm64 darwin/amd64 darwin/arm64 windows/amd64}; do
	os=${platform%/*} arch=${platform#*/}
	archive=kubectl-ipam-$VERSION-$os-$arch.tar.gz
	mkdir -p "$work/$platform"
	GOOS=$os GOARCH=$arch go build -C controller -ldflags "-s -w -X main.version=$VERSION" -o "$work/$platform/" ./cmd/kubectl-ipam
	binary=$(ls "$work/$platform")
	cp LICENSE "$work/$platform/"
	pack "dist/$archive" "$work/$platform" "$binary" LICENSE
	cat >>dist/ipam.yaml <<END
    - selector: {matchLabels: {os: $os, arch: $arch}}
      uri: $downloads/$archive
      sha256: "$(sum "dist/$archive")"
      bin: $binary
END
done

export SYFT_CHECK_FOR_APP_UPDATE=false SYFT_CACHE_TTL=0
describe() { syft scan -q "$1" --source-name "$2" --source-version "$VERSION" -o "spdx-json=dist/$2-$VERSION.spdx.json"; }
for image in agent controller; do
	mkdir "$work/$image" "$work/$image.files"
	tar -xf "dist/ipam-$image.oci.tar" -C "$work/$image"
	for blob in "$work/$image"/blobs/sha256/*; do # each architecture has one layer
		! gzip -t "$blob" 2>/dev/null || tar -xzf "$blob" --one-top-level="$work/$image.files/${blob##*/}"
	done
	describe "dir:$work/$image.files" "ipam-$image"
done
describe "file:dist/ipam-local-$VERSION-linux-amd64.tar.gz" ipam-local
describe "file:$(printf '%s\n' dist/kubectl-ipam-*.tar.gz | head -1)" kubectl-ipam
(cd dist && sha256sum -- * >"$work/sums" && mv "$work/sums" SHA256SUMS)

# A registry on this machine is taken to have no TLS.
plain=
[[ ! $repository =~ ^(localhost:|127\.) ]] || plain=yes
[ -z "$PUSH" ] || chart_digest=$(helm push ${plain:+--plain-http} "dist/ipam-local-$VERSION.tgz" "oci://$repository" 2>&1 |
	tee /dev/stderr | sed -n 's/^Digest: //p')
[ -n "$KEY" ] || exit 0

# No transparency log is used, so that signing and verifying work offline.
sign() { cosign "$1" --yes --key "$KEY" --use-signing-config=false --tlog-upload=false "${@:2}"; }
sign sign-blob --bundle dist/SHA256SUMS.sigstore.json dist/SHA256SUMS >/dev/null
[ -z "$PUSH" ] || for signed in "ipam-agent@$(cat dist/ipam-agent.digest)" \
	"ipam-controller@$(cat dist/ipam-controller.digest)" "ipam-local@$chart_digest"; do
	sign sign ${plain:+--allow-http-registry} "$repository/$signed"
done
