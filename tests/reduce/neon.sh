#!/usr/bin/env bash
# Cross-compiles the kernels for 64-bit Arm and compares them with the reference under QEMU.
# usage: neon.sh XSIMD_INCLUDE_DIR WORK_DIR
set -euo pipefail
xsimd=$1 work=$2
cd "$(dirname "$0")/../.."

for tool in aarch64-linux-gnu-g++ qemu-aarch64; do
  if ! command -v "$tool" >/dev/null; then
    echo "Skipped: $tool is missing. Debian has it in g++-aarch64-linux-gnu or qemu-user."
    exit 77
  fi
done

# xsimd gets a folder of its own, since the host's other headers may lie beside it.
mkdir -p "$work/include"
ln -sfn "$xsimd/xsimd" "$work/include/xsimd"
objects=()
for source in common/reduce/{reduce,scalar,self_check,wire_codec,neon}.cpp tests/support/reference.cpp \
  tests/reduce/{comparisons,emulated_check}.cpp; do
  objects+=("$work/$(basename "$source").o")
  $(command -v ccache) aarch64-linux-gnu-g++ -std=c++20 -O2 -ffp-contract=off -Wall -Wextra -Wshadow \
    -I. -isystem "$work/include" -c "$source" -o "${objects[-1]}"
done
aarch64-linux-gnu-g++ -static "${objects[@]}" -o "$work/check"
qemu-aarch64 -cpu cortex-a53 "$work/check" neon --thorough
