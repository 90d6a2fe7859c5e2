//! One extra job, from its submission to its end.

use crate::record::{ExtraJob, JobState};
use std::time::Duration;

/// The least time that a replica gets to drain before its job's limit.
const LEAST_DRAIN: Duration = Duration::from_secs(10);
/// A successor is submitted no sooner than this part of the limit before the end. With longer waits
/// the service would only pay for more starts.
const LONGEST_LEAD: f64 = 0.6;

#[derive(Debug, Clone, PartialEq)]
pub enum Phase {
    Pending,
    Running,
    /// It takes no new requests, and is stopped at this time even if it has some.
    Draining(Duration),
    Stopping,
    /// It has lost its replicas, with this report. Slurm has yet to say whether it took the job.
    Doubtful(String),
    /// Since this time.
    Over(Duration),
}

/// The replicas of one job.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Replicas {
    pub serving: u32,
    /// Those that are starting, or will start again.
    pub coming: u32,
    pub in_flight: u64,
}

/// What Slurm has given a job.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Allocation {
    pub nodes: Vec<String>,
    pub gpus: u32,
    pub time_left: Option<Duration>,
}

pub struct Job {
    pub phase: Phase,
    pub submitted: Duration,
    pub started: Option<Duration>,
    pub ends: Option<Duration>,
    pub nodes: Vec<String>,
    pub gpus: u32,
    pub replicas: Replicas,
    pub has_served: bool,
    /// Whether it ends so soon that it no longer counts as supply.
    pub is_due: bool,
    /// Why it waits, or why it ends.
    pub reason: Option<String>,
}

impl Job {
    pub fn new(now: Duration) -> Self {
        Self {
            phase: Phase::Pending,
            submitted: now,
            started: None,
            ends: None,
            nodes: Vec::new(),
            gpus: 0,
            replicas: Replicas::default(),
            has_served: false,
            is_due: false,
            reason: None,
        }
    }

    pub fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Over(_))
    }

    /// The replicas that take requests.
    pub fn open(&self) -> u32 {
        if self.phase == Phase::Running { self.replicas.serving } else { 0 }
    }

    /// The replicas that will still be there when a job that is submitted now could serve.
    pub fn lasting(&self) -> u32 {
        let lasts = self.phase == Phase::Running && !self.is_due;
        if lasts { self.replicas.serving + self.replicas.coming } else { 0 }
    }

    fn limit(&self) -> Option<Duration> {
        Some(self.ends?.saturating_sub(self.started?))
    }

    /// When it has to stop taking requests, if the `longest` of them are to finish.
    pub fn drains_at(&self, longest: Duration) -> Option<Duration> {
        Some(self.ends? - (longest * 2).max(LEAST_DRAIN).min(self.limit()? / 4))
    }

    /// When to submit its successor, which takes `lead` to serve.
    pub fn due_at(&self, longest: Duration, lead: Duration) -> Option<Duration> {
        let earliest = self.ends? - self.limit()?.mul_f64(LONGEST_LEAD);
        Some(self.drains_at(longest)?.saturating_sub(lead).max(earliest))
    }

    pub fn describe(&self, job: u32) -> ExtraJob {
        let state = match self.phase {
            Phase::Pending => JobState::Pending,
            Phase::Running if self.replicas.serving > 0 => JobState::Serving,
            Phase::Running => JobState::Starting,
            Phase::Draining(_) | Phase::Stopping => JobState::Draining,
            Phase::Doubtful(_) | Phase::Over(_) => JobState::Ended,
        };
        let ends = self.ends.filter(|_| state != JobState::Ended).map(|ends| ends.as_secs());
        ExtraJob { job, state, nodes: self.nodes.clone(), ends, reason: self.reason.clone() }
    }
}
