#!/bin/sh
# Fetches each named program from conda-forge, unless .tools/conda/bin has it. NAME=VERSION pins one.
set -eu
for program in "$@"; do
	[ ! -x ".tools/conda/bin/${program%=*}" ] || continue
	command -v micromamba >/dev/null || { echo "$program is fetched from conda-forge, which takes micromamba" >&2; exit 1; }
	[ -d .tools/conda/conda-meta ] && verb=install || verb=create
	micromamba $verb -y -q -p "$PWD/.tools/conda" -c conda-forge "$program"
done
