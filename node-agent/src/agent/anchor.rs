//! Stands in for the agent in its step, where Slurm would signal all of the step's processes.
//!
//! `scancel --signal` and `--signal=TERM@60` go to every step but the batch script's, so a plain
//! vLLM in the script does not get them. `proctrack/cgroup` sends them to a step's task alone.
//! The other trackers send them to all of its descendants, so there the agent must not be one. It
//! is tied to the task by a pipe, and ends everything when that closes.

use crate::host::os::raw;
use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::Pid;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

const NAME: &str = "slurm-anchor";
/// Tells an agent that its standard input is the pipe, on which each byte stands for a TERM.
pub const ANCHORED: &str = "SLURM_VLLM_ANCHORED";

pub fn run() -> Result<i32> {
    SigSet::all().thread_block()?;
    super::rename(NAME, "anchor")?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0(super::NAME).arg("agent").env(ANCHORED, "1");
    raw::start_detached(
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()),
    );
    let mut starter = command.spawn().context("cannot start the agent")?;
    let (mut lifeline, mut errors) =
        starter.stdin.take().zip(starter.stderr.take()).context("no pipes")?;
    // Left unreaped, the starter keeps the group's id from being used again.
    let group = Pid::from_raw(starter.id() as i32);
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
    let has_ended_well =
        starter.stdout.is_some_and(|mut output| output.read_exact(&mut [0]).is_ok());
    Ok((!has_ended_well).into())
}
