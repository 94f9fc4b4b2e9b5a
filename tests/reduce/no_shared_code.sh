#!/usr/bin/env bash
# Fails if code compiled for a wide instruction set could run before or without being chosen: a function that
# another file could also define, or a static initialiser.
# usage: no_shared_code.sh NM LIBRARY
set -euo pipefail

symbols=$("$1" --print-file-name --defined-only --demangle "$2")
for name in avx2 avx512; do
  own=$(grep -F ":$name.cpp.o:" <<<"$symbols")
  if grep -E ' [TW] |_GLOBAL__sub_I' <<<"$own" | grep -vF "xsimd_$name::"; then
    echo "These functions of $name.cpp may be run on a processor without $name."
    exit 1
  fi
done
