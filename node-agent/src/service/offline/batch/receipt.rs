//! The note that a batch was finished. Without it, a script of several batches that is submitted
//! again would begin with the first, and might never get past the time limit.

use super::identity::{Identity, digest, stamp};
use crate::host::{os, slurm};
use serde::{Deserialize, Serialize};
use slurm_vllm_control::feed::Progress;
use slurm_vllm_plan::text;
use std::path::{Path, PathBuf};

#[derive(Serialize, Deserialize)]
struct Content {
    batch: String,
    output: String,
    /// With how often it had been requeued.
    job: (u32, Option<u32>),
    progress: Progress,
}

pub struct Receipt {
    path: PathBuf,
    output: PathBuf,
    batch: String,
    job: (u32, Option<u32>),
}

impl Receipt {
    pub fn new(cache: &Path, output: &Path, identity: &Identity, job: u32) -> Self {
        let path = cache.join("batches").join(digest(text::from_os(output)));
        Self { path, output: output.into(), batch: identity.name(), job: (job, slurm::requeues()) }
    }

    /// The job that wrote the output as it is now. A script that repeats a batch means to.
    pub fn of_earlier_job(&self) -> Option<(u32, Progress)> {
        let content: Content =
            serde_json::from_slice(&os::read_limited(&self.path, 4096).ok()?).ok()?;
        let is_same = content.batch == self.batch && content.output == stamp(&self.output);
        (is_same && content.job != self.job).then_some((content.job.0, content.progress))
    }

    /// Without one, the batch is only done again.
    pub fn write(&self, progress: Progress) {
        let content = Content {
            batch: self.batch.clone(),
            output: stamp(&self.output),
            job: self.job,
            progress,
        };
        let _ =
            serde_json::to_vec(&content).map(|it| os::replace_file(&self.path, &it, Some(0o600)));
    }
}
