#!/bin/bash
#SBATCH --nodes=2 --gres=gpu:8
#SBATCH --time=2:00:00
#SBATCH --vllm-ray
# Offline inference on two nodes. Ray is up, and RAY_ADDRESS set, before the first line runs.
#   sbatch offline-ray.sh
python3 -c '
import sys
from vllm import LLM

llm = LLM(sys.argv[1], tensor_parallel_size=16, distributed_executor_backend="ray")
for result in llm.generate(["The capital of France is", "2 + 2 ="]):
    print(f"{result.prompt!r} -> {result.outputs[0].text!r}")
' "${MODEL:-meta-llama/Llama-3.1-405B-Instruct}"
