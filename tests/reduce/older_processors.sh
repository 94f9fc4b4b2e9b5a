#!/usr/bin/env bash
# Checks under QEMU that x86-64 processors which lack a feature get kernels that they can run.
# usage: older_processors.sh REDUCE_EMULATED_CHECK
set -euo pipefail

if ! command -v qemu-x86_64 >/dev/null; then
  echo "Skipped: qemu-x86_64 is missing. Debian has it in qemu-user."
  exit 77
fi

while read -r processor expected; do
  echo "$processor should get $expected"
  qemu-x86_64 -cpu "$processor,check=off" "$1" "$expected"
done <<'END'
qemu64 sse2
Nehalem sse2
IvyBridge sse2
Haswell,f16c=off sse2
Haswell,xsave=off sse2
Haswell,fma=off avx2
Haswell avx2
END
