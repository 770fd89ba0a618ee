#!/usr/bin/env bash
# One run over many machines, in the environment where retina is installed:
#   sbatch --nodes=8 scripts/train.slurm paper-r50 data.train=coco train.batch_size=128 train.epochs=12 out=runs/coco
# `out` must be on a shared disk. A job that is preempted and requeued resumes from its last checkpoint, and appends to its log.
#SBATCH --job-name=retina
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

rendezvous_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun --kill-on-bad-exit torchrun --nnodes="$SLURM_NNODES" --nproc-per-node=gpu \
  --rdzv-backend=c10d --rdzv-endpoint="$rendezvous_host:29500" --rdzv-id="$SLURM_JOB_ID" \
  -m retina train "$@" --resume
