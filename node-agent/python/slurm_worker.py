"""Starts an offline worker. vLLM's own processes may import this file again, under another name."""

if __name__ == "__main__":
    from slurm_vllm_offline import worker

    worker.main()
