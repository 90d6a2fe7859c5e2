//! Stands in for the agent in its step, where Slurm would signal all of the step's processes.
//!
//! `scancel --signal` and `--signal=TERM@60` go to every step but the batch script's, so a plain
//! vLLM in the script does not get them. `proctrack/cgroup` sends them to a step's task alone.
//! The other trackers send them to all of its descendants, so there the agent must not be one. It
//! is tied to the task by a pipe, and ends everything when that closes.

use crate::host::log;
use crate::host::os::raw::{self, Side};
use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout};
use std::fs::File;
use std::io::{Read, Write, pipe};

const NAME: &str = "slurm-anchor";

pub fn run() -> Result<i32> {
    SigSet::all().thread_block()?;
    // Each byte on the lifeline stands for a TERM.
    let (agents_lifeline, mut lifeline) = pipe()?;
    let ((mut output, agents_output), (mut errors, agents_errors)) = (pipe()?, pipe()?);
    let Side::Caller(group) = raw::fork_detached().context("cannot start the agent")? else {
        drop((lifeline, output, errors));
        // The step's own streams are left to the anchor, so that they close with it.
        dup2_stdin(File::open("/dev/null")?)?;
        dup2_stdout(agents_output)?;
        dup2_stderr(agents_errors)?;
        log::set_role("agent");
        return super::run_with(Some(agents_lifeline));
    };
    drop((agents_lifeline, agents_output, agents_errors));
    super::rename(NAME, "anchor")?;
    std::thread::spawn(move || {
        let heard = Signal::SIGTSTP | Signal::SIGCONT | Signal::SIGTERM;
        while let Ok(signal) = heard.wait() {
            let _ = match signal {
                // Slurm suspends a job with TSTP and then STOP, which cannot be passed on.
                Signal::SIGTSTP => killpg(group, Signal::SIGSTOP),
                Signal::SIGCONT => killpg(group, Signal::SIGCONT),
                _ => lifeline.write_all(b"T").or(Ok(())),
            };
        }
    });
    std::io::copy(&mut errors, &mut std::io::stderr())?;
    // Its status goes to no one, so an agent that ends in good order says so.
    Ok(output.read_exact(&mut [0]).is_err().into())
}
