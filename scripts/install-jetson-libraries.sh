#!/usr/bin/env bash
# Installs the libraries that the Jetson AI Lab's torch loads and JetPack lacks. Run it as root.
set -euo pipefail

ubuntu=$(sed -n 's/^VERSION_ID="\(.*\)"/\1/p' /etc/os-release)
case $(uname -m)-$ubuntu in
  aarch64-22.04) # JetPack 6
    repository=ubuntu2204/arm64
    packages=(libopenblas0 cuda-cupti-12-6 libcudss0-cuda-12 libcusparselt0-cuda-12)
    library_directories=(/usr/lib/aarch64-linux-gnu/{libcudss,libcusparseLt}/12) ;;
  aarch64-24.04) # JetPack 7
    repository=ubuntu2404/sbsa
    packages=(libnvpl-blas0 libnvpl-lapack0 libcudss0-cuda-13)
    library_directories=(/usr/lib/aarch64-linux-gnu/libcudss/13) ;;
  *)
    echo "error: expected Ubuntu 22.04 (JetPack 6) or 24.04 (JetPack 7) on aarch64," \
      "got version '$ubuntu' on $(uname -m)" >&2
    exit 1 ;;
esac

apt-get update
apt-get install -y --no-install-recommends ca-certificates curl
if ! dpkg -s cuda-keyring >/dev/null 2>&1; then
  keyring=$(mktemp --suffix .deb)
  # Left in place, NVIDIA's general repository would let apt replace JetPack's own CUDA.
  trap 'rm -f "$keyring"; dpkg --purge cuda-keyring' EXIT
  curl -fsSL -o "$keyring" \
    "https://developer.download.nvidia.com/compute/cuda/repos/$repository/cuda-keyring_1.1-1_all.deb"
  dpkg -i "$keyring"
  apt-get update
fi
apt-get install -y --no-install-recommends --no-upgrade "${packages[@]}"
printf '%s\n' "${library_directories[@]}" >/etc/ld.so.conf.d/occjepa.conf
ldconfig
