//! Receives files that exist only on the script's node, at the same paths, and removes them after.
//! Nothing that is already here is ever changed.

use crate::os::{self, env};
use crate::wire::StagedFile;
use anyhow::{Context, Result, bail, ensure};
use nix::sys::statvfs::statvfs;
use sha2::{Digest, Sha256};
use std::collections::HashMap;
use std::fs::{DirBuilder, File, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

/// Copies leave one part in this many of a disk's free space.
const KEPT_FREE: u64 = 10;
const MAX_DIGESTED: u64 = 256 * 1024;

/// The checksum of a small file.
pub fn digest(path: &Path) -> Option<String> {
    os::read_limited(path, MAX_DIGESTED).ok().map(|bytes| os::hex(&Sha256::digest(bytes)))
}

/// A model on storage that this node has not mounted must not fill the disk below the mount point.
fn check_room<'a>(files: impl Iterator<Item = &'a StagedFile>) -> Result<()> {
    let mut needed: HashMap<u64, u64> = HashMap::new();
    for file in files {
        let path = env::path(&file.path);
        let folder = path.parent().unwrap_or(&path);
        let (Ok(metadata), Ok(disk)) = (folder.metadata(), statvfs(folder)) else { continue };
        let total = needed.entry(metadata.dev()).or_default();
        *total = total.saturating_add(file.size);
        let free = disk.blocks_available().saturating_mul(disk.fragment_size());
        ensure!(
            *total <= free - free / KEPT_FREE,
            "{} is missing here, and a copy needs over {} MB where {} MB are free; put it on storage that every node has mounted",
            file.path,
            *total / 1_000_000,
            free / 1_000_000
        );
    }
    Ok(())
}

pub struct Staging {
    files: Vec<StagedFile>,
    /// What this agent made, oldest first.
    made: Mutex<Vec<PathBuf>>,
}

impl Staging {
    pub fn new(files: Vec<StagedFile>) -> Self {
        Self { files, made: Mutex::default() }
    }

    /// Makes the folders, and returns the positions of the files that have to be sent.
    pub fn prepare(&self, folders: &[String]) -> Result<Vec<usize>> {
        let advice = |path: &str| {
            format!(
                "{path} exists on the script's node but cannot be made here; use a folder on shared storage"
            )
        };
        for folder in folders {
            self.make_folder(&env::path(folder)).with_context(|| advice(folder))?;
        }
        let mut missing = Vec::new();
        for (position, file) in self.files.iter().enumerate() {
            let path = env::path(&file.path);
            match File::open(&path).and_then(|file| file.metadata()) {
                Ok(here)
                    if here.len() == file.size
                        && (file.digest.is_none() || digest(&path) == file.digest) => {}
                Ok(_) => bail!(
                    "{} differs from the file on the script's node; remove it here, or use a path of this job's own",
                    file.path
                ),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    self.make_folder(path.parent().unwrap_or(&path))
                        .with_context(|| advice(&file.path))?;
                    missing.push(position);
                }
                Err(error) => bail!(
                    "cannot read {}: {error}; check its permissions and its file system on this node",
                    file.path
                ),
            }
        }
        check_room(missing.iter().map(|position| &self.files[*position]))?;
        Ok(missing)
    }

    fn remember(&self, path: &Path) {
        self.made.lock().unwrap_or_else(PoisonError::into_inner).push(path.into());
    }

    fn make_folder(&self, folder: &Path) -> io::Result<()> {
        let absent: Vec<&Path> = folder.ancestors().take_while(|folder| !folder.exists()).collect();
        for folder in absent.into_iter().rev() {
            match DirBuilder::new().mode(0o700).create(folder) {
                Ok(()) => self.remember(folder),
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Opens a missing file for writing, with the number of bytes to expect. There is no file if
    /// it has turned up meanwhile, as on shared storage that was slow to show it.
    pub fn create(&self, position: usize) -> io::Result<(Option<File>, u64)> {
        let file = self.files.get(position).ok_or(io::ErrorKind::InvalidInput)?;
        let path = env::path(&file.path);
        match OpenOptions::new().write(true).create_new(true).mode(file.mode & 0o700).open(&path) {
            Ok(created) => {
                self.remember(&path);
                Ok((Some(created), file.size))
            }
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok((None, file.size)),
            Err(error) => Err(error),
        }
    }

    /// A folder into which something else has been written stays.
    pub fn clear(&self) {
        for path in self.made.lock().unwrap_or_else(PoisonError::into_inner).drain(..).rev() {
            let _ = std::fs::remove_file(&path).or_else(|_| std::fs::remove_dir(&path));
        }
    }
}
