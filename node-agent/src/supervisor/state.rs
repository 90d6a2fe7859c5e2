//! The state of a service. Events go in and actions come out; it has no effects of its own.

use super::Event;
use super::failure::Trigger;
use super::group::{GroupState, Phase, Step};
use super::links::TICK;
use super::report::Facts;
use super::stop::Stop;
use super::watch::Verdict;
use crate::wire::{End, FromAgent, LaunchId, ToAgent};
use nix::sys::signal::Signal;
use slurm_vllm_plan::ending::Outcome;
use slurm_vllm_plan::service::{Plan, Role};
use slurm_vllm_plan::values::show_duration;
use slurm_vllm_plan::vllm::log::{self, Meaning, Stage};
use std::time::Duration;

/// What vLLM gets to shut down, beyond the draining that the script asked for.
const HEAD_GRACE: Duration = Duration::from_secs(5);
/// An exit this soon after an agent's TERM came of the same signal.
const SIGNAL_TIME: Duration = Duration::from_secs(10);
const SIGNAL_FIX: &str = "Slurm sent TERM to the job's steps, which SignalChildrenProcesses passes on to vLLM; warn the script alone, with --signal=B:TERM or `scancel --batch`";
const MAX_HELD_LINES: usize = 200;

#[derive(Debug, PartialEq)]
pub enum Action {
    Send(usize, ToAgent),
    /// Probe the group's server, and then watch it.
    Watch {
        group: usize,
        run: u32,
    },
    /// Its server may be about to listen.
    Wake(usize),
    Unwatch(usize),
    /// Stop watching it, and take it out of the gateway.
    Withdraw(usize),
    Say(String),
    Output {
        is_stderr: bool,
        text: String,
    },
    /// The first group serves.
    Opened,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Ending {
    Stopped(Stop),
    Idle,
    /// The report, and the status to exit with.
    Failed(String, i32),
}

impl Ending {
    pub fn outcome(&self) -> Outcome {
        match self {
            Self::Stopped(stop) => stop.outcome(),
            Self::Idle => Outcome::Idle,
            Self::Failed(..) => Outcome::Failed,
        }
    }
}

pub struct State {
    pub facts: Facts,
    pub groups: Vec<GroupState>,
    /// Advanced by ticks, so that it stands still while the job is suspended.
    pub clock: Duration,
    pub opened: bool,
    pub ending: Option<Ending>,
    /// Whether vLLM's counters can be read, and when it last had work.
    pub has_counters: bool,
    busy_at: Duration,
    signalled_at: Option<Duration>,
    restarts: u32,
    behind_gateway: bool,
    lost_nodes: Vec<bool>,
    /// How many groups are not over.
    remaining: usize,
    actions: Vec<Action>,
}

impl State {
    pub fn start(plan: Plan, facts: Facts) -> (Self, Vec<Action>) {
        let (behind_gateway, several) = (plan.needs_gateway(), plan.groups.len() > 1);
        let mut groups: Vec<GroupState> = plan
            .groups
            .into_iter()
            .enumerate()
            .map(|(index, group)| GroupState::new(index, group, several))
            .collect();
        let mut actions = Vec::new();
        for group in &mut groups {
            group.advance(&mut actions);
        }
        let state = Self {
            lost_nodes: vec![false; facts.nodes.len()],
            remaining: groups.len(),
            facts,
            groups,
            clock: Duration::ZERO,
            opened: false,
            ending: None,
            has_counters: false,
            busy_at: Duration::ZERO,
            signalled_at: None,
            restarts: plan.restarts,
            behind_gateway,
            actions: Vec::new(),
        };
        (state, actions)
    }

    pub fn is_over(&self) -> bool {
        self.remaining == 0
    }

    /// As vLLM's own: 0 after a signal once it serves.
    pub fn exit_status(&self) -> i32 {
        match &self.ending {
            Some(Ending::Failed(_, status)) => *status,
            Some(Ending::Stopped(stop))
                if !self.opened || *stop == Stop::Signal(Signal::SIGHUP) =>
            {
                stop.status_before_ready()
            }
            _ => 0,
        }
    }

    pub fn handle(&mut self, event: Event) -> Vec<Action> {
        match event {
            Event::Stop(stop) => self.stop(Ending::Stopped(stop)),
            Event::Agent(node, message) => self.heard(node, message),
            Event::Lost(node, reason) => self.lose(node, &reason),
            Event::Watched { group, run, verdict } if self.groups[group].run == run => {
                self.watched(group, verdict)
            }
            Event::Busy => self.busy_at = self.clock,
            Event::Tick => self.tick(),
            _ => {}
        }
        std::mem::take(&mut self.actions)
    }

    fn stop(&mut self, ending: Ending) {
        self.ending.get_or_insert(ending);
        for index in 0..self.groups.len() {
            self.groups[index].stop(self.facts.drain + HEAD_GRACE, self.clock, &mut self.actions);
            self.settle(index);
        }
    }

    /// The group of a launch, if that belongs to its current run.
    fn current(&mut self, id: LaunchId) -> Option<&mut GroupState> {
        self.groups
            .get_mut(id.group)
            .filter(|group| group.run == id.run && id.index < group.members.len())
    }

    fn heard(&mut self, node: usize, message: FromAgent) {
        let now = self.clock;
        match message {
            FromAgent::Remark(line) => {
                self.actions.push(Action::Say(format!("{}: {line}", self.facts.nodes[node])))
            }
            FromAgent::Output { is_stderr, mut text, .. } => {
                if self.behind_gateway && !self.opened {
                    text = text
                        .split_inclusive('\n')
                        .filter(|line| log::meaning(line) != Some(Meaning::Listening))
                        .collect();
                }
                self.actions.push(Action::Output { is_stderr, text });
            }
            FromAgent::Heartbeat(moved) => {
                for id in moved {
                    if let Some(group) =
                        self.current(id).filter(|group| !group.members[id.index].is_repeating)
                    {
                        group.progress_at = now;
                    }
                }
            }
            FromAgent::Notice { id, line } if self.current(id).is_some() => self.noticed(id, line),
            FromAgent::Signalled => self.signalled_at = Some(now),
            FromAgent::Exited { id, end, last_line, was_asked } if self.current(id).is_some() => {
                self.exited(id, end, last_line, was_asked)
            }
            FromAgent::Gone(id) if self.current(id).is_some() => {
                let group = &mut self.groups[id.group];
                match group.members[id.index].step {
                    Step::Retrying if group.members[id.index].was_deferred => {
                        group.members[id.index].step = Step::Pending;
                    }
                    Step::Retrying => group.start_member(id.index, &mut self.actions),
                    _ => group.ended(id.index, Step::Gone, &mut self.actions),
                }
                self.advance(id.group);
                self.settle(id.group);
            }
            _ => {}
        }
    }

    fn noticed(&mut self, id: LaunchId, line: String) {
        let group = &mut self.groups[id.group];
        let member = &mut group.members[id.index];
        match log::meaning(&line) {
            Some(Meaning::Stage(stage)) => {
                (member.stage, member.is_repeating) = (member.stage.max(stage), false)
            }
            Some(Meaning::GaveUpOnHead) => member.gave_up_on_head = true,
            Some(Meaning::Error { weight, fix }) => {
                group.clues.add(id.index, self.clock, weight, &line, fix)
            }
            Some(Meaning::Listening) => {
                member.stage = Stage::Loaded;
                if self.behind_gateway && !self.opened && group.held_lines.len() < MAX_HELD_LINES {
                    group.held_lines.push(line + "\n");
                }
                self.actions.push(Action::Wake(id.group));
            }
            Some(Meaning::RayStarted)
                if member.step == Step::Running
                    && group.plan.launches[id.index].role == Role::Ray =>
            {
                member.step = Step::Up;
                self.advance(id.group);
            }
            _ => {}
        }
    }

    fn exited(&mut self, id: LaunchId, end: End, last_line: String, was_asked: bool) {
        let group = &mut self.groups[id.group];
        let (launch, starting) = (&group.plan.launches[id.index], group.phase == Phase::Starting);
        let member = &mut group.members[id.index];
        if starting && launch.role == Role::Headless && std::mem::take(&mut member.gave_up_on_head)
        {
            (member.step, member.is_repeating) = (Step::Retrying, true);
            let node = &self.facts.nodes[launch.node];
            return self.actions.push(Action::Say(format!(
                "{node} stopped waiting for the head, which is still starting; starting it again"
            )));
        }
        // Ray's workers start beside their head, and wait only some seconds for it.
        let is_joining = starting && launch.role == Role::Ray && member.step == Step::Running;
        if is_joining && id.index > 0 && matches!(end, End::Status(_)) && !member.was_deferred {
            (member.step, member.was_deferred) = (Step::Retrying, true);
            return;
        }
        // Ranks follow a head that has been stopped, before they are asked to.
        let is_before_head =
            launch.role == Role::Head || end == End::Signal(Signal::SIGKILL as i32);
        let is_done = launch.role == Role::RayCheck && end == End::Status(0);
        group.ended(id.index, Step::Ending, &mut self.actions);
        if is_done {
            return self.advance(id.group);
        }
        // A script's `pkill` ends vLLM in good order or by its signal, just as it stops the service.
        let is_crash = match end {
            End::Signal(number) => [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]
                .iter()
                .all(|gentle| *gentle as i32 != number),
            _ => !matches!(self.ending, Some(Ending::Stopped(Stop::Signal(_)))),
        };
        // Once it has served, its last line may be a prompt, and the job's output is not private.
        let last_line = if group.has_served { String::new() } else { last_line };
        let trigger = Trigger::Exit { launch: id.index, end, last_line };
        if group.is_live() {
            group.was_signalled = self.signalled_at.is_some_and(|at| self.clock - at < SIGNAL_TIME);
        } else if is_crash && !was_asked && is_before_head {
            group.had_failed(trigger.clone(), self.clock);
        }
        group.fail(trigger, self.clock, &mut self.actions);
    }

    fn advance(&mut self, index: usize) {
        if self.groups[index].advance(&mut self.actions) {
            self.watched(index, Verdict::Ready { counters: Vec::new(), unverified: None });
        }
    }

    fn lose(&mut self, node: usize, reason: &str) {
        if std::mem::replace(&mut self.lost_nodes[node], true) {
            return;
        }
        for index in 0..self.groups.len() {
            let group = &mut self.groups[index];
            let there: Vec<usize> = (0..group.members.len())
                .filter(|launch| group.plan.launches[*launch].node == node)
                .collect();
            let Some(&launch) = there.first() else { continue };
            group.may_restart = false;
            there.iter().for_each(|launch| group.ended(*launch, Step::Gone, &mut self.actions));
            group.fail(
                Trigger::NodeLost { launch, reason: reason.into() },
                self.clock,
                &mut self.actions,
            );
            self.settle(index);
        }
    }

    fn watched(&mut self, index: usize, verdict: Verdict) {
        let (now, group) = (self.clock, &mut self.groups[index]);
        match verdict {
            Verdict::Ready { counters, unverified } if group.phase == Phase::Starting => {
                let again = group.has_served;
                group.serve(&mut self.actions);
                self.has_counters |= !counters.is_empty();
                group
                    .usage
                    .iter_mut()
                    .zip(counters)
                    .for_each(|(usage, counters)| usage.begin(counters, now));
                let (name, held) = (group.plan.name.clone(), std::mem::take(&mut group.held_lines));
                self.actions.extend(unverified.map(|why| {
                    Action::Say(format!(
                        "warning: {name} answers, but could not be asked for a token: {why}"
                    ))
                }));
                let serving =
                    self.groups.iter().filter(|group| group.phase == Phase::Serving).count();
                if !std::mem::replace(&mut self.opened, true) {
                    self.busy_at = now;
                    self.actions.extend([
                        Action::Output { is_stderr: true, text: held.concat() },
                        Action::Opened,
                    ]);
                } else if again {
                    self.actions.push(Action::Say(format!("{name} is serving again")));
                }
                if !again && serving == self.groups.len() && serving > 1 {
                    self.actions.push(Action::Say(format!("all {serving} replicas are serving")));
                }
            }
            Verdict::Counters(counters) => {
                self.has_counters |= !counters.is_empty();
                if group
                    .usage
                    .iter_mut()
                    .zip(counters)
                    .fold(false, |busy, (usage, counters)| usage.sample(counters, now) | busy)
                {
                    self.busy_at = now;
                }
            }
            Verdict::Sleeping(is_sleeping) => {
                (group.is_sleeping, self.busy_at) = (is_sleeping, now)
            }
            Verdict::Held(reason) => {
                group.is_held = true;
                let name = &group.plan.name;
                self.actions.push(Action::Say(format!("{name} takes no requests yet: {reason}")));
            }
            Verdict::Remark(words) => {
                self.actions.push(Action::Say(format!("{} {words}", group.plan.name)))
            }
            Verdict::Probing => group.usage.iter_mut().for_each(|usage| usage.expect_probe()),
            Verdict::Broken { reason, may_restart, .. } if group.is_live() => {
                group.may_restart &= may_restart;
                group.fail(
                    Trigger::NoTokens { launch: group.head().unwrap_or(0), reason },
                    now,
                    &mut self.actions,
                );
            }
            _ => {}
        }
    }

    fn tick(&mut self) {
        self.clock += TICK;
        let patience = self.facts.patience;
        for index in 0..self.groups.len() {
            let group = &mut self.groups[index];
            // Progress is heard of only with the next heartbeat but one.
            if group.phase == Phase::Starting
                && !group.is_held
                && self.clock - group.progress_at > patience + 2 * crate::agent::HEARTBEAT
            {
                let (launch, stage) = group.slowest().unwrap_or_default();
                let reason =
                    format!("made no progress for {} while {stage}", show_duration(patience));
                group.fail(Trigger::NoProgress { launch, reason }, self.clock, &mut self.actions);
            }
            self.settle(index);
        }
        if self.groups.iter().any(|group| group.is_sleeping && group.phase == Phase::Serving) {
            self.busy_at = self.clock;
        }
        let can_tell = self.has_counters || self.behind_gateway;
        if let Some(limit) =
            self.facts.idle_timeout.filter(|_| self.opened && can_tell && self.ending.is_none())
            && self.clock - self.busy_at > limit + self.facts.sampling
        {
            self.actions
                .push(Action::Say(format!("no request for {}; stopping", show_duration(limit))));
            self.stop(Ending::Idle);
        }
    }

    /// Decides what becomes of a group that has stopped.
    fn settle(&mut self, index: usize) {
        let group = &mut self.groups[index];
        if group.is_over() {
            return;
        }
        let diagnosis = group.settle(self.clock, &mut self.actions);
        if !group.is_over() {
            return;
        }
        // Where Slurm signals every process, the ranks may go before this one hears of the job's end.
        let is_excused = group.was_signalled && self.ending.is_some();
        let Some(mut diagnosis) = diagnosis.filter(|_| !is_excused) else {
            group.phase = Phase::Stopped;
            self.remaining -= 1;
            return;
        };
        diagnosis.fix = diagnosis.fix.or(group.was_signalled.then_some(SIGNAL_FIX));
        let report = self.facts.failure(group, &diagnosis);
        if self.ending.is_none()
            && group.has_served
            && group.may_restart
            && group.run < self.restarts
        {
            let line = format!(
                "{report}\nrestarting {} ({} of {})",
                group.plan.name,
                group.run + 1,
                self.restarts
            );
            self.actions.push(Action::Say(line));
            return group.restart(self.clock, &mut self.actions);
        }
        self.remaining -= 1;
        let others = self.groups.iter().filter(|group| group.is_live()).count();
        // A stop that came after the failure, as from a script's closing `kill`, does not undo it.
        if self.remaining == 0
            && (self.ending.is_none()
                || self.groups.iter().all(|group| group.phase == Phase::Failed))
        {
            self.ending = Some(Ending::Failed(format!("error: {report}"), diagnosis.status));
        } else if others > 0 {
            self.actions.push(Action::Say(format!(
                "{report}\ngoing on with {others} of {} replicas",
                self.groups.len()
            )));
        }
    }
}
