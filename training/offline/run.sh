#!/usr/bin/env bash
# Usage: bash run.sh MINUTES. Unpacks the parts beside it, and trains edge and base into work/runs.
set -euo pipefail
minutes=${1:?usage: bash run.sh MINUTES}
start_time=$(date +%s)
python=${PYTHON:-python3}
cd "$(dirname "$0")"

mkdir -p work
cat part-* | tar --extract --directory work
cd work
shopt -s nullglob
for wheel in packages/*.whl; do "$python" -m zipfile --extract "$wheel" site; done
for package in packages/*.deb; do dpkg-deb --extract "$package" opengl; done

export PYTHONPATH="$PWD/code:$PWD/site:$PWD/code/build/gpu-check"
export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$PWD/opengl/usr/lib/x86_64-linux-gnu"
export MUJOCO_GL=disable OMP_NUM_THREADS=1 PYTHONUNBUFFERED=1
# Where a container mounts the driver, EGL does not find it by itself.
for vendor in /usr/local/nvidia/share/glvnd/egl_vendor.d/*.json; do
  export __EGL_VENDOR_LIBRARY_FILENAMES="$vendor"
done

"$python" -c 'import runtime._native' 2>/dev/null ||
  "$python" -c 'from bench.gpu_check import build_native; build_native()'
exec "$python" -m training.offline.train "$start_time" "$minutes" "${@:2}"
