//! `slurm-vllm`: the commands that users type, and the parts that run inside a job.

fn main() {
    std::process::exit(slurm_vllm::cli::main());
}
