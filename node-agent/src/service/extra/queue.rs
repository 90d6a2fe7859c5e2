//! The thread that runs Slurm's commands for the extra jobs. It runs one at a time, so answers come
//! in the order of their questions, and a slow controller is never asked for more.

use super::sbatch::{Sbatch, jobs_name, refusal};
use crate::host::slurm::{self, Job};
use crate::host::sweeper::{self, Sweeper};
use crate::service::srun::StepShape;
use crate::service::{Input, Service};
use anyhow::{Result, ensure};
use slurm_vllm_control::scaling::{LISTING_FORMAT, Listed, News, Refusal};
use slurm_vllm_control::service::{Event, HOME_SILENCE, Started};
use slurm_vllm_plan::service::Host;
use slurm_vllm_plan::slurm::records;
use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};
use tracing::debug;

pub enum Task {
    Submit(Vec<String>),
    List,
    /// Find out what a job that has called has been given.
    Open(u32),
    Cancel(u32),
}

pub struct Queue {
    service: Arc<Service>,
    sbatch: Sbatch,
    sweeper: Sweeper,
    /// The home, until the job that sweeps up after it has been submitted.
    unswept: Option<u32>,
    /// The jobs that are known to be the service's own.
    own: BTreeSet<u32>,
}

impl Queue {
    pub fn new(service: Arc<Service>, sbatch: Sbatch) -> Result<Self> {
        let (sweeper, unswept) =
            (Sweeper::start(&sbatch.environment)?, service.shown.as_ref().map(|job| job.id));
        Ok(Self { service, sbatch, sweeper, unswept, own: BTreeSet::new() })
    }

    /// Returns when no more tasks can come, and no job is left.
    pub fn run(mut self, tasks: &mpsc::Receiver<Task>) {
        // A home that lost its node has cancelled nothing, and a requeue starts no sweeper.
        if let Some(requeues) = slurm::requeues() {
            let earlier = jobs_name(&self.service, requeues - 1);
            let _ = sweeper::cancel(&earlier, &[])
                .and(sweeper::cancel(&sweeper::job_name(&earlier), &[]));
        }
        for task in tasks {
            match task {
                Task::Submit(excluded) => self.submit(&excluded),
                Task::List => {
                    let listed = self.list().inspect_err(|error| debug!("no listing: {error:#}"));
                    self.tell(News::Listed(listed.ok()));
                }
                Task::Open(job) => match self.open(job) {
                    Ok(started) => self.service.events.bring(started),
                    Err(error) => {
                        self.service
                            .console
                            .say(&format!("warning: cannot use job {job}: {error:#}"));
                        self.cancel(job);
                    }
                },
                Task::Cancel(job) => self.cancel(job),
            }
        }
        self.sweeper.sweep();
    }

    fn tell(&self, news: News) {
        self.service.events.send(Event::Scaling(news));
    }

    fn submit(&mut self, excluded: &[String]) {
        let job = match self.sbatch.submit(excluded) {
            Ok(job) => job,
            Err(error) => return self.tell(News::Refused(refusal(&error), slurm::said(&error))),
        };
        self.own.insert(job);
        // After the first job, which must not be the one that a limit on submissions keeps out.
        if let Some(home) = self.unswept.take()
            && let Err(error) = self.sbatch.submit_sweeper(home)
        {
            match refusal(&error) {
                Refusal::Other => self.service.console.say(&format!(
                    "warning: if this job is killed outright, its pending extra jobs will stay until one starts, as Slurm refused the job that would cancel them: {}",
                    slurm::said(&error)
                )),
                Refusal::Limit | Refusal::Passing => self.unswept = Some(home),
            }
        }
        self.tell(News::Submitted(job));
    }

    fn list(&mut self) -> Result<Vec<Listed>> {
        let (name, format) =
            (format!("--name={}", self.sbatch.name), format!("--Format={LISTING_FORMAT}"));
        let args = ["--me", "--all", "--noheader", "--states=all", &name, &format];
        let listed = Vec::from_iter(
            slurm::query("squeue", &args)?.answer()?.lines().filter_map(Listed::parse),
        );
        self.own.extend(listed.iter().map(|listed| listed.job));
        Ok(listed)
    }

    fn open(&mut self, id: u32) -> Result<Input> {
        ensure!(
            self.own.contains(&id) || self.list()?.iter().any(|it| it.job == id),
            "it is not this service's"
        );
        let job = slurm::retry(HOME_SILENCE, |_| {}, || Job::show(&id.to_string()))?;
        ensure!(job.field("JobState") != Some("PENDING"), "it has not started");
        let holdings = job.holdings()?;
        let host = |(name, held): (String, &records::Holding)| Host {
            name,
            gpus: held.gpus,
            memory_mb: held.memory_mb,
        };
        let hosts = Vec::from_iter(records::by_node(&holdings)?.into_iter().map(host));
        let shape = StepShape::of(&job, &self.service.config)?;
        let step_flags = shape.flags_for_container(&self.service.call, &hosts)?;
        Ok(Input::JobStarted(
            Started { job: id, hosts, time_left: job.time_left(), step_flags },
            shape,
        ))
    }

    /// A job that outlasts this is found by the next listing.
    fn cancel(&self, job: u32) {
        if self.own.contains(&job) {
            let _ = slurm::query("scancel", &["--quiet", &job.to_string()])
                .and_then(slurm::Query::answer);
        }
    }
}
