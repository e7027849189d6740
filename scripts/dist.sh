#!/bin/sh
# Builds a tarball, a .deb and an .rpm for each architecture into dist/.
# Run it through `make dist`, which sets VERSION, ARCHES, GO_BUILD, SHARE and NFPM.
set -eu
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p dist
rm -f dist/ipam-local* dist/SHA256SUMS
export PACKAGE_VERSION="${VERSION#v}"
# With the commit's time on every file, two builds give the same bytes.
export SOURCE_DATE_EPOCH="${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}"

for GOARCH in $ARCHES; do
	export GOARCH
	name=ipam-local-$PACKAGE_VERSION-linux-$GOARCH
	mkdir -p "$work/$name/bin"
	eval "$GO_BUILD" -o '"$work/$name/bin/"' ./plugins/ipam-local ./gc/cmd/ipam-gc
	cp -r "$SHARE" "$work/$name/share"
	cp -r packaging/install.sh LICENSE README.md docs "$work/$name/"
	tar -C "$work" --owner=0 --group=0 --sort=name --mtime="@$SOURCE_DATE_EPOCH" -czf "dist/$name.tar.gz" "$name"

	tree=$work/$GOARCH
	env -u BIN -u SHARE DESTDIR="$tree" PREFIX=/usr CNI_BIN_DIR=/opt/cni/bin "$work/$name/install.sh" >/dev/null
	mkdir -p "$tree/usr/share/doc/ipam-local"
	cp -r LICENSE README.md docs "$tree/usr/share/doc/ipam-local/"
	cp packaging/preremove.sh packaging/postinstall.sh "$tree/"
	for format in deb rpm; do
		(cd "$tree" && "$NFPM" package --config "$root/packaging/nfpm.yaml" --packager $format --target "$root/dist/")
	done
done
(cd dist && sha256sum -- ipam-local* >"$work/sums" && mv "$work/sums" SHA256SUMS)
