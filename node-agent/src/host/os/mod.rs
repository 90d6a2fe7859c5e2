//! The operating system: processes, signals, addresses and private folders.

pub mod blocked;
pub mod cleaner;
pub mod env;
pub mod mounts;
pub mod net;
pub mod place;
pub mod private_dir;
pub mod processes;
#[allow(unsafe_code)]
pub mod raw;
pub mod sockets;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use std::fs::{File, OpenOptions, Permissions};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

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

/// Raises the soft limits on processes and open files as far as allowed, and returns the second.
/// A job inherits them from the login node, where they are low.
pub fn raise_limits() -> u64 {
    let raise = |resource, ceiling: u64| {
        let Ok((soft, hard)) = getrlimit(resource) else {
            return u64::MAX;
        };
        let most = hard.min(ceiling).max(soft);
        setrlimit(resource, most, hard).map_or(soft, |()| most)
    };
    raise(Resource::RLIMIT_NPROC, u64::MAX);
    raise(Resource::RLIMIT_NOFILE, 1 << 20)
}

/// Opens a file with exactly `mode`, which no one else can have opened before it had that.
pub fn open_with_mode(options: &mut OpenOptions, path: &Path, mode: u32) -> std::io::Result<File> {
    let file = options.mode(0o600).open(path)?;
    // Some file systems have no modes.
    let _ = file.set_permissions(Permissions::from_mode(mode));
    Ok(file)
}

/// Readers see the old file or the new one, never a part. With no `mode`, the umask decides.
pub fn replace_file(path: &Path, bytes: &[u8], mode: Option<u32>) -> std::io::Result<()> {
    let draft = path.with_extension(format!("new-{}", hex(&random::<4>())));
    std::fs::create_dir_all(path.parent().unwrap_or(path))?;
    let mut options = OpenOptions::new();
    options.write(true).create_new(true);
    let mut file = match mode {
        Some(mode) => open_with_mode(&mut options, &draft, mode)?,
        None => options.open(&draft)?,
    };
    let written = file.write_all(bytes);
    // Until it is closed it cannot be run, and other hosts may see only a part of it.
    drop(file);
    let written = written.and_then(|()| std::fs::rename(&draft, path));
    written.inspect_err(|_| drop(std::fs::remove_file(&draft)))
}

/// Reads a regular file of at most `limit` bytes.
pub fn read_limited(path: &Path, limit: u64) -> std::io::Result<Vec<u8>> {
    let metadata = std::fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(std::io::Error::other("it is not a regular file"));
    }
    if metadata.len() > limit {
        return Err(std::io::Error::other(format!("it is larger than {} KiB", limit / 1024)));
    }
    std::fs::read(path)
}
