//! Finds a job's services, from any host that sees their log folder.

use super::arguments::Selection;
use crate::host::record::{self, Access};
use crate::host::slurm::{self, Cause, Job};
use crate::host::{named, os};
use anyhow::{Context, Result, bail, ensure};
use slurm_vllm_control::record::{Condition, NO_JOB, Record};
use slurm_vllm_plan::values;
use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Shared file systems send no events, so waiting on them is looking again.
pub const LOOK_AGAIN: Duration = Duration::from_millis(200);
/// The controller is asked much less often than the files are read.
const ASK_SLURM_EVERY: Duration = Duration::from_secs(5);
/// Generous, for clocks that differ and for attribute caches.
const STALE_AFTER: u64 = 12 * slurm_vllm_control::record::REFRESH.as_secs();

pub struct Found {
    pub folder: PathBuf,
    pub record: Record,
    pub access: Access,
}

impl Found {
    pub fn is_own(&self) -> bool {
        is_own(&record::path(&self.record, &self.folder))
    }
}

fn is_own(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.uid() == nix::unistd::getuid().as_raw())
}

/// The name that stands where a job's id could.
fn name_given(selection: &Selection) -> Option<&str> {
    let word = selection.job.as_deref()?.trim();
    let is_an_id = word.chars().all(|c| c.is_ascii_digit() || c == '_');
    (!is_an_id && values::name(word).is_ok()).then_some(word)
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
    /// The jobs in which a service of this name runs, the latest first; else the last that had one.
    fn named(name: &str) -> Result<Vec<Self>> {
        let (mut live, mut last) = (Vec::new(), None);
        for job in named::jobs(name) {
            let mut services = Self::of(job, Some(name.into()));
            match services.has_a_live_one()? {
                true => live.push(services),
                false => last = last.or(Some(services)),
            }
        }
        Ok(if live.is_empty() { Vec::from_iter(last) } else { live })
    }

    fn has_a_live_one(&mut self) -> Result<bool> {
        Ok(self.look()?.iter().any(|found| !found.record.state.is_over()))
    }

    /// If the arguments give a name, waits while a job of the user's may yet start that service.
    pub fn await_name(selection: &Selection, timeout: Duration) -> Result<()> {
        let Some(name) = name_given(selection) else { return Ok(()) };
        let (began, before) = (Instant::now(), named::jobs(name));
        let (mut jobs, mut asked) = (Self::named(name)?, began);
        let is_live = |services: &mut Self| services.has_a_live_one().unwrap_or(true);
        while !jobs.iter_mut().any(is_live)
            && named::jobs(name) == before
            && began.elapsed() < timeout
        {
            if asked.elapsed() > ASK_SLURM_EVERY {
                let queue =
                    slurm::query("squeue", &["--me", "--all", "--noheader", "--format=%A"])?;
                if queue.answer().is_ok_and(|jobs| jobs.trim().is_empty()) {
                    break;
                }
                asked = Instant::now();
            }
            std::thread::sleep(LOOK_AGAIN);
        }
        Ok(())
    }

    /// False if no service has passed the test within `limit`.
    pub fn wait_until(&mut self, test: impl Fn(&Record) -> bool, limit: Duration) -> Result<bool> {
        let began = Instant::now();
        while !self.look()?.iter().any(|found| test(&found.record)) {
            if began.elapsed() > limit {
                return Ok(false);
            }
            std::thread::sleep(LOOK_AGAIN);
        }
        Ok(true)
    }

    /// The job that the arguments name, or each task of an array that has started.
    pub fn selected(selection: &Selection) -> Result<Vec<Self>> {
        let named = name_given(selection).map(Self::named).transpose()?;
        if let Some(named) = named.filter(|named| !named.is_empty()) {
            return Ok(named);
        }
        let (own, name) = (slurm::own_job(), selection.name.clone());
        let id = selection.job.clone().or(own.map(|job| job.to_string()));
        let id = id.context("this is not a job; give a job id, or a service's name")?;
        // `sbatch --parsable` may add the cluster's name.
        let id = id.trim().split(';').next().unwrap_or("");
        if id.is_empty() || !id.chars().all(|c| c.is_ascii_digit() || c == '_') {
            bail!(
                "{} is not a job id, and no service of yours has started with that name; give a number such as 1234, or 1234_5 for an array's element",
                slurm_vllm_plan::text::quoted(id)
            );
        }
        // An array's last task has the array's id for its own.
        if let Some(own) = own.filter(|own| own.to_string() == id) {
            return Ok(vec![Self::of(own, name)]);
        }
        let (shown, error) =
            Job::show_all(id).map_or_else(|error| (Vec::new(), Some(error)), |shown| (shown, None));
        let is_array = shown.len() > 1;
        let started = shown.into_iter().filter(|job| !is_array || job.array_task().is_some());
        let mut all: Vec<Self> =
            started.map(|job| Self::shown(job.id, Ok(job), name.clone())).collect();
        for job in record::indexed_tasks(id) {
            if all.iter().all(|known| known.job != job) {
                all.push(Self::of(job, name.clone()));
            }
        }
        all.sort_by_key(|services| {
            services.shown.as_ref().and_then(|job| job.field("ArrayTaskId")?.parse::<u32>().ok())
        });
        match (all.is_empty(), id.parse(), error) {
            (false, ..) => Ok(all),
            (_, Ok(job), Some(error)) => Ok(vec![Self::shown(job, Err(error), name)]),
            (.., error) => Err(error.unwrap_or(anyhow::anyhow!("Slurm knows no job {id}"))),
        }
    }

    /// As [`Self::selected`], for a command that needs one job.
    pub fn one(selection: &Selection) -> Result<Self> {
        let mut all = Self::selected(selection)?;
        let example = all.iter().find_map(|services| services.shown.as_ref()?.array_task());
        ensure!(
            all.len() == 1 || name_given(selection).is_some(),
            "that is an array of {} tasks; name one, such as {}",
            all.len(),
            example.unwrap_or("1234_5".into())
        );
        Ok(all.remove(0))
    }

    pub fn of(job: u32, name: Option<String>) -> Self {
        match job {
            NO_JOB => Self { job, name, shown: None, is_forgotten: false, asked: Instant::now() },
            _ => Self::shown(job, Job::show(&job.to_string()), name),
        }
    }

    fn shown(job: u32, shown: Result<Job>, name: Option<String>) -> Self {
        let is_forgotten =
            shown.as_ref().is_err_and(|error| slurm::cause(error) == Some(Cause::UnknownJob));
        Self { job, name, shown: shown.ok(), is_forgotten, asked: Instant::now() }
    }

    /// Whether a service is of an earlier run of a job that has been requeued.
    pub fn is_outdated(&self, record: &Record) -> bool {
        let requeues = self.shown.as_ref().and_then(|job| job.field("Restarts")?.parse().ok());
        requeues.is_some_and(|requeues| record.requeues.unwrap_or(0) < requeues)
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
            *self = Self::of(self.job, self.name.take());
        }
        let mut found = Vec::new();
        for folder in record::folders(self.job, self.shown.as_ref()) {
            for path in record::paths(self.job, &folder) {
                let (mut record, access) = record::read_with_access(&path)?;
                if !record.state.is_over() && !self.is_alive(&record, &path) {
                    // It may have ended in good order since it was read.
                    record = record::read(&path)?;
                    mark_lost(&mut record);
                }
                found.push(Found { folder: folder.clone(), record, access });
            }
        }
        found.retain(|found| self.name.as_ref().is_none_or(|name| *name == found.record.name));
        found.sort_by_key(|found| (found.record.started, found.record.name.clone()));
        if self.job == NO_JOB {
            // Earlier runs of a name have the same files in other folders.
            let latest = HashMap::<_, _>::from_iter(
                found.iter().map(|it| (it.record.name.clone(), it.folder.clone())),
            );
            found.retain(|found| latest[&found.record.name] == found.folder);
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

    fn is_alive(&self, record: &Record, path: &Path) -> bool {
        // A lease's name includes its user, so only this user's own can be checked.
        if record.host == os::host_name() && is_own(path) {
            return crate::host::lease::is_held(&crate::service::name_lease(
                record.job,
                &record.name,
            ));
        }
        !self.job_is_over()
            && !self.is_outdated(record)
            && record::now().saturating_sub(record.updated) < STALE_AFTER
    }
}

/// The services of all these jobs, of which there has to be one.
pub fn some_of(jobs: &mut [Services]) -> Result<Vec<Found>> {
    let found: Vec<Vec<Found>> = jobs.iter_mut().map(Services::look).collect::<Result<_>>()?;
    let found: Vec<Found> = found.into_iter().flatten().collect();
    ensure!(!found.is_empty(), jobs[0].why_none());
    Ok(found)
}

fn mark_lost(record: &mut Record) {
    record.scaling.iter_mut().for_each(|scaling| scaling.jobs.clear());
    let states = record.ranks.iter_mut().map(|rank| &mut rank.state).chain([&mut record.state]);
    states.filter(|state| !state.is_over()).for_each(|state| *state = Condition::Lost);
}
