# shellcheck shell=bash
# For the checks that scripts/gpu-check runs. Each sources this, and finds the binaries under $CHECKED_BUILD.
# `gpu-check --pack` takes along every program that a check names as bin/NAME.
set -euo pipefail
: "${CHECKED_BUILD:?run this through scripts/gpu-check}"

scratch=$(mktemp -d)
metrics_addresses=()
# shellcheck disable=SC2046
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$scratch"' EXIT

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

skip() {
  echo "skipped: $*"
  exit 77
}

# Starts COUNT reducers on loopback and exports ALLSUM_SERVERS. They end with the check.
start_reducers() { # COUNT
  local i address metrics servers=''
  unset ALLSUM_TOKEN ALLSUM_TOKEN_FILE
  for ((i = 0; i < $1; i++)); do
    mkfifo "$scratch/ready-$i"
    "$CHECKED_BUILD/bin/allsum-server" --listen 127.0.0.1:0 --metrics 127.0.0.1:0 --threads 2 --ready-fd 3 \
      2>"$scratch/reducer-$i.log" 3>"$scratch/ready-$i" &
    read -r address metrics <"$scratch/ready-$i" || fail "a reducer did not start: $(cat "$scratch/reducer-$i.log")"
    servers+=$address,
    metrics_addresses+=("$metrics")
  done
  export ALLSUM_SERVERS=${servers%,}
}

# Prints a counter summed over the reducers, such as allsum_received_bytes_total.
reducer_metric() { # NAME
  local address socket value sum=0
  for address in "${metrics_addresses[@]}"; do
    exec {socket}<>"/dev/tcp/${address%:*}/${address##*:}"
    printf 'GET /metrics HTTP/1.1\r\nHost: check\r\n\r\n' >&"$socket"
    value=$(timeout 10 cat <&"$socket" | awk -v name="$1" '$1 == name { printf "%.0f", $2 }')
    exec {socket}>&-
    [[ -n $value ]] || fail "the reducer at $address has no $1"
    sum=$((sum + value))
  done
  echo "$sum"
}

# Runs COUNT ranks on GPU 0, each a node of its own to NCCL, and fails unless all succeed. Rank R's output is left
# in $scratch/rank-R.log. RENDEZVOUS names a file that does not exist yet, for the ranks to meet through.
run_ranks() { # COUNT COMMAND...
  local rank pids=() folder status=0
  folder=$(mktemp -d -p "$scratch")
  rm -f "$scratch"/rank-*.log
  for ((rank = 0; rank < $1; rank++)); do
    RANK=$rank WORLD_SIZE=$1 LOCAL_RANK=0 ALLSUM_JOB=${folder##*/} RENDEZVOUS=$folder/rendezvous \
      NCCL_HOSTID=node-$rank NCCL_SOCKET_IFNAME=lo NCCL_NVLS_ENABLE=0 NCCL_MNNVL_ENABLE=0 \
      timeout --kill-after 2 "${RANK_SECONDS:-60}" "${@:2}" >"$scratch/rank-$rank.log" 2>&1 &
    pids+=($!)
  done
  for rank in "${!pids[@]}"; do
    wait "${pids[rank]}" || status=$?
    ((status == 0)) && continue
    tail -n 30 "$scratch"/rank-*.log >&2
    fail "rank $rank of ${*:2} ended with status $status"
  done
}
