//! What a service's name keeps from one job to the next: its key, its port and its jobs' ids.

use crate::host::os;
use crate::host::record::{self, PRIVATE};
use anyhow::{Context, Result};
use slurm_vllm_plan::text;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

/// So many of a name's latest jobs can be found by it.
const KEPT_JOBS: usize = 8;
const MAX_BYTES: u64 = 4096;

/// With an ending, since `..` is a name too.
fn folder(name: &str) -> Result<PathBuf> {
    let state = record::state_home().context("neither HOME nor XDG_STATE_HOME is set")?;
    Ok(state.join(format!("services/{name}.d")))
}

fn read(name: &str, file: &str) -> Option<String> {
    let bytes = os::read_limited(&folder(name).ok()?.join(file), MAX_BYTES).ok()?;
    let text = text::from_bytes(&bytes);
    Some(text.trim_start_matches('\u{feff}').trim().to_owned()).filter(|text| !text.is_empty())
}

fn write(name: &str, file: &str, content: &str) -> Result<()> {
    let folder = folder(name)?;
    std::fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&folder)
        .and_then(|()| os::replace_file(&folder.join(file), content.as_bytes(), Some(PRIVATE)))
        .with_context(|| format!("cannot write in {}", folder.display()))
}

pub fn key(name: &str) -> Option<String> {
    read(name, "key")
}

pub fn keep_key(name: &str, key: &str) -> Result<()> {
    write(name, "key", key)
}

pub fn port(name: &str) -> Option<u16> {
    read(name, "port")?.parse().ok()
}

pub fn keep_port(name: &str, port: u16) -> Result<()> {
    write(name, "port", &port.to_string())
}

/// The jobs that have had a service of this name, the latest first.
pub fn jobs(name: &str) -> Vec<u32> {
    let entries = folder(name).into_iter().flat_map(std::fs::read_dir).flatten().flatten();
    let job = |entry: std::fs::DirEntry| {
        let id = entry.file_name().to_str()?.strip_prefix("job-")?.parse().ok()?;
        Some((entry.metadata().ok()?.modified().ok()?, id))
    };
    let mut jobs = Vec::from_iter(entries.filter_map(job));
    jobs.sort();
    jobs.into_iter().rev().map(|(_, id)| id).collect()
}

pub fn add_job(name: &str, job: u32) -> Result<()> {
    write(name, &format!("job-{job}"), "")?;
    for old in jobs(name).into_iter().skip(KEPT_JOBS) {
        let _ = std::fs::remove_file(folder(name)?.join(format!("job-{old}")));
    }
    Ok(())
}
