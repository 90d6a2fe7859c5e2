//! Sizes a job and submits it, for the plugin or in its place. Both end by becoming the Slurm
//! command, so that Slurm's own checks and the site's filters see the final request.

mod for_plugin;
pub mod front_end;
mod program_copy;
pub mod pyxis_step;
pub mod rehearsal;
mod request;
mod sbatch;
mod script;
mod srun;
mod submission;

pub use for_plugin::Interrupted;
