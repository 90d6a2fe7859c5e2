//! The SPANK plugin. It runs inside every `sbatch` and, as root, inside `slurmstepd`, so it only
//! collects the options, hands a job that has some to `slurm-vllm`, and sets variables.

mod client;
mod export_file;
mod given;
mod script_copy;
mod settings;
#[allow(unsafe_code)]
mod spank;
mod step;
mod task;
mod tripwire;

use settings::Settings;
use spank::{Context, Spank};

/// An error is the message for the user; the command or the task then ends.
type Outcome = Result<(), Box<dyn std::error::Error>>;

fn init(spank: &Spank) -> Outcome {
    match spank::context() {
        Context::Allocator | Context::Srun => {
            spank.register_options();
            client::init()
        }
        // As root, on every step: nothing here may fail, or read the job.
        Context::Node => {
            spank.register_options();
            Ok(())
        }
        Context::Other => Ok(()),
    }
}

fn init_post_opt(settings: &Settings) -> Outcome {
    match spank::context() {
        Context::Allocator | Context::Srun => client::options_parsed(settings),
        Context::Node | Context::Other => Ok(()),
    }
}

fn exit() -> Outcome {
    if spank::context() == Context::Allocator {
        client::exit();
    }
    Ok(())
}
