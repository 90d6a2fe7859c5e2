//! The `slurm-vllm` program, in layers. Each imports only from the rows below it:
//!
//! ```text
//! cli                     arguments, and the reporting commands
//! submit, wrapper         sizing and submitting; the script's parent
//! service, agent          the supervisor, which runs control's actions; one node
//! invocation, channel     a caught call as data; the connections between our processes
//! host                    Slurm's commands, processes, network, files, site settings
//! ```

mod agent;
// Public for the benchmark that stands in for hundreds of agents.
pub mod channel;
pub mod cli;
mod host;
mod invocation;
mod service;
mod submit;
mod wrapper;
