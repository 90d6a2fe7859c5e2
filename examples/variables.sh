#!/bin/bash
# Uses only the variables: one task on each node starts its own part of a data-parallel group.
#   srun --ntasks-per-node=1 --vllm-tp=2 --vllm-instances=8 ./variables.sh
set -eu
if [ "$DP_START_RANK" = 0 ]; then
  part=(--port 8000)
else
  part=(--headless --data-parallel-start-rank "$DP_START_RANK")
fi
exec vllm serve "${MODEL:-Qwen/Qwen3-32B}" --tensor-parallel-size "$SLURM_VLLM_TP" \
  --data-parallel-size "$DP_SIZE" --data-parallel-size-local "$DP_SIZE_LOCAL" \
  --data-parallel-address "$HEAD_NODE_IP" --data-parallel-rpc-port "$SLURM_VLLM_RPC_PORT" \
  "${part[@]}"
