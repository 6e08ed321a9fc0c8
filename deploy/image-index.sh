#!/usr/bin/env bash
# Joins the archives that image.sh wrote into one OCI archive, with an index of their architectures.
#
#   image-index.sh TAG OUTPUT ARCHIVE...
set -euo pipefail

tag=$1 output=$(realpath -m "$2")
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
mkdir -p "$work/blobs/sha256"

# blob MEDIA_TYPE: stores its input, and prints the fields that describe it
blob() {
  local digest
  digest=$(tee "$work/new" | sha256sum | cut -d' ' -f1)
  mv "$work/new" "$work/blobs/sha256/$digest"
  echo "\"mediaType\": \"application/vnd.oci.image.$1\", \"digest\": \"sha256:$digest\", \"size\": $(wc -c <"$work/blobs/sha256/$digest")"
}

# document MEDIA_TYPE FIELDS
document() { echo "{\"schemaVersion\": 2, \"mediaType\": \"application/vnd.oci.image.$1\", $2}"; }

manifests=
for archive in "${@:3}"; do
  config=$(tar -xOf "$archive" config.json | blob config.v1+json)
  layer=$(tar -xOf "$archive" layer.tar | blob layer.v1.tar)
  manifest=$(document manifest.v1+json "\"config\": {$config}, \"layers\": [{$layer}]" | blob manifest.v1+json)
  platform=$(tar -xOf "$archive" config.json | grep -oE '"architecture": "[a-z0-9]+"')
  manifests+="${manifests:+, }{$manifest, \"platform\": {$platform, \"os\": \"linux\"}}"
done
index=$(document index.v1+json "\"manifests\": [$manifests]" | blob index.v1+json)
names="\"io.containerd.image.name\": \"$tag\", \"org.opencontainers.image.ref.name\": \"${tag##*:}\""
document index.v1+json "\"manifests\": [{$index, \"annotations\": {$names}}]" >"$work/index.json"
echo '{"imageLayoutVersion": "1.0.0"}' >"$work/oci-layout"
tar --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner --mode=a+rX -C "$work" -cf "$output" oci-layout index.json blobs
