# shellcheck shell=bash
# The Debian packages that each job needs, and a way to install those that are missing. Sourced, not run.
# shellcheck disable=SC2034
build_packages=(g++ cmake ninja-build pkg-config libxsimd-dev libspdlog-dev libcli11-dev nlohmann-json3-dev libssl-dev
  libxxhash-dev libfmt-dev libutfcpp-dev libcsv-dev rapidjson-dev)
# Debian 12's default Boost is older than the 1.81 that the reducer needs.
if grep -qsx VERSION_CODENAME=bookworm /etc/os-release; then
  build_packages+=(libboost-fiber1.81-dev)
else
  build_packages+=(libboost-fiber-dev)
fi
test_packages=(catch2 ccache mold python3 python3-venv iproute2 nftables openmpi-bin)
# Debian's Slurm must not get in the way of a cluster's own.
command -v sbatch >/dev/null || test_packages+=(slurm-wlm)
# For the kernels of other processors than this one.
[[ $(uname -m) != x86_64 ]] || test_packages+=(g++-aarch64-linux-gnu qemu-user)
lint_packages=(clang-format-22 clang-tidy-22 shellcheck pre-commit)
gloo_packages=(libgloo-dev)
mpi_packages=(libopenmpi-dev openmpi-bin)
fuzz_packages=(clang-22 libclang-rt-22-dev)

install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian, so nothing is installed for you. Needed, by Debian's names: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  echo "Installing missing Debian packages: ${missing[*]}" >&2
  ((EUID == 0)) || as_root=(sudo)
  # One unreachable third-party source fails the update without harming the install.
  "${as_root[@]}" apt-get update -qq >&2 || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    "${missing[@]}" >/dev/null
}
