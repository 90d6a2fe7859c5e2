#!/bin/bash
#SBATCH --nodes=1 --ntasks=1 --gres=gpu:8
#SBATCH --time=4:00:00
# vLLM in a pyxis step. Every node runs the same image, with the same mounts.
#   sbatch --vllm-tp=8 --vllm-instances=2 pyxis.sh ./vllm.sqsh /path/to/model
srun --container-image="$1" --container-mounts="$2:/mnt:ro" \
  vllm serve /mnt --served-model-name model --tensor-parallel-size 8 --port 8000
