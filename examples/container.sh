#!/bin/bash
#SBATCH --nodes=1 --ntasks=1 --gres=gpu:8
#SBATCH --time=4:00:00
# vLLM from an Apptainer image. Every node runs the same image, with the same options and binds.
#   sbatch --vllm-tp=8 --vllm-instances=2 container.sh vllm.sif /path/to/model
apptainer exec --nv --cleanenv --bind "$2:/mnt:ro" "$1" \
  vllm serve /mnt --served-model-name model --tensor-parallel-size 8 --port 8000
