//! The script of an extra job. It only holds the allocation, in which the home starts its agents.

use crate::channel::{self, Keys, Secret, lifeline};
use crate::host::os::env;
use crate::host::{slurm, sweeper};
use anyhow::{Context, Result};
use nix::sys::signal::SigSet;
use slurm_vllm_control::scaling::NO_HOME;

pub fn run() -> Result<i32> {
    // Its end would kill the replicas, which use Slurm's notice to finish their requests.
    SigSet::all().thread_block()?;
    super::rename("slurm-job", "extra")?;
    let given = env::get(lifeline::TICKET).zip(env::get(sweeper::JOBS)).zip(slurm::own_job());
    let ((ticket, jobs), job) = given.context("an extra job is submitted by its service alone")?;
    let (keys, addresses) =
        (Keys::new(&Secret::from_text(ticket)), channel::supervisor_addresses());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    if runtime.block_on(lifeline::hold(&keys, &addresses, job)) {
        return Ok(0);
    }
    // The home's own sweeper may have been lost with it.
    let _ = sweeper::cancel(&jobs, &["--state=PENDING"]);
    Ok(NO_HOME)
}
