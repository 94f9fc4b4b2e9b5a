#!/usr/bin/env bash
# The NCCL plugin under real NCCL, with unmodified programs as four nodes on one GPU.
# shellcheck source=tests/gpu/common.sh
source "$(dirname "$0")/common.sh"

readonly ranks=4
program=$CHECKED_BUILD/bin/nccl-allreduce
[[ -x $program ]] || fail "there is no $program; it is built where CMake finds CUDA and NCCL"

every_rank_logged() { # PATTERN
  local log
  for log in "$scratch"/rank-*.log; do
    grep -qE "$1" "$log" || fail "no line matches '$1' in ${log##*/}, which ends: $(tail -n 30 "$log")"
  done
}

# The programs check their own values. This checks which route their bytes took.
expect_route() { # reducers|ring|unpadded|halved TITLE COMMAND...
  local received sent bytes
  received=$(reducer_metric allsum_received_bytes_total)
  sent=$(reducer_metric allsum_sent_bytes_total)
  run_ranks "$ranks" "${@:3}"
  received=$(($(reducer_metric allsum_received_bytes_total) - received))
  sent=$(($(reducer_metric allsum_sent_bytes_total) - sent))
  every_rank_logged '^all-reduced [0-9]+ bytes'
  every_rank_logged 'NET/allsum: using lo'
  bytes=$(cat "$scratch"/rank-*.log | awk '/^all-reduced/ { sum += $2 } END { printf "%.0f", sum }')
  ((bytes > 0)) || fail "$2: the ranks all-reduced nothing"
  if [[ $1 == reducers ]]; then
    # The tuner keeps the shortest calls off the reducers.
    ((received >= bytes * 99 / 100 && sent >= bytes * 99 / 100)) ||
      fail "$2: the ranks all-reduced $bytes bytes, but the reducers received $received and sent $sent"
  elif [[ $1 == unpadded ]]; then
    ((received <= 2 * bytes)) || fail "$2: the reducers received $received bytes for $bytes"
  elif [[ $1 == halved ]]; then
    ((received >= bytes * 49 / 100 && received <= bytes * 55 / 100)) ||
      fail "$2: the reducers received $received bytes for $bytes"
  else
    ((received == 0)) || fail "$2: the reducers received $received bytes"
    every_rank_logged '(spread|direct)_messages=[1-9]'
  fi
  echo "ok: $2; of $bytes bytes the reducers received $received and sent $sent"
}

start_reducers "$ranks"
unset NCCL_ALGO NCCL_PROTO ALLSUM_WIRE
export NCCL_NET_PLUGIN=allsum NCCL_NET=allsum NCCL_NET_PLUGIN_REF_COUNT=1
export NCCL_TUNER_PLUGIN=libnccl-net-allsum.so NCCL_COLLNET_ENABLE=1
export LD_PRELOAD=${LD_PRELOAD:+$LD_PRELOAD:}libnccl-split-allsum.so
export NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,NET

expect_route ring 'Fast Socket alone' env -u ALLSUM_SERVERS "$program"
expect_route reducers 'the reducers, chosen by the tuner' "$program"
expect_route reducers 'the reducers for every size, 16 channels' \
  env ALLSUM_NCCL_MIN_BYTES=0 NCCL_MIN_NCHANNELS=16 "$program"
expect_route reducers 'the children of splits' "$program" split
expect_route reducers 'the children of non-blocking splits' "$program" non-blocking-split
expect_route unpadded 'groups of 200 small calls' "$program" groups

expect_route reducers 'buckets of 25 MiB' "$program" buckets
# NCCL has eight calls in flight. 100 Gbit/s carries 2.5 MB in 200 us.
in_flight=$(awk -F '[= ]' '/left the reducers/ { for (i = 1; i < NF; i++) n[$i] = $(i + 1) }
  END { printf "%.0f", 8 * n["bytes_sent"] / n["calls"] }' "$scratch/rank-0.log")
((in_flight >= 5000000)) || fail "NCCL has only $in_flight bytes in flight through the reducers"
echo "ok: $in_flight bytes in flight"

expect_route halved 'buckets on the bf16 wire' env ALLSUM_WIRE=bf16 "$program" rounded-buckets
expect_route reducers 'short calls, exact despite the bf16 wire' \
  env ALLSUM_WIRE=bf16 ALLSUM_NCCL_MIN_BYTES=0 NCCL_MIN_NCHANNELS=16 "$program" just-under-64k

expect_route ring 'a pool that turns the job away' \
  env ALLSUM_TOKEN=not-the-token-of-this-pool ALLSUM_NCCL_POOL_WAIT=2 "$program"
every_rank_logged 'all nodes do without the reducers'

if python3 -c 'import torch; assert torch.cuda.is_available() and torch.distributed.is_nccl_available()' 2>/dev/null; then
  expect_route reducers 'PyTorch DDP in a new group' python3 "$(dirname "$0")/nccl_ddp.py"
else
  echo 'skipped: PyTorch DDP, since python3 has no PyTorch with CUDA and NCCL'
fi
