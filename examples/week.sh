#!/bin/bash
#SBATCH --partition=cpu --cpus-per-task=4 --time=7-0 --requeue
#SBATCH --vllm-name=chat --vllm-instances=0-4
#SBATCH --vllm-extra-jobs="--partition=gpu --time=4:00:00"
# A server for a week, from GPU jobs of four hours. It holds no GPU while nobody uses it.
#   VLLM_API_KEY=… sbatch week.sh
#   slurm-vllm url --wait chat
#   slurm-vllm stop chat
: "${VLLM_API_KEY:?set it, or anyone on the cluster can use this server}"
exec vllm serve "${MODEL:-Qwen/Qwen3-8B}" --port 8000
