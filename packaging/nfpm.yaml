# scripts/dist.sh runs nfpm on this, in a tree that install.sh has filled.
name: ipam-local
arch: ${GOARCH}
version: ${PACKAGE_VERSION}
section: admin
maintainer: The ipam-local authors
license: Apache-2.0
description: |
  CNI IPAM plugin that replaces host-local, with a collector of leaked addresses
  Installing it changes no CNI config and does not enable ipam-gc.timer.
contents:
  - {src: opt/cni/bin/ipam-local, dst: /opt/cni/bin/ipam-local}
  # Where the distributions' own containerd, podman and CRI-O look.
  - {src: /opt/cni/bin/ipam-local, dst: /usr/lib/cni/ipam-local, type: symlink, packager: deb}
  - {src: /opt/cni/bin/ipam-local, dst: /usr/libexec/cni/ipam-local, type: symlink, packager: rpm}
  - {src: usr, dst: /usr, type: tree}
  - {src: etc/default/ipam-gc, dst: /etc/default/ipam-gc, type: config|noreplace}
scripts:
  postinstall: postinstall.sh
  preremove: preremove.sh
