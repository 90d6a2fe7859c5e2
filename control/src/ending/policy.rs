//! Whether a script is to be ended, and what status its job then has.
//!
//! A script is ended only on proof that it has nothing left to do but wait for a dead service:
//! it sleeps on, or it keeps polling and does nothing else. Where that is unclear, it goes on.

use super::Exit;
use super::services::{Address, Outcome, Services};
use super::snapshot::{Activity, Attempt, Process, Snapshot};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub const DEFAULT_LIMIT: Duration = Duration::from_secs(60);
/// How long a sleep that began while the service lived must still last to count as waiting for it.
const LONG_SLEEP: Duration = Duration::from_secs(300);
/// For a sleeping script to be woken by the service's exit, and to start another.
const SETTLING: Duration = Duration::from_secs(5);
/// After `idle-timeout`, a script that does nothing for this many limits is idle too.
const IDLE_LIMITS: u32 = 10;
/// A loop that only polls takes less CPU time than this for each attempt, plus one part in
/// [`CPU_SHARE`] of the time that passes.
const CPU_FOR_AN_ATTEMPT: Duration = Duration::from_millis(5);
const CPU_SHARE: u32 = 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    /// It would take another server's answers for its own.
    EndpointTaken,
    /// `loses_work`: it might have gone on to something, had it been left to wake.
    Asleep { loses_work: bool },
    /// It keeps trying to reach a dead service, and does nothing else.
    Polling,
    /// Its service ended by `idle-timeout`, and it has long been idle too.
    Idle,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Decision {
    Leave,
    /// Find out whether the script connects to these, and say so in a later [`Snapshot`].
    Listen(Vec<Address>),
    /// Tell the user, once, that the job's GPUs have no service.
    Warn,
    End(Reason),
}

/// An attempt to reach a dead service, at which the script did nothing else.
#[derive(Debug)]
struct QuietAttempt {
    at: Duration,
    lineage: BTreeSet<i32>,
    cpu: Duration,
    refusals: u64,
    /// The active processes and their counts of sleeps, which change whenever the script runs.
    active: Vec<(i32, u64)>,
    /// Each process with its [`Process::children_faults`].
    children: BTreeMap<i32, u64>,
}

/// Whether a process outside the polling loop has run a command between two attempts. Both looks
/// can fall between two brief commands, and then show a shell that seems only to wait.
fn ran_other_commands(
    first: &QuietAttempt,
    second: &QuietAttempt,
    snapshot: &Snapshot,
    pollers: &BTreeSet<i32>,
) -> bool {
    let is_above_both =
        |it: &&Process| first.lineage.contains(&it.id) && second.lineage.contains(&it.id);
    let own_loop = snapshot.processes.iter().rfind(is_above_both).map(|it| it.id);
    snapshot.processes.iter().any(|it| {
        let is_outside = Some(it.id) != own_loop && !pollers.contains(&it.id);
        let has_waited = first.children.get(&it.id).is_some_and(|then| *then != it.children_faults);
        is_outside && has_waited && it.activity != Activity::Daemon
    })
}

#[derive(Debug, Default)]
pub struct Policy {
    pub services: Services,
    /// How long a script may wait for a dead service; `None` if it is never ended.
    limit: Option<Duration>,
    /// When the service ended that `watch` is about.
    watched: Option<Duration>,
    watch: Watch,
    ended: Option<Reason>,
}

#[derive(Debug, Default)]
struct Watch {
    asleep_since: Option<Duration>,
    /// With the script's CPU time at that moment.
    idle_since: Option<(Duration, Duration)>,
    first_attempt: Option<QuietAttempt>,
    /// The processes that have been seen to poll, and their parents.
    pollers: BTreeSet<i32>,
    /// Listening holds the port and delays an attempt, so it waits for this time and a new refusal.
    listen_from: Duration,
    refusals: u64,
    has_warned: bool,
}

impl Policy {
    pub fn new(limit: Option<Duration>) -> Self {
        Self { limit, ..Self::default() }
    }

    /// Whether there is a dead service, and so any reason to look at the script.
    pub fn needs_snapshots(&self) -> bool {
        self.services.dead().next().is_some()
    }

    pub fn decide(&mut self, now: Duration, snapshot: &Snapshot) -> Decision {
        let Some((_, outcome, ended_at)) = self.services.dead().max_by_key(|(.., at)| *at) else {
            return Decision::Leave;
        };
        let is_new = self.watched.replace(ended_at) != Some(ended_at);
        if is_new {
            let listen_from = ended_at + self.limit.unwrap_or_default() / 3;
            self.watch = Watch { listen_from, refusals: snapshot.refusals, ..Watch::default() };
        }
        // A script that has the server in the foreground sees it fail, and may try another port.
        let goes_on_unaware = || !snapshot.active(Duration::MAX).is_empty();
        let reason = self.limit.and_then(|limit| match outcome {
            Outcome::EndpointTaken if is_new && goes_on_unaware() => Some(Reason::EndpointTaken),
            _ => self
                .sleeps_on(now, snapshot, limit)
                .or_else(|| self.keeps_polling(now, snapshot, limit, ended_at))
                .or_else(|| self.stays_idle(now, snapshot, limit)),
        });
        if let Some(reason) = reason {
            self.ended = Some(reason);
            return Decision::End(reason);
        }
        if let Some(addresses) = self.addresses_to_listen_on(now, snapshot) {
            return Decision::Listen(addresses);
        }
        let is_due =
            now - ended_at > self.limit.unwrap_or(DEFAULT_LIMIT).min(DEFAULT_LIMIT) * 3 / 2;
        let is_unasked = outcome != Outcome::Signalled && !self.services.any_serves();
        match is_due && is_unasked && !std::mem::replace(&mut self.watch.has_warned, true) {
            true => Decision::Warn,
            false => Decision::Leave,
        }
    }

    /// The job's status, given the script's.
    pub fn status(&self, script: Exit) -> Exit {
        match (self.ended, script) {
            (None, Exit::Status(0)) | (Some(Reason::Asleep { loses_work: false }), _) => {
                Exit::Status(self.services.last_has_failed().into())
            }
            (None, own) => own,
            (Some(_), _) => Exit::Status(1),
        }
    }

    /// How the last service ended, if none is left and the script did not stop it itself.
    fn unasked_end(&self) -> Option<(Outcome, Duration)> {
        let end = self.services.last_end().filter(|_| !self.services.any_serves());
        end.filter(|(outcome, _)| *outcome != Outcome::Signalled)
    }

    fn sleeps_on(&mut self, now: Duration, snapshot: &Snapshot, limit: Duration) -> Option<Reason> {
        let asleep_since = self.watch.asleep_since.take().unwrap_or(now);
        let (_, ended_at) = self.unasked_end()?;
        let (mut sleepers, mut loses_work, mut wait) = (0, false, SETTLING);
        for process in &snapshot.processes {
            let may_wake = match process.activity {
                Activity::Relaying | Activity::Daemon => continue,
                Activity::Busy => return None,
                Activity::Paused => false,
                Activity::Asleep { left, .. }
                    if snapshot.time_left.is_some_and(|end| left > end) =>
                {
                    false
                }
                // A sleep that began after the service's end is no wait for that service.
                Activity::Asleep { left, since }
                    if left >= LONG_SLEEP.max(limit) && since >= now - ended_at =>
                {
                    true
                }
                Activity::Asleep { .. } => return None,
                Activity::FollowingLog => {
                    wait = limit;
                    true
                }
            };
            sleepers += 1;
            loses_work |= may_wake && !process.is_last_command;
        }
        self.watch.asleep_since = (sleepers > 0).then_some(asleep_since);
        // A limit that the user has raised holds here too.
        let wait = if limit > DEFAULT_LIMIT { limit } else { wait.min(limit) };
        (sleepers > 0 && now - asleep_since >= wait).then_some(Reason::Asleep { loses_work })
    }

    /// The proof is two attempts, far apart, with nothing else running at either, and with no other
    /// command and little CPU time between them.
    fn keeps_polling(
        &mut self,
        now: Duration,
        snapshot: &Snapshot,
        limit: Duration,
        ended_at: Duration,
    ) -> Option<Reason> {
        let attempt = snapshot.attempt.as_ref().filter(|_| now >= self.watch.listen_from)?;
        let active = snapshot.active(LONG_SLEEP);
        let lineage = match attempt {
            Attempt::By(id) => snapshot.lineage(*id),
            Attempt::Anonymous if self.services.any_serves() => return None,
            Attempt::Anonymous => snapshot.lineage(active.last()?.id),
        };
        let watch = &mut self.watch;
        if let Attempt::By(id) = attempt {
            let poller = snapshot.processes.iter().find(|process| process.id == *id)?;
            watch.pollers.extend([poller.id, poller.parent]);
        }
        (watch.listen_from, watch.refusals) = (now + limit / 6, snapshot.refusals);
        let only_polls = |process: &&Process| {
            let is_in_a_loop =
                [process.id, process.parent].iter().any(|id| watch.pollers.contains(id));
            lineage.contains(&process.id) || (is_in_a_loop && process.activity != Activity::Busy)
        };
        let first = watch.first_attempt.take();
        if !active.iter().all(only_polls) {
            return None;
        }
        let active = active.iter().map(|process| (process.id, process.sleeps)).collect();
        let this = QuietAttempt {
            at: now,
            cpu: snapshot.own_cpu(&lineage),
            lineage,
            refusals: snapshot.refusals,
            active,
            children: snapshot.processes.iter().map(|it| (it.id, it.children_faults)).collect(),
        };
        let is_proven = first.is_some_and(|first| {
            let attempts =
                u32::try_from(this.refusals.saturating_sub(first.refusals)).unwrap_or(u32::MAX);
            let allowed = (now - first.at) / CPU_SHARE + CPU_FOR_AN_ATTEMPT * attempts;
            first.active != this.active
                && !ran_other_commands(&first, &this, snapshot, &watch.pollers)
                && snapshot.own_cpu(&first.lineage).saturating_sub(first.cpu) <= allowed
        });
        watch.listen_from = (now + limit / 3).max(ended_at + limit);
        watch.first_attempt = Some(this);
        is_proven.then_some(Reason::Polling)
    }

    /// `idle-timeout` asks that a job end when nothing happens in it, so a loop of sleeps ends too.
    fn stays_idle(
        &mut self,
        now: Duration,
        snapshot: &Snapshot,
        limit: Duration,
    ) -> Option<Reason> {
        let (since, cpu) = self.watch.idle_since.take().unwrap_or((now, snapshot.all_cpu()));
        self.unasked_end().filter(|(outcome, _)| *outcome == Outcome::Idle)?;
        // Between two sleeps a loop runs for an instant, which leaves no mark on its CPU time.
        let works = |process: &Process| {
            process.activity == Activity::Busy && process.sleeps > 1 && !process.cpu.is_zero()
        };
        let allowed = (now - since + limit) / CPU_SHARE / 2;
        if snapshot.processes.iter().any(works) || snapshot.all_cpu().saturating_sub(cpu) > allowed
        {
            return None;
        }
        self.watch.idle_since = Some((since, cpu));
        (now - since >= limit * IDLE_LIMITS).then_some(Reason::Idle)
    }

    fn addresses_to_listen_on(
        &mut self,
        now: Duration,
        snapshot: &Snapshot,
    ) -> Option<Vec<Address>> {
        let limit = self.limit.filter(|_| now >= self.watch.listen_from)?;
        if now >= self.watch.listen_from + limit {
            // Nobody came, so the refused connections were those of some other program.
            (self.watch.listen_from, self.watch.refusals) = (now + limit / 3, snapshot.refusals);
            return None;
        }
        // A second program at work may be another server, which is about to need the port.
        let active = snapshot.active(LONG_SLEEP);
        let may_only_poll =
            active.len() == 1 || active.iter().all(|process| process.activity != Activity::Busy);
        let is_worth_it = |(address, outcome, _): &(&Address, Outcome, Duration)| match address {
            _ if *outcome == Outcome::EndpointTaken => false,
            Address::Port(_) | Address::OtherNode => snapshot.refusals != self.watch.refusals,
            Address::Socket(_) => !active.is_empty(),
            Address::Unknown => false,
        };
        let dead = self.services.dead().filter(is_worth_it).map(|(address, ..)| address.clone());
        Some(dead.collect::<Vec<_>>()).filter(|addresses| may_only_poll && !addresses.is_empty())
    }
}
