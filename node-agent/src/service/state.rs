//! The state of a service. Events go in and actions come out; it has no effects of its own.

#[cfg(test)]
mod tests;

use super::Event;
use super::failure::{Culprit, Diagnosis, Trigger};
use super::group::{GroupState, Phase, Step};
use super::links::TICK;
use super::report::Facts;
use super::restarts::{PORT_TRIES, PORT_WAIT};
use super::stop::Stop;
use super::watch::Verdict;
use nix::sys::signal::Signal;
use slurm_vllm_control::ending::Outcome;
use slurm_vllm_control::messages::{End, FromAgent, LaunchId, ToAgent};
use slurm_vllm_gateway::probe::Counters;
use slurm_vllm_plan::service::{Listener, Plan, Role};
use slurm_vllm_plan::values::show_duration;
use slurm_vllm_plan::vllm::log::{self, Meaning, Stage};
use std::time::Duration;

/// What vLLM gets to shut down, beyond the draining that the script asked for.
const HEAD_GRACE: Duration = Duration::from_secs(5);
/// An exit this soon after an agent's TERM came of the same signal.
const SIGNAL_TIME: Duration = Duration::from_secs(10);
const SIGNAL_FIX: &str = "the service's processes on that node were sent TERM, as at a shutdown; if Slurm's --signal sent it, warn the script alone, with --signal=B:TERM or `scancel --batch`";
/// A failure like one that was reported this recently gets one line.
const REPEAT_TIME: Duration = Duration::from_secs(60);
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
    /// When each node's agent last got TERM.
    signalled_at: Vec<Option<Duration>>,
    restarts: u32,
    behind_gateway: bool,
    /// The report of each node that has been lost.
    lost_nodes: Vec<Option<String>>,
    last_reported: Option<(Diagnosis, Duration)>,
    /// How many replicas were last said to be serving.
    announced: usize,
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
            lost_nodes: vec![None; facts.nodes.len()],
            signalled_at: vec![None; facts.nodes.len()],
            last_reported: None,
            announced: 0,
            remaining: groups.len(),
            facts,
            groups,
            clock: Duration::ZERO,
            opened: false,
            ending: None,
            has_counters: false,
            busy_at: Duration::ZERO,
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

    pub fn serving(&self) -> impl Iterator<Item = &GroupState> {
        self.groups.iter().filter(|group| group.phase == Phase::Serving)
    }

    /// The counters of a group that is about to be stopped, which make those of its run complete.
    pub fn count_last(&mut self, index: usize, counters: Vec<Counters>) {
        let group = &mut self.groups[index];
        if counters.len() >= group.usage.len() {
            group.uncounted_runs = group.uncounted_runs.saturating_sub(1);
        }
        self.watched(index, Verdict::Counters(counters));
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
            FromAgent::Output { is_stderr, mut text, .. } if self.facts.shows_output => {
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
            FromAgent::Signalled => self.signalled_at[node] = Some(now),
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
            Some(Meaning::PortTaken { may_be_endpoint }) if group.phase != Phase::Serving => {
                let has_endpoint = group.plan.listener == Listener::Endpoint
                    && group.plan.launches[id.index].role == Role::Head;
                group.clues.add_taken_port(
                    id.index,
                    self.clock,
                    &line,
                    may_be_endpoint && has_endpoint,
                )
            }
            Some(Meaning::Listening) => {
                member.stage = Stage::Loaded;
                let holds = self.behind_gateway && self.facts.shows_output && !self.opened;
                if holds && group.held_lines.len() < MAX_HELD_LINES {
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
            group.was_signalled =
                self.signalled_at.iter().flatten().any(|at| self.clock - *at < SIGNAL_TIME);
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

    /// One report covers all that was on the node.
    fn lose(&mut self, node: usize, reason: &str) {
        if self.lost_nodes[node].is_some() {
            return;
        }
        let (mut struck, mut were_live) = (Vec::new(), Vec::new());
        for group in &mut self.groups {
            let there: Vec<usize> = (0..group.members.len())
                .filter(|launch| group.plan.launches[*launch].node == node)
                .collect();
            let Some(&launch) = there.first().filter(|_| !group.is_over()) else { continue };
            struck.push(group.index);
            were_live.extend(group.is_live().then_some(group.index));
            group.may_restart = false;
            there.iter().for_each(|launch| group.ended(*launch, Step::Gone, &mut self.actions));
            group.fail(Trigger::NodeLost { launch }, self.clock, &mut self.actions);
        }
        let groups: Vec<&GroupState> = struck.iter().map(|index| &self.groups[*index]).collect();
        let going_on = self.going_on();
        let report = self.facts.lost_node(&groups, node, reason, going_on.is_some());
        if let Some(going_on) = going_on.filter(|_| !were_live.is_empty()) {
            self.actions.push(Action::Say(format!("{report}\n{going_on}")));
        }
        self.lost_nodes[node] = Some(report);
        struck.into_iter().for_each(|index| self.settle(index));
    }

    /// The line for a service that outlives some of its replicas, unless none can serve again.
    fn going_on(&self) -> Option<String> {
        let comes_back = |group: &GroupState| {
            let has_a_restart = group.has_served && group.restarts.used < self.restarts;
            !group.is_over() && group.may_restart && has_a_restart && self.ending.is_none()
        };
        let left = self.groups.iter().filter(|group| group.is_live() || comes_back(group)).count();
        (left > 0).then(|| format!("going on with {left} of {} replicas", self.groups.len()))
    }

    /// Says how many replicas serve, once none is on its first start any more.
    fn announce_replicas(&mut self) {
        let (serving, all) = (self.serving().count(), self.groups.len());
        let is_starting = |group: &GroupState| !group.has_served && !group.is_over();
        if all == 1 || serving <= self.announced || self.groups.iter().any(is_starting) {
            return;
        }
        self.announced = serving;
        self.actions.push(Action::Say(match serving {
            _ if serving == all => format!("all {all} replicas are serving"),
            1 => format!("1 of {all} replicas is serving"),
            _ => format!("{serving} of {all} replicas are serving"),
        }));
    }

    fn watched(&mut self, index: usize, verdict: Verdict) {
        let (now, group) = (self.clock, &mut self.groups[index]);
        match verdict {
            Verdict::Ready { counters, unverified } if group.phase == Phase::Starting => {
                let again = group.has_served;
                group.serve(now, &mut self.actions);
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
                if !std::mem::replace(&mut self.opened, true) {
                    self.busy_at = now;
                    self.actions.extend([
                        Action::Output { is_stderr: true, text: held.concat() },
                        Action::Opened,
                    ]);
                } else if again {
                    self.actions.push(Action::Say(format!("{name} is serving again")));
                }
                self.announce_replicas();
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
            Verdict::Broken { reason, may_restart, rank } if group.is_live() => {
                group.may_restart &= may_restart;
                let rank = rank.map(|rank| rank as usize).filter(|rank| *rank < group.usage.len());
                let launch = group.launch_of(rank.unwrap_or(0)).unwrap_or(0);
                group.fail(Trigger::NoTokens { launch, rank, reason }, now, &mut self.actions);
            }
            _ => {}
        }
    }

    fn tick(&mut self) {
        self.clock += TICK;
        let patience = self.facts.patience;
        for index in 0..self.groups.len() {
            let group = &mut self.groups[index];
            group.restart_if_due(self.clock, &mut self.actions);
            // Progress may take two heartbeats to be heard of.
            if group.phase == Phase::Starting
                && !group.is_held
                && self.clock - group.progress_at
                    > patience + 2 * slurm_vllm_control::messages::HEARTBEAT
            {
                let (launch, stage) = group.slowest().unwrap_or_default();
                let reason =
                    format!("made no progress for {} while {stage}", show_duration(patience));
                group.fail(Trigger::NoProgress { launch, reason }, self.clock, &mut self.actions);
            }
            self.settle(index);
        }
        if self.serving().any(|group| group.is_sleeping) {
            self.busy_at = self.clock;
        }
        let can_tell = self.has_counters || self.behind_gateway;
        if let Some(limit) =
            self.facts.idle_timeout.filter(|_| self.opened && can_tell && self.ending.is_none())
            && self.clock - self.busy_at > limit + self.facts.sampling
        {
            self.actions
                .push(Action::Say(format!("no request for {}; stopping", show_duration(limit))));
            // The last samples of an idle service hold all that it has done.
            for group in self.groups.iter_mut().filter(|group| group.phase == Phase::Serving) {
                group.uncounted_runs -= u32::from(self.has_counters);
            }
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
        let node = group.plan.launches[diagnosis.launch].node;
        let is_shut_down = group.was_signalled && self.signalled_at[node].is_some();
        diagnosis.fix = diagnosis.fix.or(is_shut_down.then_some(SIGNAL_FIX));
        if let Some(next) = self.restart(index, &diagnosis) {
            return self.report(index, diagnosis, &next);
        }
        self.remaining -= 1;
        let lost = self.lost_nodes[node].as_ref().filter(|_| diagnosis.culprit == Culprit::Node);
        // A stop that came after the failure, as from a script's closing `kill`, does not undo it.
        if self.remaining == 0
            && (self.ending.is_none()
                || self.groups.iter().all(|group| group.phase == Phase::Failed))
        {
            let report = lost
                .cloned()
                .unwrap_or_else(|| self.facts.failure(&self.groups[index], &diagnosis));
            self.ending = Some(Ending::Failed(format!("error: {report}"), diagnosis.status));
        } else if let Some(going_on) = self.going_on().filter(|_| lost.is_none()) {
            self.report(index, diagnosis, &going_on);
        }
        self.announce_replicas();
    }

    /// Has a group that has failed start again, if it may, and gives the line that says so.
    fn restart(&mut self, index: usize, diagnosis: &Diagnosis) -> Option<String> {
        let group = &mut self.groups[index];
        if self.ending.is_some() || !group.may_restart {
            return None;
        }
        let (name, restarts) = (&group.plan.name, &mut group.restarts);
        let (wait, line) = if diagnosis.is_port_race && restarts.take_port_try() {
            let tries = restarts.port_tries;
            (
                PORT_WAIT,
                format!("{name} lost a race for a port; trying again ({tries} of {PORT_TRIES})"),
            )
        } else {
            let wait = restarts.take(if group.has_served { self.restarts } else { 0 })?;
            let (used, budget) = (restarts.used, self.restarts);
            (wait, format!("restarting {name} ({used} of {budget}) in {}", show_duration(wait)))
        };
        group.restart_at(self.clock + wait);
        Some(line)
    }

    /// Tells of a failure that the service outlives, and of what comes `next`. Replicas tend to
    /// fail alike, so only the first is told of in full.
    fn report(&mut self, index: usize, diagnosis: Diagnosis, next: &str) {
        let group = &self.groups[index];
        let is_repeat = self
            .last_reported
            .as_ref()
            .is_some_and(|(last, at)| self.clock - *at < REPEAT_TIME && diagnosis.repeats(last));
        let lines = if is_repeat {
            format!("{}, as above; {next}", self.facts.headline(group, &diagnosis))
        } else {
            let lines = format!("{}\n{next}", self.facts.failure(group, &diagnosis));
            self.last_reported = Some((diagnosis, self.clock));
            lines
        };
        self.actions.push(Action::Say(lines));
    }
}
