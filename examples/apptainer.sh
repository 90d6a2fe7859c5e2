#!/bin/bash
#SBATCH --nodes=1 --ntasks=1 --gres=gpu:8
#SBATCH --time=4:00:00
# A script inside an Apptainer image. Its set-up runs once; every node then runs the same image, with
# the same options and binds, and with the variables that the server was called with.
#   sbatch --vllm-tp=8 --vllm-instances=2 apptainer.sh vllm.sif /path/to/model
apptainer exec --nv --cleanenv --bind "$2:/mnt:ro" "$1" bash -s <<'INSIDE'
export VLLM_LOGGING_LEVEL=INFO
exec vllm serve /mnt --served-model-name model --tensor-parallel-size 8 --port 8000
INSIDE
