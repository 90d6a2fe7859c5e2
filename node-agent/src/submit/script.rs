//! Reads a batch script, and leaves it so that sbatch can read it too.

use crate::host::os::{self, env};
use anyhow::{Result, bail};
use slurm_vllm_plan::command_line::CommandLine;
use slurm_vllm_plan::text;
use std::io::Seek;
use std::os::fd::AsFd;

/// Slurm's own ceiling on a script.
const MAX_SCRIPT: u64 = 512 << 20;

/// Whether an `#SBATCH` line has one of `words`.
pub fn has_directive(script: &str, words: &[&str]) -> bool {
    let directives = script.lines().filter_map(|line| line.strip_prefix("#SBATCH"));
    directives
        .flat_map(|line| line.split([' ', '\t', '=']))
        .any(|word| words.contains(&word.to_ascii_lowercase().as_str()))
}

/// The script's text. It is empty if there is no such file, which sbatch then reports.
pub fn read(line: &CommandLine, operands: &[String]) -> Result<String> {
    if let Some(wrapped) = line.typed.get("wrap") {
        return Ok(wrapped.clone());
    }
    let path = match operands.first() {
        Some(path) if path.contains('/') || env::path(path).exists() => env::path(path),
        Some(name) => env::which(name, env::get("PATH").as_deref()).unwrap_or_default(),
        None => {
            let _ = std::fs::File::from(std::io::stdin().as_fd().try_clone_to_owned()?).rewind();
            "/dev/stdin".into()
        }
    };
    match os::read_limited(&path, MAX_SCRIPT) {
        Ok(bytes) => Ok(text::from_bytes(&bytes)),
        Err(_) if path.exists() => bail!(
            "the script can be read only once from here, and sizing needs it twice; save it to a file, and submit that"
        ),
        Err(_) => Ok(String::new()),
    }
}
