//! When a service with a range of instances submits and ends its extra jobs.
//!
//! | File | Decides |
//! |---|---|
//! | `demand` | how many replicas the load needs |
//! | `job` | when a job needs a successor, and when it drains |
//! | `queue` | what Slurm's words mean |
//! | `setbacks` | what follows a refusal, a pre-emption or a failure |
//!
//! Times are since 1970, by a clock that runs on while the service is suspended, as Slurm's does.

mod demand;
mod job;
mod queue;
mod setbacks;

pub use demand::Load;
pub use job::{Allocation, Replicas};
pub use queue::{LISTING_FORMAT, Listed, NO_HOME, Refusal};

use crate::record::{Decision, REFRESH, Scaling};
use demand::Demand;
use job::{Job, Phase};
use setbacks::Setbacks;
use slurm_vllm_plan::text::count;
use slurm_vllm_plan::values::{Range, show_duration};
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

const MINUTE: Duration = Duration::from_secs(60);
/// So many jobs may pend at once, or half as many as run, since each of those needs a successor.
const MOST_PENDING: usize = 4;
/// A replica outlasts its need by this.
const HOLD: Duration = MINUTE.saturating_mul(5);
/// Without the last one every request waits, so that stays for the time it takes to get, up to this.
const LONGEST_HOLD: Duration = MINUTE.saturating_mul(15);
/// A place in the queue costs nothing, so it is kept for as long as it takes to get one, up to this.
const LONGEST_LULL: Duration = MINUTE.saturating_mul(120);
/// What a start is taken to need before one has been seen.
const ASSUMED_START: Duration = MINUTE.saturating_mul(2);
/// For the requests of a job that has no limit to finish.
const LONGEST_DRAIN: Duration = MINUTE.saturating_mul(30);
/// Slurm is asked about the jobs soon after a change, and then ever less often.
const LISTING_PAUSE: (Duration, Duration) = (Duration::from_secs(2), MINUTE.saturating_mul(2));
/// The waits and the starts that are remembered, and the jobs that have ended.
const REMEMBERED: usize = 8;

#[derive(Debug, Clone, Default)]
pub struct Settings {
    pub range: Range,
    /// The site's cap.
    pub most_jobs: Option<u32>,
    /// The `scale-down-after` option.
    pub hold: Option<Duration>,
    pub is_offline: bool,
    /// The GPUs that the home has for the service.
    pub home_gpus: u32,
}

/// The service at one moment.
#[derive(Debug, Clone, Default)]
pub struct Sample {
    pub at: Duration,
    pub load: Load,
    pub home: Replicas,
    /// Each job that has started and has been given its replicas.
    pub jobs: BTreeMap<u32, Replicas>,
    /// The longest request that has ended since the last sample.
    pub longest: Duration,
}

#[derive(Debug, Clone)]
pub enum News {
    Sample(Sample),
    /// The answers to [`Order::Submit`].
    Submitted(u32),
    Refused(Refusal, String),
    /// The answer to [`Order::List`], if Slurm gave one.
    Listed(Option<Vec<Listed>>),
    Started(u32, Allocation),
    /// Slurm has told the job that it is about to end.
    Warned(u32),
    /// Nothing of ours runs in the job any more; with the report, if something failed.
    Emptied(u32, Option<String>),
    /// The same, after a replica was refused for its weights.
    Unfit(u32, String),
    /// The user has changed the range.
    Range(Range),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Order {
    /// With the nodes to keep off.
    Submit(Vec<String>),
    List,
    /// Give its replicas no new requests.
    Drain(u32),
    /// Stop its replicas, and answer with [`News::Emptied`].
    Stop(u32),
    /// End the job itself.
    Release(u32),
    Say(String),
    /// The service cannot go on.
    Fail(String),
}

#[derive(Default)]
pub struct Scaler {
    settings: Settings,
    now: Duration,
    began: Option<Duration>,
    demand: Demand,
    wanted: u32,
    home: Replicas,
    jobs: BTreeMap<u32, Job>,
    /// The replicas that the last job had room for.
    size: u32,
    has_served: bool,
    /// The latest times from a submission to a start, and from a start to the first token.
    waits: VecDeque<Duration>,
    starts: VecDeque<Duration>,
    /// The longest recent request.
    longest: Duration,
    setbacks: Setbacks,
    /// Why a job is being submitted, while one is.
    submitting: Option<String>,
    is_listing: bool,
    listed_at: Duration,
    listing_pause: Duration,
    decision: Option<Decision>,
    jobs_started: u32,
    gpu_time: Duration,
    /// The same as last shown, so that the state file is not written at every sample.
    shown_gpu_time: Duration,
    orders: Vec<Order>,
}

fn remember(times: &mut VecDeque<Duration>, time: Duration) {
    times.push_front(time);
    times.truncate(REMEMBERED);
}

impl Scaler {
    pub fn new(settings: Settings) -> Self {
        Self { wanted: settings.range.min, settings, size: 1, ..Self::default() }
    }

    pub fn handle(&mut self, news: News) -> Vec<Order> {
        match news {
            News::Sample(sample) => {
                self.measure(&sample);
                self.drain_and_stop();
                self.shrink();
                self.grow(sample.load);
                self.list_if_due();
            }
            News::Submitted(id) => {
                self.job(id);
                self.setbacks.note_submission();
                let why = self.submitting.take().unwrap_or_default();
                self.decided(format!("submitted extra job {id}, as {why}"));
                self.list_soon();
            }
            News::Refused(refusal, said) => {
                self.submitting = None;
                self.refused(refusal, &said);
            }
            News::Listed(all) => {
                (self.is_listing, self.listed_at) = (false, self.now);
                self.listing_pause =
                    (self.listing_pause * 2).clamp(LISTING_PAUSE.0, LISTING_PAUSE.1);
                all.into_iter().for_each(|all| self.listed(&all));
            }
            News::Started(id, allocation) => self.started(id, allocation),
            News::Warned(id) => self.warned(id),
            News::Emptied(id, report) => self.emptied(id, report),
            News::Unfit(id, report) => self.unfit(id, &report),
            News::Range(range) => {
                (self.settings.range, self.setbacks.pause_until) = (range, Duration::ZERO);
                self.decided(format!("the range is now {range}, as `slurm-vllm scale` asked"));
            }
        }
        std::mem::take(&mut self.orders)
    }

    /// Whether the job has started, and is to run replicas.
    pub fn runs(&self, id: u32) -> bool {
        self.jobs.get(&id).is_some_and(|job| job.phase == Phase::Running)
    }

    /// Whether the job is one of those that [`Self::describe`] lists.
    pub fn shows(&self, id: u32) -> bool {
        self.jobs.contains_key(&id)
    }

    /// How many of the replicas that `fit` in a job it is to run.
    pub fn take_size(&mut self, id: u32, fit: u32) -> u32 {
        let others = self.lasting() - self.job(id).lasting();
        self.size = fit.max(1);
        let size = self.size.min(self.settings.range.max.saturating_sub(others).max(1));
        // Another job may start before the next sample.
        self.job(id).replicas.coming = size;
        size
    }

    pub fn describe(&self) -> Scaling {
        Scaling {
            range: self.settings.range,
            at_home: self.home.serving + self.home.coming,
            wanted: self.wanted,
            decision: self.decision.clone(),
            gpu_hours: (self.shown_gpu_time.as_secs_f64() / 3.6).round() / 1000.0,
            jobs: self.jobs.iter().map(|(id, job)| job.describe(*id)).collect(),
        }
    }

    /// The closing line.
    pub fn summary(&self) -> String {
        let (hours, jobs) = (self.gpu_time.as_secs_f64() / 3600.0, self.jobs_started);
        format!("it used {hours:.2} GPU-hours, and {}", count(jobs, "extra job"))
    }

    fn job(&mut self, id: u32) -> &mut Job {
        self.jobs.entry(id).or_insert(Job::new(self.now))
    }

    fn ids(&self, test: impl Fn(&Job) -> bool) -> Vec<u32> {
        self.jobs.iter().filter(|(_, job)| test(job)).map(|(id, _)| *id).collect()
    }

    fn pending(&self) -> Vec<u32> {
        self.ids(|job| job.phase == Phase::Pending)
    }

    fn lasting(&self) -> u32 {
        self.home.serving + self.home.coming + self.jobs.values().map(Job::lasting).sum::<u32>()
    }

    fn supply(&self) -> u32 {
        self.lasting() + self.pending().len() as u32 * self.size
    }

    fn start_time(&self) -> Duration {
        self.starts.iter().max().copied().unwrap_or(ASSUMED_START)
    }

    fn wait_time(&self) -> Duration {
        let so_far = self.pending().into_iter().map(|id| self.now - self.jobs[&id].submitted);
        self.waits.iter().copied().chain(so_far).max().unwrap_or_default()
    }

    fn hold(&self) -> Duration {
        self.settings.hold.unwrap_or(HOLD)
    }

    fn needed_within(&self, time: Duration) -> u32 {
        let Range { min, max } = self.settings.range;
        let peak = |time| self.demand.peak(self.now.saturating_sub(time));
        let of_last = (self.wait_time() + self.start_time()).min(LONGEST_HOLD);
        peak(time).max(peak(self.settings.hold.unwrap_or(of_last)).min(1)).clamp(min, max)
    }

    fn decided(&mut self, words: String) {
        if self.decision.as_ref().is_none_or(|last| last.words != words) {
            self.orders.push(Order::Say(words.clone()));
            self.decision = Some(Decision { at: self.now.as_secs(), words });
        }
    }

    fn measure(&mut self, sample: &Sample) {
        let began = *self.began.get_or_insert(sample.at);
        let step = sample.at.saturating_sub(self.now.max(began));
        let now = self.now.max(sample.at);
        let held = self.jobs.values().filter(|job| !job.is_over()).map(|job| job.gpus);
        self.gpu_time += step * (self.settings.home_gpus + held.sum::<u32>());
        if now.as_secs() / REFRESH.as_secs() != self.now.as_secs() / REFRESH.as_secs() {
            self.shown_gpu_time = self.gpu_time;
        }
        (self.now, self.home) = (now, sample.home);
        if sample.home.serving > 0 && !std::mem::replace(&mut self.has_served, true) {
            remember(&mut self.starts, now - began);
        }
        for (id, replicas) in &sample.jobs {
            let Some(job) = self.jobs.get_mut(id) else { continue };
            job.replicas = *replicas;
            if replicas.serving > 0 && !std::mem::replace(&mut job.has_served, true) {
                let (took, nodes) = (now - job.started.unwrap_or(now), job.nodes.join(", "));
                remember(&mut self.starts, took);
                self.has_served = true;
                self.setbacks.note_success();
                let took = show_duration(took);
                self.orders
                    .push(Order::Say(format!("extra job {id} serves on {nodes}, after {took}")));
            }
        }
        // It halves in about a day.
        self.longest =
            sample.longest.max(self.longest.mul_f64(1.0 / (1.0 + step.as_secs_f64() / 1e5)));
        self.demand.update((now, step), sample.load, self.start_time(), self.settings.is_offline);
        self.wanted = self.needed_within(self.hold());
    }

    fn started(&mut self, id: u32, Allocation { nodes, gpus, time_left }: Allocation) {
        let (now, size) = (self.now, self.size);
        let job = self.job(id);
        if job.phase != Phase::Pending {
            return;
        }
        (job.phase, job.started, job.reason) = (Phase::Running, Some(now), None);
        (job.nodes, job.gpus, job.ends) = (nodes, gpus, time_left.map(|left| now + left));
        job.replicas.coming = size;
        let waited = now - job.submitted;
        remember(&mut self.waits, waited);
        self.jobs_started += 1;
    }

    fn drain(&mut self, id: u32, why: &str) {
        let latest = self.now + LONGEST_DRAIN.max(self.longest * 2);
        let job = self.job(id);
        (job.phase, job.reason) = (Phase::Draining(latest), Some(why.into()));
        self.orders.push(Order::Drain(id));
        self.decided(format!("ending extra job {id}, as {why}"));
    }

    fn warned(&mut self, id: u32) {
        if self.runs(id) {
            self.note_loss(self.jobs[&id].has_served);
            self.drain(id, "Slurm has told it to end");
        }
    }

    fn emptied(&mut self, id: u32, report: Option<String>) {
        let job = self.job(id);
        match job.phase {
            Phase::Running => {
                job.phase = Phase::Doubtful(report.unwrap_or("its replicas have ended".into()));
                self.list_soon();
            }
            Phase::Draining(_) | Phase::Stopping => {
                let why = job.reason.take().unwrap_or_default();
                self.end(id, &why);
            }
            Phase::Pending | Phase::Doubtful(_) | Phase::Over(_) => {}
        }
    }

    fn end(&mut self, id: u32, why: &str) {
        let now = self.now;
        let job = self.job(id);
        (job.phase, job.reason) = (Phase::Over(now), Some(why.into()));
        self.orders.push(Order::Release(id));
        if self.setbacks.is_at_limit {
            // Slurm counts the job until it has left the queue.
            self.setbacks.pause_until = self.setbacks.pause_until.min(now + LISTING_PAUSE.0);
        }
        for old in self.ids(Job::is_over).into_iter().rev().skip(REMEMBERED) {
            self.jobs.remove(&old);
        }
    }

    fn drain_and_stop(&mut self) {
        let (now, longest) = (self.now, self.longest);
        for id in self.ids(|job| matches!(job.phase, Phase::Draining(_))) {
            let job = self.job(id);
            if job.replicas.in_flight == 0 || matches!(job.phase, Phase::Draining(end) if now > end)
            {
                job.phase = Phase::Stopping;
                self.orders.push(Order::Stop(id));
            }
        }
        // The next wait and start may be longer than any of the last.
        let lead = (self.wait_time() + self.start_time()).mul_f64(1.25) + LISTING_PAUSE.0;
        for id in self.ids(|job| job.phase == Phase::Running) {
            let job = self.job(id);
            job.is_due |= job.due_at(longest, lead).is_some_and(|at| now >= at);
            if job.drains_at(longest).is_none_or(|at| now < at) {
                continue;
            }
            if job.has_served {
                self.drain(id, "its time limit is near");
            } else {
                self.note_loss(false);
                self.demand.forget_wake();
                self.drain(id, "it did not start within its time limit; give extra jobs more");
            }
        }
    }

    fn shrink(&mut self) {
        let mut running = self.ids(|job| job.phase == Phase::Running);
        running.sort_by_key(|id| self.jobs[id].ends.unwrap_or(Duration::MAX));
        for id in running {
            let (job, wanted) = (&self.jobs[&id], self.wanted);
            let open = self.home.serving + self.jobs.values().map(Job::open).sum::<u32>();
            let is_covered = self.lasting() - job.lasting() >= wanted;
            if open - job.open() >= wanted && (job.is_due || is_covered) {
                let why = match job.is_due && wanted > 0 {
                    true => "others have taken over before its time limit".into(),
                    false => format!("the service needs {}", count(wanted, "replica")),
                };
                self.drain(id, &why);
            }
        }
        let lull = if self.settings.is_offline { Duration::ZERO } else { self.wait_time() };
        let kept = self.needed_within(self.hold().max(lull.min(LONGEST_LULL)));
        while let Some(id) = self.pending().pop().filter(|_| self.supply() >= kept + self.size) {
            let why = format!("the service needs {}", count(kept, "replica"));
            self.end(id, &why);
            self.decided(format!("cancelled extra job {id}, as {why}"));
        }
    }

    fn grow(&mut self, load: Load) {
        // Whether such a job has failed decides when and where the next one goes.
        let is_unjudged = |job: &Job| matches!(job.phase, Phase::Doubtful(_));
        if self.supply() >= self.wanted
            || self.submitting.is_some()
            || self.now < self.setbacks.pause_until
            || self.jobs.values().any(is_unjudged)
        {
            return;
        }
        let (pending, all) = (self.pending().len(), self.ids(|job| !job.is_over()).len());
        let needs = format!("the service needs {}", count(self.wanted, "replica"));
        if let Some(most) = self.settings.most_jobs.filter(|most| all >= *most as usize) {
            return self
                .decided(format!("{needs}, but the site allows {}", count(most, "extra job")));
        } else if pending >= MOST_PENDING.max((all - pending) / 2) {
            return self.decided(format!("{needs}; submitting no more while {pending} jobs pend"));
        }
        let due = self.ids(|job| job.phase == Phase::Running && job.is_due);
        self.submitting = Some(match due.last() {
            Some(id) if self.supply() + due.len() as u32 * self.size >= self.wanted => {
                format!("job {id} needs a successor")
            }
            _ if load.open == 0 && load.queued > 0 => "work waits for a replica".into(),
            _ => needs,
        });
        self.orders.push(Order::Submit(self.setbacks.excluded(self.now)));
    }

    fn list_soon(&mut self) {
        self.listing_pause = LISTING_PAUSE.0;
    }

    fn list_if_due(&mut self) {
        let may_be_listed = |job: &Job| match job.phase {
            Phase::Over(since) => self.now - since < LISTING_PAUSE.1 * 2,
            _ => true,
        };
        let has_news =
            self.jobs.values().any(may_be_listed) || self.listing_pause == LISTING_PAUSE.0;
        if has_news && !self.is_listing && self.now >= self.listed_at + self.listing_pause {
            self.is_listing = true;
            self.orders.push(Order::List);
        }
    }
}
