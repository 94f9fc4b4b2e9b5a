#!/usr/bin/env bash
# A job that brings its own reducers: GPU nodes first, then CPU nodes. Edit the #SBATCH lines, then:
#   sbatch job.sbatch python train.py ARGUMENT...
# Each task is one rank. With the last two #SBATCH lines deleted the job has no pool: PyTorch then sums on
# the workers' own reducers, and NCCL keeps to its ring.
#SBATCH --job-name=train --partition=gpu --nodes=4 --ntasks-per-node=8 --gpus-per-node=8
#SBATCH hetjob
#SBATCH --partition=cpu --nodes=4 --ntasks-per-node=1 --cpus-per-task=16 --no-kill
set -euo pipefail
(($#)) || { echo "usage: sbatch job.sbatch PROGRAM [ARGUMENT...]" >&2; exit 2; }

# Below the ports that the kernel hands out, and different for jobs that may share a node.
port=$((20000 + SLURM_JOB_ID % 5000))
# In the environment, since other users can read command lines.
ALLSUM_TOKEN=$(od -A n -N 32 -t x1 /dev/urandom | tr -d ' \n')
MASTER_ADDR=$(scontrol show hostnames "${SLURM_JOB_NODELIST_HET_GROUP_0:-$SLURM_JOB_NODELIST}" | sed -n 1p)
export ALLSUM_TOKEN MASTER_ADDR MASTER_PORT=$((port + 5000)) ALLSUM_JOB=slurm-$SLURM_JOB_ID
unset ALLSUM_SERVERS ALLSUM_TOKEN_FILE

# Not every version of srun takes --cpus-per-task from the job.
cpus=${SLURM_CPUS_PER_TASK_HET_GROUP_0:-${SLURM_CPUS_PER_TASK:-}}
workers=(srun ${cpus:+"--cpus-per-task=$cpus"} --export=ALL --kill-on-bad-exit=1)
[[ -v SLURM_JOB_NODELIST_HET_GROUP_1 ]] || exec "${workers[@]}" allsum run --reducers 0 -- "$@"

ALLSUM_SERVERS=$(scontrol show hostnames "$SLURM_JOB_NODELIST_HET_GROUP_1" | sed "s/\$/:$port/" | paste -s -d ,)
export ALLSUM_SERVERS

# The job outlives a reducer, so neither its end nor its node's failure (--no-kill) may end the others.
# srun turns SIGTERM into SIGKILL, so the reducers are stopped by closing their input.
cpus=${SLURM_CPUS_PER_TASK_HET_GROUP_1:-}
exec {input}> >(exec srun --het-group=1 ${cpus:+"--cpus-per-task=$cpus"} --export=ALL --input=all \
  --kill-on-bad-exit=0 --wait=0 --no-kill allsum-server --listen "0.0.0.0:$port" --while-stdin-open)
reducers=$!
# Slurm ends a reducer that takes longer.
trap 'exec {input}>&-; timeout 30 tail --pid="$reducers" -s 0.1 -f /dev/null || true' EXIT

# Workers wait for their reducers, so the order does not matter.
"${workers[@]}" --het-group=0 allsum run -- "$@" {input}>&-
