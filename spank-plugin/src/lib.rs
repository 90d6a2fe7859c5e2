//! The SPANK plugin. It runs inside every `sbatch` and, as root, inside `slurmstepd`, so it only
//! collects the options, hands a job that has some to `slurm-vllm`, and sets variables.
//!
//! `hooks` dispatches to one module for each place that Slurm runs it in: `client`, `step` and
//! `task`.

mod client;
mod export_file;
mod given;
#[allow(unsafe_code)]
mod hooks;
mod process;
mod script_copy;
mod settings;
#[allow(unsafe_code)]
mod spank;
mod step;
mod task;
mod tripwire;

/// An error is the message for the user; the command or the task then ends.
type Outcome = Result<(), Box<dyn std::error::Error>>;
