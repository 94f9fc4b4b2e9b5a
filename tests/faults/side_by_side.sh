#!/usr/bin/env bash
# Runs test programs at the same time, since they spend most of it waiting for a limit to pass.
# usage: side_by_side.sh PROGRAM...
set -uo pipefail

pids=()
for program; do
  (output=$("$program" 2>&1) || { printf '== %s\n%s\n' "$program" "$output"; exit 1; }) &
  pids+=($!)
done
status=0
for pid in "${pids[@]}"; do wait "$pid" || status=1; done
exit $status
