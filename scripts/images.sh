#!/bin/sh
# Builds the images into $OUT. Run it through `make image`, which sets the variables.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$OUT"
repository=${PUSH:-localhost}
repository=${repository%/}
GOARCH= go build -C scripts/image -o "$work/image" .

for image in $IMAGES; do
	for GOARCH in $ARCHES; do
		export GOARCH
		case $image in
		agent) eval "$GO_BUILD" -o '"$work/$image/$GOARCH/"' ./plugins/ipam-local ./gc/cmd/ipam-gc ;;
		controller) eval "$GO_BUILD_CONTROLLER" -o '"$work/$image/$GOARCH/"' ./cmd/ipam-controller ./cmd/ipam-monitor ./cmd/ipam-leaser ;;
		esac
	done
	case $image in
	agent) set -- "$work/$image" ipam-gc ipam-local ;;
	controller) set -- -user 65532:65532 "$work/$image" ipam-controller ipam-monitor ipam-leaser ;;
	esac
	"$work/image" -name "$repository/ipam-$image:$IMAGE_TAG" -out "$OUT/ipam-$image.oci.tar" ${PUSH:+-push} "$@" >"$OUT/ipam-$image.digest"
	echo "$OUT/ipam-$image.oci.tar is $repository/ipam-$image:$IMAGE_TAG${PUSH:+, and has been pushed}"
done
