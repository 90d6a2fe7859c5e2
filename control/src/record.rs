//! A service's state file, which `status`, `url`, `logs` and `stop` read from any host.

use crate::ending::Outcome;
use crate::feed::Progress;
use serde::{Deserialize, Serialize};
use slurm_vllm_plan::values::{Backend, Layout, Range};
use std::time::Duration;

pub const FORMAT: u32 = 1;
/// Stands for the job of a service whose home is outside any. Slurm gives no job this id.
pub const NO_JOB: u32 = 0;
/// A live supervisor writes at least this often.
pub const REFRESH: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Condition {
    #[default]
    Starting,
    Serving,
    /// It has been put to sleep or paused, and waits to be woken.
    Sleeping,
    /// It takes requests, which wait for a replica to be started.
    Standby,
    Restarting,
    /// One of its nodes has gone silent, and is being waited for.
    Unreachable,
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
    /// Whether it is `run-batch` or an `LLM`, which have no URL.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub offline: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batch: Option<Progress>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scaling: Option<Scaling>,
}

/// Of a service with a range of instances.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Scaling {
    pub range: Range,
    /// The instances in the script's own job.
    pub at_home: u32,
    pub wanted: u32,
    pub decision: Option<Decision>,
    /// Of the home and of every extra job so far.
    pub gpu_hours: f64,
    /// With the last few that have ended.
    pub jobs: Vec<ExtraJob>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    /// Seconds since 1970.
    pub at: u64,
    pub words: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ExtraJob {
    pub job: u32,
    pub state: JobState,
    pub nodes: Vec<String>,
    /// Its time limit, in seconds since 1970.
    pub ends: Option<u64>,
    /// Slurm's reason for a job that pends, and ours for one that ends.
    pub reason: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    Pending,
    Starting,
    Serving,
    Draining,
    Ended,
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
    /// The extra job that it runs in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<u32>,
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

pub fn log_name(job: u32, service: &str, node: &str, label: &str) -> String {
    format!("{job}.{service}.{node}.{label}.log")
}

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("it has format {0}, and this release reads {FORMAT}; use a newer slurm-vllm")]
    Format(u64),
    #[error("it is not a state file of slurm-vllm")]
    Foreign,
}

impl Record {
    pub fn parse(bytes: &[u8]) -> Result<Self, Unreadable> {
        let value: serde_json::Value = serde_json::from_slice(bytes)?;
        match value["format"].as_u64() {
            Some(format) if format == u64::from(FORMAT) => Ok(serde_json::from_value(value)?),
            Some(format) => Err(Unreadable::Format(format)),
            None => Err(Unreadable::Foreign),
        }
    }

    /// Where it has instances in the script's own job.
    pub fn home_places(&self) -> impl Iterator<Item = &Place> {
        self.ranks.iter().filter(|rank| rank.job.is_none()).flat_map(|rank| &rank.nodes)
    }

    /// What a client needs, and would learn from the service itself.
    pub fn public(&self) -> Self {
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
