#!/usr/bin/env bash
# Installs this checkout beside the torch and TensorRT that are already there. They are pinned as
# they are, so pip fails before it would replace one. Arguments, such as --dry-run, go to pip.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

fail() {
  printf '%s\n' "error: $1" "${@:2}" >&2
  exit 1
}

errors=$(mktemp)
pins=$(mktemp)
trap 'rm -f "$errors" "$pins"' EXIT

if ! cuda=$("$python" -c 'import torch; print(torch.version.cuda or "")' 2>"$errors"); then
  cause=$(tail -n 1 "$errors")
  case $cause in
    *libcudss* | *libcusparseLt* | *libcupti* | *libnvpl* | *libopenblas*)
      remedy="Run: sudo scripts/install-jetson-libraries.sh" ;;
    *) remedy="See docs/jetson.md" ;;
  esac
  fail "$python cannot import PyTorch: $cause" "$remedy"
fi
[ -n "$cuda" ] || fail "$python has a PyTorch without CUDA. Install JetPack's: see docs/jetson.md"

installed=$("$python" -m pip list --format=freeze)
grep -iE '^(torch|tensorrt|torch[-_]tensorrt)==' <<<"$installed" >"$pins"
# NumPy may rise, but not to another major version: what JetPack built against it would break.
sed -nE 's/^numpy==([0-9]+)\..*/numpy==\1.*/p' <<<"$installed" >>"$pins"
"$python" -m pip install --quiet "pip>=23"  # JetPack 6's lets system packages into the build
"$python" -m pip install --constraint "$pins" "$@" . "cuda-bindings==${cuda%%.*}.*"
