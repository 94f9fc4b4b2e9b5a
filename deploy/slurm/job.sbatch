#!/usr/bin/env bash
# A job that brings its own reducers: GPU nodes first, then CPU nodes. Edit the two groups, then:
#   sbatch job.sbatch ./train ARGUMENT...
# Each task is one rank.
#SBATCH --job-name=train --partition=gpu --nodes=4 --ntasks-per-node=8 --gpus-per-node=8
#SBATCH hetjob
#SBATCH --partition=cpu --nodes=4 --ntasks-per-node=1 --cpus-per-task=16 --no-kill
set -euo pipefail
(($#)) || { echo "usage: sbatch job.sbatch PROGRAM [ARGUMENT...]" >&2; exit 2; }

# Below the ports that the kernel hands out, and different for jobs that may share a node.
port=$((20000 + SLURM_JOB_ID % 5000))
ALLSUM_SERVERS=$(scontrol show hostnames "$SLURM_JOB_NODELIST_HET_GROUP_1" | sed "s/\$/:$port/" | paste -s -d ,)
# In the environment, since other users can read command lines.
ALLSUM_TOKEN=$(od -A n -N 32 -t x1 /dev/urandom | tr -d ' \n')
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST_HET_GROUP_0" | sed -n 1p)
export ALLSUM_SERVERS ALLSUM_TOKEN MASTER_ADDR MASTER_PORT=$((port + 5000)) ALLSUM_JOB=slurm-$SLURM_JOB_ID
unset ALLSUM_TOKEN_FILE

# The job outlives a reducer, so neither its end nor its node's failure (--no-kill) may end the others.
srun --het-group=1 --cpus-per-task=16 --export=ALL --kill-on-bad-exit=0 --wait=0 --no-kill \
  allsum-server --listen "0.0.0.0:$port" &
reducers=$!
trap 'kill "$reducers" 2>/dev/null || true; wait' EXIT

# Workers wait for their reducers, so the order does not matter.
srun --het-group=0 --export=ALL --kill-on-bad-exit=1 allsum run -- "$@"
