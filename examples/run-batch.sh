#!/bin/bash
#SBATCH --time=4:00:00 --requeue
# A file of requests on eight copies of the model. If the job is cut short, submit it again: only
# the missing rows are done.
#   sbatch --vllm-tp=2 --vllm-instances=8 run-batch.sh
vllm run-batch --model "${MODEL:-Qwen/Qwen3-32B}" -i requests.jsonl -o answers.jsonl
