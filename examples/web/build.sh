#!/bin/sh
# Makes a folder that any web server can serve. It needs minidnn and `pip install ziglang`.
set -eu
[ $# -ge 2 ] || { echo "usage: $0 MODEL FOLDER [--int8 DATA]" >&2 && exit 2; }
here=$(dirname "$0") model=$1 site=$2 python=${PYTHON:-python}
shift 2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$python" -m minidnn export "$model" "$work/model.c" "$@" --json >"$work/model.json"
# WASI is here only for its libm: the module imports nothing.
"$python" -m ziglang cc --target=wasm32-wasi -mexec-model=reactor -O3 -msimd128 -s -I"$work" \
    "$here/module.c" "$work/model.c" -o "$work/model.wasm"
mkdir -p "$site"
cp "$here/index.html" "$here/page.js" "$here/pictures.js" "$work/model.json" "$work/model.wasm" "$site"
