#!/bin/bash
#SBATCH --nodes=1 --ntasks=1 --gres=gpu:1
#SBATCH --time=15
# An ordinary one-node job: start vLLM, wait for it, ask a question. For two copies on two GPUs:
#   sbatch --vllm-tp=1 --vllm-instances=2 demo.sh
set -euo pipefail
model=HuggingFaceTB/SmolLM2-135M-Instruct
question="What is the capital of France?"

# The flags keep it small enough for a CPU.
vllm serve $model --port 8000 --enforce-eager --max-model-len 256 --max-num-seqs 8 \
  --max-num-batched-tokens 256 --kv-cache-memory-bytes 100000000 --gpu-memory-utilization 0.05 \
  >vllm.log 2>&1 &
server=$!

until curl -sf localhost:8000/health; do
  kill -0 $server
  sleep 1
done

echo "Question: $question"
curl -sSf localhost:8000/v1/chat/completions -H 'Content-Type: application/json' -d @- <<JSON |
{"model": "$model", "max_tokens": 40, "temperature": 0,
 "messages": [{"role": "user", "content": "$question"}]}
JSON
  python3 -c 'import json, sys
print("Answer:", json.load(sys.stdin)["choices"][0]["message"]["content"])'

kill $server
wait $server || true
