#!/usr/bin/env bash
# Writes an image archive with no daemon or registry. The same files always give the same archive.
#
#   image.sh ROOT_FOLDER TAG ENTRYPOINT ARCHIVE [ARCHITECTURE]
set -euo pipefail

root=$1 tag=$2 entrypoint=$3 archive=$(realpath -m "$4")
architecture=${5:-$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')}
pack() { tar --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner --mode=a+rX "$@"; }

work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
pack -C "$root" -cf "$work/layer.tar" .
digest=$(sha256sum <"$work/layer.tar" | cut -d' ' -f1)
cat >"$work/config.json" <<EOF
{"architecture": "$architecture", "os": "linux",
 "config": {"Entrypoint": ["$entrypoint"], "Env": ["PATH=/:/bin"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$digest"]}}
EOF
echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"$tag\"], \"Layers\": [\"layer.tar\"]}]" >"$work/manifest.json"
pack -C "$work" -cf "$archive" manifest.json config.json layer.tar
