#!/usr/bin/env bash
# liballsum-cuda on real GPUs. One GPU plays several nodes; NCCL's part needs two, and both parts together four.
# CI runs this on the fake CUDA, with a smaller TIMED_BYTES.
# shellcheck source=tests/gpu/common.sh
source "$(dirname "$0")/common.sh"

check=$CHECKED_BUILD/bin/cuda-check
[[ -x $check ]] || skip "this build has no liballsum-cuda"
gpus=$("$check" gpus)
bytes=${TIMED_BYTES:-$((256 << 20))}
start_reducers 2

on_nodes() { # NODES GPUS_EACH COMMAND...
  # shellcheck disable=SC2016
  run_ranks "$(($1 * $2))" bash -c 'LOCAL_RANK=$RANK NCCL_HOSTID=node-$((RANK / $0)) exec "$@"' "${@:2}"
}

check_shape() { # NODES GPUS_EACH
  on_nodes "$1" "$2" "$check" results
  grep "^$1 nodes of $2 GPUs" "$scratch/rank-0.log" || fail "the ranks did not form $1 nodes of $2 GPUs"
  (($1 * $2 > 1)) || return 0
  on_nodes "$1" "$2" "$check" lose-rank
  # The last rank's neighbour knows who died. Others may hear of it only from a rank that gave up.
  grep "released: .*rank $(($1 * $2 - 1))" "$scratch/rank-$(($1 * $2 - 2)).log" || fail "the lost rank was not named"
  (($1 > 1)) || return 0
  on_nodes "$1" "$2" "$check" shrink
  grep "^shrunk: generation 1, gone \[0" "$scratch/rank-$2.log" || fail "the other nodes did not go on"
}

check_shape 1 1
check_shape 2 1
CUDA_DEVICE_MAX_CONNECTIONS=1 check_shape 3 1
local_size=1
if ((gpus >= 2)); then
  ALLSUM_SERVERS='' check_shape 1 2
  ALLSUM_JOB=threads-$$ timeout "${RANK_SECONDS:-60}" "$check" threads 2
else
  echo "not checked: NCCL inside a node, which needs two GPUs"
fi
if ((gpus >= 4)); then
  local_size=2
  check_shape 2 2
else
  echo "not checked: NCCL and the reducers together, which needs four GPUs"
fi

on_nodes 2 "$local_size" "$CHECKED_BUILD/bin/train-cuda"
grep 'weights are equal' "$scratch/rank-0.log"
awk '/loss/ { if (!first) first = $4; last = $4 } END { print "loss", first, "to", last; exit !(last < first / 2) }' \
  "$scratch/rank-0.log" || fail "the example did not learn"

"$CHECKED_BUILD/bin/allsum" bench --cuda --workers "$((2 * local_size))" --collective all -n 1 -w 0 --sizes 40K \
  >"$scratch/bench.log" || fail "allsum bench --cuda: $(cat "$scratch/bench.log")"
# NCCL has fp8 only on some GPUs.
on_nodes 2 "$local_size" "$CHECKED_BUILD/bin/allsum" bench --cuda -d int8,int64,half,bfloat16,float,double -o all \
  -n 1 -w 0 --sizes 8K --in-place
grep "nodes: 2 GPUs in each: $local_size" "$scratch/rank-0.log"
grep 'Out of bounds values : 0 OK' "$scratch/rank-0.log"

before=$(reducer_metric allsum_received_bytes_total)
on_nodes 2 "$local_size" "$check" time "$bytes"
echo "Seconds for a call on 2 nodes of $local_size GPUs, beside the plain copies of a GPU's shard and the link alone:"
grep '"call"' "$scratch/rank-0.log"
# Three calls, and three on host memory for the link's time, from each of two nodes.
received=$(($(reducer_metric allsum_received_bytes_total) - before))
((received >= 12 * bytes && received < 13 * bytes)) || fail "the reducers got $received bytes, not $((12 * bytes))"
