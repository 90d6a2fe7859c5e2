#!/bin/bash
#SBATCH --time=24:00:00
#SBATCH --vllm-tp=4 --vllm-instances=4 --vllm-idle-timeout=1h
# A server for other jobs and people. It ends after an hour with no request.
#   VLLM_API_KEY=… sbatch server.sh
#   slurm-vllm url --wait JOB
#   slurm-vllm stop JOB
: "${VLLM_API_KEY:?set it, or anyone on the cluster can use this server}"
exec vllm serve "${MODEL:-meta-llama/Llama-3.3-70B-Instruct}" --port 8000
