#!/usr/bin/env bash
# Installs, moves the prefix, and builds and runs the example against it by find_package and by pkg-config.
# usage: install_test.sh BUILD_DIR
set -euo pipefail
cmake=${CMAKE:-cmake}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
prefix=$work/moved

"$cmake" --install "$1" --prefix "$work/installed" >/dev/null
mv "$work/installed" "$prefix"
cp -r "$(dirname "$0")/../../client/examples" "$work/source"
cd "$work"

trains() { "$prefix/bin/allsum" run -n 2 -- "$1" | grep 'weights are equal on all 2 ranks'; }
# The build tree's library would work too, and must not be the one.
uses_installed_library() { ldd "$1" | grep "liballsum\.so.* => $prefix/"; }

uses_installed_library "$prefix/bin/allsum"

"$cmake" -S source -B by-cmake -G Ninja -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
"$cmake" --build by-cmake --target train
uses_installed_library by-cmake/train
trains by-cmake/train

PKG_CONFIG_PATH=$(dirname "$(find "$prefix" -name allsum.pc)")
export PKG_CONFIG_PATH
read -ra flags < <(pkg-config --cflags --libs allsum)
"${CXX:-c++}" -std=c++17 source/train.cpp "${flags[@]}" -Wl,-rpath,"$(pkg-config --variable=libdir allsum)" -o train
uses_installed_library ./train
trains ./train

[[ -e $1/lib/liballsum-cuda.so ]] || exit 0
printf '#include <allsum/cuda.h>\nint main(void) { return allsum_cuda_comm_world_size(NULL); }\n' >gpu.c
read -ra flags < <(pkg-config --cflags --libs allsum-cuda)
"${CXX:-c++}" -x c gpu.c "${flags[@]}" -Wl,-rpath,"$(pkg-config --variable=libdir allsum)" -o gpu
./gpu
grep -rq 'add_library(allsum::cuda ' "$prefix" --include 'allsum-targets.cmake'
