//! The operating system: processes, signals, addresses and private folders.

pub mod env;
pub mod net;
pub mod private_dir;
pub mod processes;
#[allow(unsafe_code)]
pub mod raw;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel has random numbers");
    bytes
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn host_name() -> String {
    nix::unistd::gethostname().map(slurm_vllm_plan::text::from_os).unwrap_or_default()
}

/// The path of this program, which a package upgrade may have replaced since it started.
pub fn own_path() -> Result<PathBuf> {
    let path = std::env::current_exe().context("cannot find this program's own path")?;
    Ok(path
        .to_str()
        .and_then(|path| path.strip_suffix(" (deleted)"))
        .map_or(path.clone(), PathBuf::from))
}

/// Raises the soft limit on open files as far as allowed, and returns it.
pub fn raise_open_files() -> u64 {
    let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) else {
        return u64::MAX;
    };
    let most = hard.min(1 << 20).max(soft);
    setrlimit(Resource::RLIMIT_NOFILE, most, hard).map_or(soft, |()| most)
}

/// A status as a shell reports it.
pub fn shell_status(status: ExitStatus) -> i32 {
    status.code().unwrap_or(128 + status.signal().unwrap_or(0))
}

/// Reads a regular file of at most `limit` bytes.
pub fn read_limited(path: &std::path::Path, limit: u64) -> std::io::Result<Vec<u8>> {
    let metadata = std::fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(std::io::Error::other("it is not a regular file"));
    }
    if metadata.len() > limit {
        return Err(std::io::Error::other(format!("it is larger than {} KiB", limit / 1024)));
    }
    std::fs::read(path)
}
