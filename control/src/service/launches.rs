//! What the agents and the watches say about a group's launches.

use super::failure::Trigger;
use super::group::{GroupState, LaunchPhase, Phase, Presence};
use super::{Action, Ending, Endpoint, Finding, State, Stop};
use crate::messages::{End, FromAgent, LaunchId};
use nix::sys::signal::Signal;
use slurm_vllm_plan::ids::GroupId;
use slurm_vllm_plan::service::{Listener, Role};
use slurm_vllm_plan::vllm::log::{self, Meaning, Stage};
use std::time::Duration;

/// An exit this soon after an agent's TERM came of the same signal.
const SIGNAL_TIME: Duration = Duration::from_secs(10);
const MAX_HELD_LINES: usize = 200;

impl State {
    /// The group of a launch, if that belongs to its current run.
    fn current(&mut self, id: LaunchId) -> Option<&mut GroupState> {
        let state = self.groups.get_mut(id.group.index());
        state.filter(|state| state.run == id.run && id.index < state.members.len())
    }

    /// A script may wait for the line that says its server listens, but the gateway does so later.
    fn holds_listening_lines(&self) -> bool {
        self.has_gateway() && self.facts.shows_output && !self.has_served()
    }

    pub(super) fn heard_of_launch(&mut self, message: FromAgent) {
        let now = self.clock;
        match message {
            FromAgent::Output { is_stderr, mut text, .. } if self.facts.shows_output => {
                if self.holds_listening_lines() {
                    let lines = text.split_inclusive('\n');
                    text =
                        lines.filter(|it| log::meaning(it) != Some(Meaning::Listening)).collect();
                }
                self.actions.push(Action::Output { is_stderr, text });
            }
            FromAgent::Heartbeat(moved) => {
                for id in moved {
                    let state = self.current(id).filter(|it| !it.members[id.index].is_repeating);
                    state.into_iter().for_each(|state| state.progress_at = now);
                }
            }
            FromAgent::Notice { id, line } if self.current(id).is_some() => self.noticed(id, line),
            FromAgent::Exited { id, end, last_line, was_asked } if self.current(id).is_some() => {
                self.exited(id, end, last_line, was_asked)
            }
            FromAgent::Gone(id) if self.current(id).is_some() => {
                let state = &mut self.groups[id.group.index()];
                let member = &mut state.members[id.index];
                match member.phase {
                    LaunchPhase::Retrying if state.phase != Phase::Starting => {
                        state.ended(id.index, LaunchPhase::Gone, &mut self.actions)
                    }
                    LaunchPhase::Retrying if member.was_deferred => {
                        member.phase = LaunchPhase::Pending
                    }
                    LaunchPhase::Retrying => state.start_member(id.index, &mut self.actions),
                    _ => state.ended(id.index, LaunchPhase::Gone, &mut self.actions),
                }
                self.advance(id.group);
                self.settle(id.group);
            }
            _ => {}
        }
    }

    fn noticed(&mut self, id: LaunchId, line: String) {
        let holds = self.holds_listening_lines();
        let state = &mut self.groups[id.group.index()];
        let member = &mut state.members[id.index];
        match log::meaning(&line) {
            Some(Meaning::Stage(stage)) => {
                (member.stage, member.is_repeating) = (member.stage.max(stage), false)
            }
            Some(Meaning::GaveUpOnHead) => member.gave_up_on_head = true,
            Some(Meaning::Error { weight, fix }) => {
                state.clues.add(id.index, self.clock, weight, &line, fix)
            }
            Some(Meaning::PortTaken { may_be_endpoint }) if state.phase != Phase::Serving => {
                let has_endpoint = state.listener == Some(Listener::Endpoint)
                    && state.launches[id.index].role == Role::Head;
                state.clues.add_taken_port(
                    id.index,
                    self.clock,
                    &line,
                    may_be_endpoint && has_endpoint,
                )
            }
            Some(Meaning::Listening) => {
                member.stage = Stage::Loaded;
                self.has_listened |= state.listener == Some(Listener::Endpoint)
                    && state.launches[id.index].role == Role::Head;
                if holds && state.held_lines.len() < MAX_HELD_LINES {
                    state.held_lines.push(line + "\n");
                }
                self.actions.push(Action::Wake(id.group));
            }
            Some(Meaning::RayStarted)
                if member.phase == LaunchPhase::Running
                    && state.launches[id.index].role == Role::Ray =>
            {
                member.phase = LaunchPhase::Up;
                self.advance(id.group);
            }
            _ => {}
        }
    }

    fn exited(&mut self, id: LaunchId, end: End, last_line: String, was_asked: bool) {
        let state = &mut self.groups[id.group.index()];
        let (launch, starting) = (&state.launches[id.index], state.phase == Phase::Starting);
        let member = &mut state.members[id.index];
        if starting && launch.role == Role::Headless && std::mem::take(&mut member.gave_up_on_head)
        {
            (member.phase, member.is_repeating) = (LaunchPhase::Retrying, true);
            let node = self.facts.name(launch.node);
            return self.actions.push(Action::Say(format!(
                "{node} stopped waiting for the head, which is still starting; starting it again"
            )));
        }
        // Ray's workers start beside their head, and wait only some seconds for it.
        let is_joining =
            starting && launch.role == Role::Ray && member.phase == LaunchPhase::Running;
        if is_joining && id.index > 0 && matches!(end, End::Status(_)) && !member.was_deferred {
            (member.phase, member.was_deferred) = (LaunchPhase::Retrying, true);
            return;
        }
        // Ranks follow a head that has been stopped, before they are asked to.
        let is_before_head =
            launch.role == Role::Head || end == End::Signal(Signal::SIGKILL as i32);
        let is_done = launch.role == Role::RayCheck && end == End::Status(0);
        state.ended(id.index, LaunchPhase::Ending, &mut self.actions);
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
        let last_line = if state.has_served { String::new() } else { last_line };
        let trigger = Trigger::Exit { launch: id.index, end, last_line };
        if state.is_live() {
            state.was_signalled = self
                .nodes
                .values()
                .filter_map(|node| node.signalled_at)
                .any(|at| self.clock - at < SIGNAL_TIME);
        } else if is_crash && !was_asked && is_before_head {
            state.had_failed(trigger.clone(), self.clock);
        }
        state.fail(trigger, self.clock, &mut self.actions);
    }

    fn advance(&mut self, id: GroupId) {
        if self.groups[id.index()].advance(&mut self.actions) {
            self.watched(id, Finding::Ready { counters: Vec::new(), unverified: None });
        }
    }

    pub(super) fn watched(&mut self, id: GroupId, finding: Finding) {
        let (now, state) = (self.clock, &mut self.groups[id.index()]);
        match finding {
            Finding::Ready { counters, unverified } if state.phase == Phase::Starting => {
                let again = state.has_served;
                state.serve(now, &mut self.actions);
                self.has_counters |= !counters.is_empty();
                state
                    .usage
                    .iter_mut()
                    .zip(counters)
                    .for_each(|(usage, counters)| usage.begin(counters, now));
                let (name, held) =
                    (state.group.name.clone(), std::mem::take(&mut state.held_lines));
                self.actions.extend(unverified.map(|why| {
                    Action::Say(format!(
                        "warning: {name} answers, but could not be asked for a token: {why}"
                    ))
                }));
                if std::mem::replace(&mut self.endpoint, Endpoint::Ready) != Endpoint::Ready {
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
            Finding::Resumed if state.presence == Presence::Returning => {
                state.presence = Presence::Here;
                if state.phase == Phase::Serving && state.group.is_replica() {
                    self.actions
                        .push(Action::Say(format!("{} is serving again", state.group.name)));
                }
            }
            Finding::LastCounters(counters) => {
                // They make the counts of this run complete.
                if counters.len() >= state.usage.len() {
                    state.uncounted_runs = state.uncounted_runs.saturating_sub(1);
                }
                self.watched(id, Finding::Counters(counters));
            }
            Finding::Counters(counters) => {
                self.has_counters |= !counters.is_empty();
                if state
                    .usage
                    .iter_mut()
                    .zip(counters)
                    .fold(false, |busy, (usage, counters)| usage.sample(counters, now) | busy)
                {
                    self.busy_at = now;
                }
            }
            Finding::Sleeping(is_sleeping) => {
                (state.is_sleeping, self.busy_at) = (is_sleeping, now)
            }
            Finding::Held(reason) => {
                state.is_held = true;
                let name = &state.group.name;
                self.actions.push(Action::Say(format!("{name} takes no requests yet: {reason}")));
            }
            Finding::Waiting => state.is_held = true,
            Finding::Remark(words) => {
                self.actions.push(Action::Say(format!("{} {words}", state.group.name)))
            }
            Finding::Probing => state.usage.iter_mut().for_each(|usage| usage.expect_probe()),
            Finding::Unfit(reason) => {
                self.job_of(id).into_iter().for_each(|job| job.is_unfit = true);
                self.watched(id, Finding::Broken { reason, may_restart: false, rank: None });
            }
            Finding::Broken { reason, may_restart, rank } if state.runs() => {
                state.may_restart &= may_restart;
                let rank = rank.map(|rank| rank as usize).filter(|rank| *rank < state.usage.len());
                let launch = state.launch_of(rank.unwrap_or(0)).unwrap_or(0);
                state.fail(Trigger::NoTokens { launch, rank, reason }, now, &mut self.actions);
            }
            _ => {}
        }
    }
}
