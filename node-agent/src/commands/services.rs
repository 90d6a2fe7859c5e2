//! Finds a job's services, from any host that sees their log folder.

use crate::cli::text_of;
use crate::os;
use crate::record::{self, Condition, Record};
use crate::slurm::{self, Job};
use anyhow::{Context, Result, bail};
use clap::ArgMatches;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// Shared file systems send no events, so waiting on them is looking again.
pub const LOOK_AGAIN: Duration = Duration::from_millis(200);
/// The controller is asked much less often than the files are read.
const ASK_SLURM_EVERY: Duration = Duration::from_secs(5);
/// Generous, for clocks that differ and for attribute caches.
const STALE_AFTER: u64 = 12 * record::REFRESH.as_secs();

pub struct Found {
    pub folder: PathBuf,
    pub record: Record,
}

/// The services of one job, perhaps of one name.
pub struct Services {
    pub job: u32,
    name: Option<String>,
    /// `None` once Slurm has forgotten the job, or where there is no Slurm to ask.
    shown: Option<Job>,
    is_forgotten: bool,
    asked: Instant,
}

impl Services {
    pub fn from_arguments(matches: &ArgMatches) -> Result<Self> {
        let job = matches
            .get_one::<String>("job")
            .cloned()
            .or(slurm::own_job().map(|job| job.to_string()));
        Self::of(&job.context("this is not a job; give a job id")?, text_of(matches, "name"))
    }

    pub fn of(job: &str, name: Option<String>) -> Result<Self> {
        // `sbatch --parsable` may add the cluster's name.
        let job = job.trim().split(';').next().unwrap_or("");
        if job.is_empty() || !job.chars().all(|c| c.is_ascii_digit() || c == '_') {
            bail!(
                "{} is not a job id; give a number such as 1234, or 1234_5 for an array's element",
                slurm_vllm_plan::text::quoted(job)
            );
        }
        let shown = Job::show(job);
        let is_forgotten =
            shown.as_ref().is_err_and(|error| error.to_string().contains("Invalid job id"));
        let id = match &shown {
            Ok(shown) => shown.id,
            Err(error) => job.parse().map_err(|_| anyhow::anyhow!("{error:#}"))?,
        };
        Ok(Self { job: id, name, shown: shown.ok(), is_forgotten, asked: Instant::now() })
    }

    /// The job, while it runs.
    pub fn running_job(&self) -> Option<&Job> {
        self.shown.as_ref().filter(|job| job.field("JobState") == Some("RUNNING"))
    }

    pub fn job_is_over(&self) -> bool {
        self.is_forgotten || self.shown.as_ref().is_some_and(Job::is_over)
    }

    /// The services as they are now, oldest first.
    pub fn look(&mut self) -> Result<Vec<Found>> {
        if self.asked.elapsed() > ASK_SLURM_EVERY {
            *self = Self::of(&self.job.to_string(), self.name.take())?;
        }
        let mut found = Vec::new();
        for folder in record::folders(self.job, self.shown.as_ref()) {
            for path in record::paths(self.job, &folder) {
                let mut record = Record::read(&path)?;
                if !record.state.is_over() && !self.is_alive(&record) {
                    // It may have ended in good order since it was read.
                    record = Record::read(&path)?;
                    mark_lost(&mut record);
                }
                found.push(Found { folder: folder.clone(), record });
            }
        }
        found.retain(|found| self.name.as_ref().is_none_or(|name| *name == found.record.name));
        found.sort_by_key(|found| (found.record.started, found.record.name.clone()));
        Ok(found)
    }

    /// As [`Self::look`], but there has to be one.
    pub fn some(&mut self) -> Result<Vec<Found>> {
        let found = self.look()?;
        if found.is_empty() {
            bail!(self.why_none());
        }
        Ok(found)
    }

    pub fn why_none(&self) -> String {
        let named = self.name.as_ref().map_or(String::new(), |name| format!(" named {name}"));
        match self.shown.as_ref().and_then(|job| job.field("JobState")) {
            Some("PENDING") => format!(
                "job {} is still in the queue; `slurm-vllm url --wait {}` waits for it",
                self.job, self.job
            ),
            Some("RUNNING") => format!(
                "job {} has started no service{named} yet, or its log folder cannot be seen from here",
                self.job
            ),
            _ => format!(
                "found no service{named} of job {}; run this where its log folder can be seen",
                self.job
            ),
        }
    }

    fn is_alive(&self, record: &Record) -> bool {
        if record.host == os::host_name() {
            return crate::lease::is_held(&crate::supervisor::name_lease(record.job, &record.name));
        }
        !self.job_is_over() && record::now().saturating_sub(record.updated) < STALE_AFTER
    }
}

fn mark_lost(record: &mut Record) {
    let states = record.ranks.iter_mut().map(|rank| &mut rank.state).chain([&mut record.state]);
    states.filter(|state| !state.is_over()).for_each(|state| *state = Condition::Lost);
}
