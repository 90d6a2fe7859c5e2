//! Keeps compile caches warm between jobs, without two writers ever sharing a folder.
//!
//! A key's last good generation is one archive, replaced by a rename. That needs no lock, is
//! atomic on NFS too, and costs shared storage one file instead of thousands.

mod archive;
mod bytecode;

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use bytecode::{needs_bytecode, trim};

const GENERATION: &str = ".generation";
const PARTIAL: &str = ".partial";
/// In a writer's folder: the digest of what it was seeded with.
const SEEDED: &str = ".slurm-vllm-seeded";
/// A partial archive that has not grown for this long has lost its writer.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);
const SEED_ATTEMPTS: usize = 3;

/// A folder that other nodes and jobs of the same user may use at the same time.
#[derive(Clone, Debug)]
pub struct Store {
    pub root: PathBuf,
    pub max_bytes: u64,
}

impl Store {
    /// Fills `own`, a writer's private folder, from the last good generation of `key`, and returns
    /// the bytes copied: 0 if there is none. A damaged generation is an error and copies nothing.
    pub fn seed(&self, key: &str, own: &Path) -> io::Result<u64> {
        create_private(own)?;
        let path = self.generation(key)?;
        for _ in 1..SEED_ATTEMPTS {
            match seed_from(&path, own) {
                // On NFS, a file that another node replaces is gone for its readers too.
                Err(error) if error.kind() == ErrorKind::StaleNetworkFileHandle => {}
                result => return result,
            }
        }
        seed_from(&path, own)
    }

    /// Makes `own` the last good generation of `key`, unless it is empty, unchanged or over the
    /// bound, and says whether it did. Then brings the store back within its bound.
    pub fn publish(&self, key: &str, own: &Path) -> io::Result<bool> {
        let path = self.generation(key)?;
        create_private(&self.root)?;
        let content = archive::summarize(own)?;
        let current = open_trusted(&path).and_then(|mut file| archive::digest(&mut file));
        // A writer that added nothing must not undo what another has published since its seed.
        let unchanged = current.is_ok_and(|current| {
            current == content.digest
                || fs::read(own.join(SEEDED)).is_ok_and(|seed| seed == content.digest.as_bytes())
        });
        let publishes = !unchanged && content.files > 0 && content.bytes <= self.max_bytes;
        if publishes {
            let mut partial = tempfile::Builder::new().suffix(PARTIAL).tempfile_in(&self.root)?;
            archive::pack(own, partial.as_file_mut())?;
            partial.as_file().sync_all()?;
            partial.persist(&path)?;
        }
        self.evict(&path);
        Ok(publishes)
    }

    fn generation(&self, key: &str) -> io::Result<PathBuf> {
        if key.is_empty() || key.contains('/') {
            let message = format!("the cache key {key:?} is not a file name");
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(self.root.join(format!("{key}{GENERATION}")))
    }

    /// Others may be removing the same files, so failures are ignored.
    fn evict(&self, spare: &Path) {
        let mut generations = Vec::new();
        for entry in fs::read_dir(&self.root).into_iter().flatten().flatten() {
            let Ok((used, bytes)) = entry.metadata().and_then(|m| Ok((m.modified()?, m.len())))
            else {
                continue;
            };
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.ends_with(GENERATION) {
                generations.push((entry.path() == spare, used, bytes, entry.path()));
            } else if name.ends_with(PARTIAL) && used.elapsed().is_ok_and(|t| t > ABANDONED_AFTER) {
                let _ = fs::remove_file(entry.path());
            }
        }
        generations.sort();
        let oldest_first = generations.into_iter().map(|(_, _, bytes, path)| (path, bytes));
        remove_until_within(oldest_first.collect(), self.max_bytes);
    }
}

/// A short, stable file name for these parts in this order.
pub fn key(parts: &[&str]) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part.as_bytes());
    }
    hasher.finalize().to_hex()[..24].to_owned()
}

fn seed_from(path: &Path, own: &Path) -> io::Result<u64> {
    let mut file = match open_trusted(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(0),
        opened => opened?,
    };
    // The time of last change doubles as the time of last use, since many mounts keep no other.
    let now = nix::sys::time::TimeSpec::UTIME_NOW;
    let _ = nix::sys::stat::futimens(&file, &now, &now);

    let staging = tempfile::Builder::new().prefix(SEEDED).tempdir_in(own)?;
    let (digest, bytes) = archive::unpack(&mut file, staging.path(), own).inspect_err(|error| {
        // Its digest may be intact, and would make every later writer think it up to date.
        if error.kind() == ErrorKind::InvalidData {
            let _ = fs::remove_file(path);
        }
    })?;
    for entry in fs::read_dir(staging.path())? {
        let entry = entry?;
        let target = own.join(entry.file_name());
        let _ = fs::remove_dir_all(&target);
        fs::rename(entry.path(), target)?;
    }
    fs::write(own.join(SEEDED), digest.as_bytes())?;
    Ok(bytes)
}

/// vLLM runs the code in its cache, so only this user may have written it.
fn open_trusted(path: &Path) -> io::Result<File> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    if metadata.uid() != nix::unistd::geteuid().as_raw() || metadata.mode() & 0o022 != 0 {
        let message = format!("others can write {}; remove it", path.display());
        return Err(io::Error::new(ErrorKind::PermissionDenied, message));
    }
    Ok(file)
}

fn create_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Removes files from the front of the list until the rest fit.
fn remove_until_within(files: Vec<(PathBuf, u64)>, max_bytes: u64) {
    let mut total: u64 = files.iter().map(|(_, bytes)| bytes).sum();
    for (path, bytes) in files {
        if total <= max_bytes {
            break;
        }
        let _ = fs::remove_file(path);
        total -= bytes;
    }
}
