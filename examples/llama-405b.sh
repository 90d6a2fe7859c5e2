#!/bin/bash
#SBATCH --gres=gpu:h100:8
#SBATCH --time=8:00:00
#SBATCH --vllm-tp=8 --vllm-pp=2
# Llama 3.1 405B on 16 H100s, with vLLM 0.8.5.post1 in a conda environment. That release spans
# nodes over Ray, which is started and stopped with the server.
#   sbatch llama-405b.sh
eval "$(conda shell.bash hook)"
conda activate vllm
vllm serve meta-llama/Llama-3.1-405B-Instruct --max-model-len 8192 --port 8000
