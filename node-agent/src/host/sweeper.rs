//! Takes a service's extra jobs out of the queue when its home has gone.
//!
//! They all have one name. A process beside the supervisor cancels them when that ends in any way.
//! For a home that is killed whole, a small job that waits for the home's end does the same.

use crate::host::os::env::{self, Environment};
use crate::host::os::raw;
use crate::host::slurm;
use anyhow::{Context, Result};
use nix::sys::signal::SigSet;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

/// The variable with the jobs' name. As an argument, a script's `pkill -f` could match it.
pub const JOBS: &str = "SLURM_VLLM_JOBS";
const PATIENCE: Duration = Duration::from_secs(600);

/// The name of the job that waits for the home's end.
pub fn job_name(jobs: &str) -> String {
    format!("{jobs}+end")
}

pub fn cancel(name: &str, filters: &[&str]) -> Result<()> {
    let own = [format!("--user={}", nix::unistd::getuid()), format!("--name={name}")];
    let args = [&["--quiet", &own[0], &own[1]], filters].concat();
    slurm::query("scancel", &args)?.answer().map(drop)
}

/// The process. It sweeps once this is dropped.
pub struct Sweeper(Child);

impl Sweeper {
    /// `environment` has [`JOBS`].
    pub fn start(environment: &Environment) -> Result<Self> {
        let mut command: Command =
            env::command(&["/proc/self/exe".into(), "sweep".into()], environment);
        command.arg0("slurm-sweeper").current_dir("/");
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        raw::start_in_new_session(&mut command);
        raw::start_without_other_files(&mut command);
        Ok(Self(command.spawn().context("cannot start a process")?))
    }

    pub fn sweep(mut self) {
        let _ = self.0.wait();
    }
}

/// Both the process and the job.
pub fn run() -> Result<i32> {
    SigSet::all().thread_block()?;
    let _ = nix::sys::prctl::set_name(c"slurm-sweeper");
    let jobs = env::get(JOBS).context("there are no jobs to cancel")?;
    let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
    slurm::retry(PATIENCE, |_| {}, || cancel(&jobs, &[]))?;
    cancel(&job_name(&jobs), &["--state=PENDING"]).map(|()| 0)
}
