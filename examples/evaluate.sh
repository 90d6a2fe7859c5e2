#!/bin/bash
#SBATCH --nodes=1 --ntasks=1 --gres=gpu:8
#SBATCH --time=1:00:00
# Starts a server, puts questions to it, and stops it. For eight copies on two nodes:
#   sbatch --vllm-tp=2 --vllm-instances=8 evaluate.sh questions.txt
set -euo pipefail
model=${MODEL:-Qwen/Qwen3-32B}

vllm serve "$model" --tensor-parallel-size 2 --port 8000 >"vllm-$SLURM_JOB_ID.log" 2>&1 &
server=$!
trap 'kill $server; wait' EXIT

until curl -sf localhost:8000/health; do
  kill -0 $server
  sleep 1
done

python3 - "$model" "$1" >answers.jsonl <<'PYTHON'
import json, sys, urllib.request
from concurrent.futures import ThreadPoolExecutor

def answer(question):
    body = {"model": sys.argv[1], "messages": [{"role": "user", "content": question}]}
    request = urllib.request.Request(
        "http://localhost:8000/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    reply = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
    return json.dumps({"question": question, "answer": reply})

# Many requests at once keep every copy busy.
with ThreadPoolExecutor(256) as pool:
    print(*pool.map(answer, open(sys.argv[2]).read().splitlines()), sep="\n")
PYTHON
