#!/usr/bin/env bash
# Packs what `make image` built: the binary's tarball, the chart, the image, and their checksums.
#
#   dist.sh IMAGE_FOLDER OUTPUT_FOLDER [IMAGE_FOLDER_OF_ANOTHER_ARCHITECTURE...]
set -euo pipefail

image=$1 output=$2 here=$(dirname "$0")
[[ -z ${RHUMB_TOOLS:-} ]] || PATH=$PATH:$RHUMB_TOOLS/current/bin:$RHUMB_TOOLS/helm/bin
version=$("$image/root/rhumb" --version)
version=${version#rhumb }

work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
mkdir -p "$output"
rm -f "$output"/rhumb-* "$output/SHA256SUMS"
for folder in "$image" "${@:3}"; do
  platform=linux-$(tar -xOf "$folder/rhumb.tar" config.json | grep -oP '"architecture": "\K\w+')
  name=rhumb-$version-$platform
  mkdir -p "$work/$name/completions"
  cp "$folder"/root/{rhumb,LICENSE} "$here/../README.md" "$work/$name"
  cp -r "$here/../docs" "$work/$name"
  ln -s rhumb "$work/$name/kubectl-rhumb"
  for file in bash=rhumb.bash zsh=_rhumb fish=rhumb.fish; do
    "$image/root/rhumb" completions "${file%=*}" >"$work/$name/completions/${file#*=}"
  done
  tar --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner --mode=a+rX,go-w -C "$work" -c "$name" |
    gzip --no-name >"$output/$name.tar.gz"
  cp "$folder/rhumb.tar" "$output/rhumb-image-$version-$platform.tar"
done
"$here/image-index.sh" "localhost/rhumb:$version" "$output/rhumb-oci-$version.tar" "$output"/rhumb-image-*.tar
helm package "$here/helm/rhumb" --version "$version" --app-version "$version" --destination "$output" >/dev/null
cd "$output"
sha256sum rhumb-* | tee SHA256SUMS
