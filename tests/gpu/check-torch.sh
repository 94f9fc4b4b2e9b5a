#!/usr/bin/env bash
# The PyTorch backend on CUDA tensors. One GPU plays two nodes. CI runs this with TORCH_DEVICE=cpu.
# shellcheck source=tests/gpu/common.sh
source "$(dirname "$0")/common.sh"

here=$(cd "$(dirname "$0")" && pwd)
device=${TORCH_DEVICE:-cuda}
if [[ $device == cuda ]]; then
  [[ -e $CHECKED_BUILD/lib/liballsum-cuda.so.0 ]] || skip "this build has no liballsum-cuda"
  python3 -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' 2>/dev/null ||
    skip "python3 has no torch that can use the GPU"
fi

start_reducers 2
export PYTHONPATH=$here/../../client/python ALLSUM_PREFIX=$CHECKED_BUILD GLOO_SOCKET_IFNAME=lo
RANK_SECONDS=${RANK_SECONDS:-120}
run_ranks 2 python3 "$here/torch_check.py" "$device"
grep '^ok: ' "$scratch/rank-0.log"
grep -q '^ok: lost_rank' "$scratch/rank-0.log" || fail "rank 0 did not reach the last check"

# CUDA reads the variable once, so each value needs new processes.
for queues in 1 32; do
  CUDA_DEVICE_MAX_CONNECTIONS=$queues run_ranks 2 python3 "$here/torch_check.py" "$device" overlap
  grep '^overlap ' "$scratch/rank-0.log"
done
