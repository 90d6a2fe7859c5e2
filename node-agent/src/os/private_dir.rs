//! A folder that only its user can enter, removed when the last process that holds it lets go.

use anyhow::{Context, Result, ensure};
use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

/// A new name inside `parent`. It is short, for Unix sockets, and has no "vllm" for `pkill -f`.
pub fn fresh_name(parent: &Path) -> PathBuf {
    parent.join(format!("slurm-{}", super::hex(&super::random::<6>())))
}

const MARK: &str = ".held-on-";

fn own_mark() -> String {
    format!("{MARK}{}", super::host_name())
}

/// Removes this user's folders in `parent` that killed processes have left on this node. One that
/// another node has marked too is kept, since a lock may not reach across shared storage.
pub fn sweep(parent: &Path) {
    for entry in std::fs::read_dir(parent).into_iter().flatten().flatten() {
        let is_ours = |folder: std::fs::Metadata| {
            folder.is_dir() && folder.uid() == nix::unistd::getuid().as_raw()
        };
        if !entry.file_name().to_string_lossy().starts_with("slurm-")
            || !entry.metadata().is_ok_and(is_ours)
        {
            continue;
        }
        let names = std::fs::read_dir(entry.path()).into_iter().flatten().flatten();
        let marks = names
            .map(|name| name.file_name().to_string_lossy().into_owned())
            .filter(|name| name.starts_with(MARK));
        if marks.eq([own_mark()])
            && File::open(entry.path()).is_ok_and(|folder| folder.try_lock().is_ok())
        {
            let _ = std::fs::remove_dir_all(entry.path());
        }
    }
}

/// Makes a folder that only this user can enter, or checks that the one there is such.
pub fn make(path: &Path) -> Result<()> {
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
    Ok(())
}

pub struct PrivateDir {
    path: PathBuf,
    lock: File,
}

impl PrivateDir {
    /// Agents on nodes that share the parent folder open the same one.
    pub fn open(path: &Path) -> Result<Self> {
        make(path)?;
        let lock = File::open(path)?;
        let _ = lock.lock_shared();
        Ok(Self { path: path.into(), lock })
    }

    /// For a holder that Slurm may kill outright: lets a later [`sweep`] on this node tell that
    /// the folder, once nobody has it locked, has been abandoned.
    pub fn marked(self) -> Self {
        let _ = std::fs::create_dir(self.path.join(own_mark()));
        self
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_takes_only_what_an_agent_of_this_node_has_abandoned() {
        let parent = tempfile::tempdir().unwrap();
        let folder = |name: &str, marks: &[&str]| {
            let path = parent.path().join(name);
            std::fs::create_dir(&path).unwrap();
            marks.iter().for_each(|mark| std::fs::create_dir(path.join(mark)).unwrap());
            path
        };
        let abandoned = folder("slurm-1", &[&own_mark()]);
        let kept = [
            folder("slurm-2", &[]),
            folder("slurm-3", &[&own_mark(), ".held-on-other"]),
            folder("data", &[&own_mark()]),
        ];
        let held = PrivateDir::open(&fresh_name(parent.path())).unwrap().marked();
        sweep(parent.path());
        assert!(!abandoned.exists());
        assert!(held.path().exists() && kept.iter().all(|path| path.exists()));
    }
}
