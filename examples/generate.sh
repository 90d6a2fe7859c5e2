#!/bin/bash
#SBATCH --time=2:00:00
# A plain LLM() script. With the option, its one call is spread over eight copies of the model.
#   sbatch --vllm-instances=8 generate.sh
python3 - "${MODEL:-Qwen/Qwen3-8B}" <<'PYTHON'
import json, sys
from vllm import LLM, SamplingParams

prompts = open("prompts.txt").read().splitlines()
llm = LLM(sys.argv[1])
with open("texts.jsonl", "w") as texts:
    for result in llm.generate(prompts, SamplingParams(max_tokens=64)):
        print(json.dumps({"prompt": result.prompt, "text": result.outputs[0].text}), file=texts)
PYTHON
