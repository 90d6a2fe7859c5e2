//! A service's state file, which `status`, `url`, `logs` and `stop` read from any host.

use crate::os::{self, env};
use crate::slurm;
use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use slurm_vllm_plan::ending::Outcome;
use slurm_vllm_plan::names;
use slurm_vllm_plan::values::{Backend, Layout};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

pub const FORMAT: u32 = 1;
/// A live supervisor writes at least this often.
pub const REFRESH: Duration = Duration::from_secs(10);
/// Logs and state may hold prompts, so they are the user's alone unless `log-mode` says otherwise.
pub const PRIVATE: u32 = 0o600;
/// The ending of the part of a state file that colleagues may read, as far as the umask lets them.
const PUBLIC: &str = "url";
const MAX_BYTES: u64 = 16 << 20;
/// Links of jobs older than this are dropped from the user's index.
const INDEX_AGE: Duration = Duration::from_secs(60 * 86_400);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Condition {
    #[default]
    Starting,
    Serving,
    /// It has been put to sleep or paused, and waits to be woken.
    Sleeping,
    Restarting,
    Stopping,
    Stopped,
    Failed,
    /// Its supervisor was killed, or cannot write. Never written, only reported.
    Lost,
}

impl Condition {
    pub fn is_over(self) -> bool {
        matches!(self, Self::Stopped | Self::Failed | Self::Lost)
    }
}

impl std::fmt::Display for Condition {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub format: u32,
    pub job: u32,
    pub name: String,
    pub model: Option<String>,
    pub state: Condition,
    /// The OpenAI base URL; for a Unix socket, `unix:PATH`; for Ray alone, its address.
    pub url: Option<String>,
    pub needs_key: bool,
    pub key_file: Option<String>,
    /// Where the supervisor runs: its Slurm node, if it is on one, and its host.
    pub node: Option<String>,
    pub host: String,
    /// Seconds since 1970.
    pub started: u64,
    pub updated: u64,
    pub seconds_to_ready: Option<f64>,
    pub layout: Option<Layout>,
    pub backend: Option<Backend>,
    pub tp: u32,
    pub pp: u32,
    pub failure: Option<String>,
    pub ranks: Vec<Rank>,
    /// All that the job has on the nodes that this service looked at.
    pub job_gpus: Vec<NodeGpus>,
    /// `123_4`, in a task of an array.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub array_task: Option<String>,
    /// How often the job had been requeued; nothing before the first time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requeues: Option<u32>,
    /// The script's own step that started it, and its port, for the batch script's wrapper.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Outcome>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeGpus {
    pub node: String,
    pub gpus: Vec<String>,
}

/// One instance.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rank {
    pub rank: usize,
    pub state: Condition,
    pub progress: Option<String>,
    pub nodes: Vec<Place>,
    pub seed: Option<u64>,
    pub restarts: u32,
    pub requests: u64,
    pub prompt_tokens: u64,
    pub generated_tokens: u64,
    pub tokens_per_second: f64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Place {
    pub node: String,
    pub gpus: Vec<String>,
    /// File names in the log folder.
    pub logs: Vec<String>,
}

pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

/// The links from job ids to log folders, through which a login node finds any of them.
fn index() -> Option<PathBuf> {
    let state = env::get("XDG_STATE_HOME").or_else(|| Some(env::get("HOME")? + "/.local/state"))?;
    Some(env::path(&state).join("slurm-vllm/jobs"))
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

impl Record {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = || match os::read_limited(path, MAX_BYTES) {
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                os::read_limited(&path.with_extension(PUBLIC), MAX_BYTES)
            }
            bytes => bytes,
        };
        let read = || Self::parse(&bytes()?);
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let value: serde_json::Value = serde_json::from_slice(bytes)?;
        match value["format"].as_u64() {
            Some(format) if format == u64::from(FORMAT) => Ok(serde_json::from_value(value)?),
            Some(format) => bail!(
                "it has format {format}, and this release reads {FORMAT}; use a newer slurm-vllm"
            ),
            None => bail!("it is not a state file of slurm-vllm"),
        }
    }

    pub fn path(&self, folder: &Path) -> PathBuf {
        folder.join(format!("{}.{}.json", self.job, self.name))
    }

    pub fn write(&self, folder: &Path, mode: u32) -> std::io::Result<()> {
        let path = self.path(folder);
        os::replace_file(
            &path.with_extension(PUBLIC),
            &serde_json::to_vec_pretty(&self.public())?,
            None,
        )?;
        os::replace_file(&path, &serde_json::to_vec_pretty(self)?, Some(mode))
    }

    /// What a client needs, and would learn from the service itself.
    fn public(&self) -> Self {
        let Self {
            format,
            job,
            name,
            model,
            state,
            url,
            needs_key,
            node,
            host,
            started,
            updated,
            array_task,
            requeues,
            ..
        } = self.clone();
        Self {
            format,
            job,
            name,
            model,
            state,
            url,
            needs_key,
            node,
            host,
            started,
            updated,
            array_task,
            requeues,
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_is_read_whole() {
        let stored = include_str!("../tests/state-format-1.json");
        let record = Record::parse(stored.as_bytes()).unwrap();
        let written = serde_json::to_value(&record).unwrap();
        assert_eq!(written, serde_json::from_str::<serde_json::Value>(stored).unwrap());
    }

    #[test]
    fn a_later_format_is_refused_by_name() {
        let error = Record::parse(br#"{"format": 2, "ranks": 5}"#).unwrap_err();
        assert!(error.to_string().contains("format 2"));
    }
}
