#!/usr/bin/env bash
# What users are told where there is no GPU, and where the build has no CUDA.
# usage: absent_test.sh BUILD_DIR
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

[[ $(ldd "$1/bin/allsum" "$1/lib/liballsum-cuda.so") != *@(libcuda.|libcudart|libnccl)* ]] || exit 1
if CUDA_VISIBLE_DEVICES='' "$1/bin/allsum" bench --cuda --workers 2 2>"$work/said"; then exit 1; fi
grep -E 'GPU buffers need the NVIDIA driver|cannot start CUDA' "$work/said"

"${CMAKE:-cmake}" -S "$(dirname "$0")/../.." -B "$work/build" -G Ninja -DBUILD_TESTING=OFF \
  -DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON >"$work/said"
grep 'Leaving out liballsum-cuda.*no CUDA Toolkit' "$work/said"
ninja -C "$work/build" client/cli/CMakeFiles/allsum_bench_timed.dir/bench/no_cuda_backend.cpp.o
