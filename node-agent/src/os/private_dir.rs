//! A folder that only its user can enter, removed when the last process that holds it lets go.

use anyhow::{Context, Result, ensure};
use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

/// A new name inside `parent`. It is short, for Unix sockets, and has no "vllm" for `pkill -f`.
pub fn fresh_name(parent: &Path) -> PathBuf {
    parent.join(format!("slurm-{}", super::hex(&super::random::<6>())))
}

pub struct PrivateDir {
    path: PathBuf,
    lock: File,
}

impl PrivateDir {
    /// Agents on nodes that share the parent folder open the same one.
    pub fn open(path: &Path) -> Result<Self> {
        let made = DirBuilder::new().mode(0o700).create(path);
        let metadata = path.symlink_metadata().or_else(|error| made.and(Err(error)));
        let metadata = metadata.with_context(|| format!("cannot create {}", path.display()))?;
        ensure!(
            metadata.is_dir()
                && metadata.uid() == nix::unistd::getuid().as_raw()
                && metadata.mode() & 0o077 == 0,
            "{} exists and is not a private folder of this user",
            path.display()
        );
        let lock = File::open(path)?;
        let _ = lock.lock_shared();
        Ok(Self { path: path.into(), lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for PrivateDir {
    fn drop(&mut self) {
        let _ = self.lock.unlock();
        if !matches!(self.lock.try_lock(), Err(std::fs::TryLockError::WouldBlock)) {
            let _ = std::fs::remove_dir_all(&self.path);
        }
    }
}
