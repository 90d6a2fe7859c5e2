//! `scontrol` and `squeue` inside a job that `slurm-vllm sbatch` has submitted.
//!
//! Scripts find their own folder in the `Command=` of their job. Slurm has the path of the job
//! file there, which is the script's behind a temporary folder, so that folder is left out.

use crate::host::os::{env, raw};
use crate::host::slurm;
use anyhow::{Context, Result};
use slurm_vllm_plan::{names, text};
use std::io::{BufRead, BufReader, IsTerminal, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};

pub fn run(name: &str, words: &[String]) -> Result<i32> {
    let mut command = Command::new(slurm::program(name)?);
    command.arg0(name).args(words.iter().map(|word| text::to_os(word)));
    // A site's wrapper may look for the next command of its name.
    let mut environment = env::current();
    env::remove_hooks(&mut environment);
    command.envs(environment.get("PATH").map(|path| ("PATH", text::to_os(path))));
    let mut out = std::io::stdout();
    let Some(prefix) = env::get(names::SCRIPT_PREFIX).filter(|_| !out.is_terminal()) else {
        return Err(command.exec()).with_context(|| format!("cannot run {name}"));
    };
    raw::start_tied_to_caller(command.stdout(Stdio::piped()));
    let mut child = command.spawn().with_context(|| format!("cannot run {name}"))?;
    let mut printed = BufReader::new(child.stdout.take().context("there is no pipe")?);
    let mut line = Vec::new();
    while printed.read_until(b'\n', &mut line)? > 0 {
        let shown =
            text::from_bytes(&std::mem::take(&mut line)).replace(&format!("{prefix}/"), "/");
        // Its reader may want only a part, as `grep -q` does. That must not fail the command.
        if out.write_all(&text::to_bytes(&shown)).and_then(|()| out.flush()).is_err() {
            return Ok(0);
        }
    }
    let status = child.wait()?;
    Ok(status.code().unwrap_or_else(|| raw::die_of(status.signal().unwrap_or(libc::SIGKILL))))
}
