//! Where state files lie, and how they are read and written.

use crate::host::os::{self, env};
use crate::host::slurm;
use anyhow::{Context, Result};
use slurm_vllm_control::record::Record;
use slurm_vllm_plan::names;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

/// Logs and state may hold prompts, so they are the user's alone unless `log-mode` says otherwise.
pub const PRIVATE: u32 = 0o600;
/// The extension of the copy that other users may read, as far as the umask lets them.
const PUBLIC: &str = "url";
const MAX_BYTES: u64 = 16 << 20;
/// Links of jobs older than this are dropped from the user's index.
pub const INDEX_AGE: Duration = Duration::from_secs(60 * 86_400);

pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

/// The time since 1970 by a clock that is never set.
pub fn steady_now() -> Duration {
    static FIRST: LazyLock<(Duration, Instant)> =
        LazyLock::new(|| (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), Instant::now()));
    FIRST.0 + FIRST.1.elapsed()
}

pub fn state_home() -> Option<PathBuf> {
    let state = env::get("XDG_STATE_HOME").or_else(|| Some(env::get("HOME")? + "/.local/state"))?;
    Some(env::path(&state).join("slurm-vllm"))
}

/// The links from job ids to log folders, through which a login node finds any of them.
fn index() -> Option<PathBuf> {
    Some(state_home()?.join("jobs"))
}

/// A link's name is the job's id, an array's own id and the task's number, and a random part.
pub fn add_to_index(record: &Record, folder: &Path) {
    let make = |index: &PathBuf| {
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(index).is_ok()
    };
    let Some(index) = index().filter(make) else {
        return;
    };
    let task = record.array_task.as_ref().map_or(String::new(), |task| format!("{task}."));
    let name = format!("{}.{task}{}", record.job, os::hex(&os::random::<4>()));
    let _ = std::os::unix::fs::symlink(folder, index.join(name));
    for entry in std::fs::read_dir(&index).into_iter().flatten().flatten() {
        let age = entry
            .metadata()
            .and_then(|link| link.modified())
            .ok()
            .and_then(|made| made.elapsed().ok());
        if age.is_some_and(|age| age > INDEX_AGE) {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}

/// The job ids of the tasks that `id` names, as `123` or `123_4`, which Slurm may have forgotten.
pub fn indexed_tasks(id: &str) -> Vec<u32> {
    let links = index().into_iter().flat_map(std::fs::read_dir).flatten().flatten();
    let job_of = |link: std::fs::DirEntry| {
        let name = link.file_name().into_string().ok()?;
        let [job, task, _] = name.split('.').collect::<Vec<_>>()[..] else { return None };
        (task == id || task.split('_').next() == Some(id)).then(|| job.parse().ok())?
    };
    links.filter_map(job_of).collect()
}

/// The files in `folder` whose names start with the job's id.
fn files_of(job: u32, folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter(move |entry| entry.file_name().to_string_lossy().starts_with(&format!("{job}.")))
        .map(|entry| entry.path())
}

/// The folders that may hold a job's records.
pub fn folders(job: u32, shown: Option<&slurm::Job>) -> Vec<PathBuf> {
    let own = env::get(names::LOG_DIR)
        .filter(|_| slurm::own_job() == Some(job))
        .map(|path| env::path(&path));
    let indexed = index().into_iter().flat_map(|index| files_of(job, &index));
    let defaults = shown
        .map(slurm::Job::default_log_dir)
        .into_iter()
        .chain([format!("slurm-{job}.vllm").into()]);
    let mut folders: Vec<PathBuf> = own
        .into_iter()
        .chain(indexed)
        .chain(defaults)
        .filter_map(|folder| folder.canonicalize().ok())
        .collect();
    folders.sort();
    folders.dedup();
    folders
}

pub fn paths(job: u32, folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    files_of(job, folder)
        .filter(|path| path.extension().is_some_and(|extension| extension == "json"))
}

/// How much of a state file this user may read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Whole,
    /// Only what [`Record::public`] keeps.
    Public,
}

pub fn read(path: &Path) -> Result<Record> {
    read_with_access(path).map(|(record, _)| record)
}

pub fn read_with_access(path: &Path) -> Result<(Record, Access)> {
    let (bytes, access) = match os::read_limited(path, MAX_BYTES) {
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
            (os::read_limited(&path.with_extension(PUBLIC), MAX_BYTES), Access::Public)
        }
        bytes => (bytes, Access::Whole),
    };
    let read = || anyhow::Ok((Record::parse(&bytes?)?, access));
    read().with_context(|| format!("cannot read {}", path.display()))
}

pub fn path(record: &Record, folder: &Path) -> PathBuf {
    folder.join(format!("{}.{}.json", record.job, record.name))
}

pub fn write(record: &Record, folder: &Path, mode: u32) -> std::io::Result<()> {
    let path = path(record, folder);
    let public = serde_json::to_vec_pretty(&record.public())?;
    os::replace_file(&path.with_extension(PUBLIC), &public, None)?;
    os::replace_file(&path, &serde_json::to_vec_pretty(record)?, Some(mode))
}

/// The folder that the `log-dir` option names, with `~` and Slurm's patterns filled in.
pub fn log_dir(option: &str) -> PathBuf {
    let home = os::env::get("HOME")
        .zip(option.strip_prefix("~/"))
        .map(|(home, rest)| format!("{home}/{rest}"));
    let path = os::env::path(&slurm::expand(home.as_deref().unwrap_or(option)));
    std::path::absolute(&path).unwrap_or(path)
}
