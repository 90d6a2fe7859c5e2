//! What a service must know from Slurm before it can start its agents. Most scripts start their
//! server at once, so the wrapper leaves its own answers for it, and the controller is asked once.

use crate::host::os::{self, env};
use crate::host::slurm::{Config, Job};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use slurm_vllm_plan::names;
use std::path::Path;
use std::time::{Duration, SystemTime};

const FILE: &str = "briefing.json";
/// A job can lose nodes, so a later server asks for itself.
const FRESH_FOR: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub struct Briefing {
    pub job: Job,
    pub config: Config,
    asked: SystemTime,
}

impl Briefing {
    pub fn ask(job: u32) -> Result<Self> {
        let (config, job) = (Config::ask()?, Job::show(&job.to_string()));
        Ok(Self { config: Config::read(config)?, job: job?, asked: SystemTime::now() })
    }

    /// `hooks` is the wrapper's folder. Without the file, a server only starts a little later.
    pub fn leave_in(&self, hooks: &Path) {
        let _ =
            serde_json::to_vec(self).map(|bytes| os::replace_file(&hooks.join(FILE), &bytes, None));
    }

    pub fn from_wrapper(job: u32) -> Option<Self> {
        let bytes = std::fs::read(env::path(&env::get(names::HOOKS)?).join(FILE)).ok()?;
        let briefing: Self = serde_json::from_slice(&bytes).ok()?;
        (briefing.job.id == job && briefing.asked.elapsed().ok()? < FRESH_FOR).then_some(briefing)
    }
}
