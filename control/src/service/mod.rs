//! The state of a service, from before its first agent to its exit status.
//!
//! | File | Decides |
//! |---|---|
//! | `nodes` | when a node is silent, back or lost |
//! | `placing` | when groups are put on nodes, and what those claim |
//! | `preparing` | when a placed group gets its files and its plan |
//! | `group`, `launches` | how a group's launches start and stop |
//! | `extra` | the same for the replicas of an extra job, and when they go |
//! | `failure`, `recovery`, `restarts` | whom to blame, and what becomes of a failed group |
//! | `report`, `usage` | the words and the stored record |

mod events;
mod extra;
mod failure;
mod group;
mod launches;
mod nodes;
mod placing;
mod preparing;
mod recovery;
mod report;
mod restarts;
mod usage;

pub use events::{Action, Copied, Event, Finding, Inspection, Route, Started, Stop, Work};
pub use extra::HOME_SILENCE;
pub use nodes::SILENT_AFTER;
pub use report::bar;
pub use usage::Counters;

use crate::ending::Outcome;
use crate::messages::{FromAgent, HEARTBEAT, measuring_period};
use crate::scaling::{Scaler, Settings};
use extra::ExtraJob;
use failure::{Diagnosis, Trigger};
use group::{GroupState, Phase, Presence};
use nix::sys::signal::Signal;
use nodes::NodeState;
use placing::Placing;
use slurm_vllm_plan::ids::{GroupId, NodeId};
use slurm_vllm_plan::service::{Arrangement, Group, Host, Listener, Pool, Ports};
use slurm_vllm_plan::values::show_duration;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

pub const TICK: Duration = Duration::from_millis(250);
/// What vLLM gets to shut down, beyond the draining that the script asked for.
const HEAD_GRACE: Duration = Duration::from_secs(5);

/// What is known before the first agent starts.
#[derive(Debug, Clone, Default)]
pub struct Facts {
    pub job: u32,
    pub service: String,
    pub hosts: BTreeMap<NodeId, Host>,
    pub log_dir: PathBuf,
    /// How long a node may take to answer, and a start may go without progress.
    pub patience: Duration,
    /// How long a silent node is waited for.
    pub silence_limit: Duration,
    pub idle_timeout: Option<Duration>,
    /// How old vLLM's counters can be.
    pub sampling: Duration,
    /// vLLM's `--shutdown-timeout`.
    pub drain: Duration,
    /// Whether the head's output is passed on, as that of the script's own `vllm serve` is.
    pub shows_output: bool,
    /// Whether the request rules out replicas, so that a lost node ends the start at once.
    pub is_one_group: bool,
    /// Whether it has work to finish, so that any other end cuts that off.
    pub is_batch: bool,
    /// The fewest GPUs that the job has on any node.
    pub fewest_gpus: u32,
    /// For a service with a range of instances.
    pub scaling: Option<Settings>,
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

/// How far the service's own endpoint has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Endpoint {
    Closed,
    Opening,
    Open,
    /// A group has served, or the gateway takes requests for one that it will have started.
    Ready,
}

pub struct State {
    facts: Facts,
    /// Advanced by ticks.
    clock: Duration,
    nodes: BTreeMap<NodeId, NodeState>,
    /// What `srun` has printed, for when it fails.
    srun_lines: Vec<String>,
    /// The first node whose agent went away unasked.
    lost_node: Option<NodeId>,
    inspection: Option<Box<Inspection>>,
    placing: Placing,
    arrangement: Option<Arrangement>,
    /// The nodes that groups have been put on.
    pool: Pool,
    ports: Ports,
    /// The number of the latest [`Action::CopyFiles`].
    ticket: u32,
    endpoint: Endpoint,
    /// In the order of their ids.
    groups: Vec<GroupState>,
    /// How many of them are not over.
    remaining: usize,
    ending: Option<Ending>,
    /// Whether vLLM's counters can be read, and when it last had work.
    has_counters: bool,
    /// Whether vLLM itself has listened on the script's endpoint, which it does before our token.
    has_listened: bool,
    busy_at: Duration,
    last_reported: Option<(Diagnosis, Duration)>,
    /// How many replicas were last said to be serving.
    announced: usize,
    scaler: Option<Scaler>,
    /// The extra jobs that have started, until nothing of ours runs in them.
    extra: BTreeMap<u32, ExtraJob>,
    actions: Vec<Action>,
}

/// How to reach a group's API server.
pub struct Server<'a> {
    pub group: &'a Group,
    pub listener: &'a Listener,
    /// Where the agent on its node takes tunnels to it.
    pub tunnel: Option<SocketAddr>,
}

impl State {
    pub fn new(facts: Facts) -> Self {
        Self {
            nodes: facts.hosts.keys().map(|id| (*id, NodeState::new(Duration::ZERO))).collect(),
            scaler: facts.scaling.clone().map(Scaler::new),
            extra: BTreeMap::new(),
            facts,
            clock: Duration::ZERO,
            srun_lines: Vec::new(),
            lost_node: None,
            inspection: None,
            placing: Placing::default(),
            arrangement: None,
            pool: Pool::new(),
            ports: Ports::default(),
            ticket: 0,
            endpoint: Endpoint::Closed,
            groups: Vec::new(),
            remaining: 0,
            ending: None,
            has_counters: false,
            has_listened: false,
            busy_at: Duration::ZERO,
            last_reported: None,
            announced: 0,
            actions: Vec::new(),
        }
    }

    pub fn handle(&mut self, event: Event) -> Vec<Action> {
        // Heartbeats and output are most events, and never bring a start further.
        let is_routine = matches!(
            event,
            Event::Agent(
                _,
                FromAgent::Heartbeat(_) | FromAgent::Output { .. } | FromAgent::Notice { .. }
            ) | Event::Watched { .. }
        );
        match event {
            Event::Joined(node, route) => self.joined(node, route),
            Event::Agent(node, message) => self.heard(node, message),
            Event::Lost(node, reason) => self.lose(node, &reason),
            Event::SrunSaid { job, line, failed } => self.srun_said(job, line, failed),
            Event::SrunEnded(nodes) => self.srun_ended(nodes),
            Event::Inspected(inspection) => self.inspected(inspection),
            Event::Files { ticket, nodes, outcome } => self.copied(ticket, nodes, outcome),
            Event::EndpointOpened => self.endpoint_opened(),
            Event::Failed(reason) => self.fail(&reason),
            Event::Watched { group, run, finding } if self.groups[group.index()].run == run => {
                self.watched(group, finding)
            }
            Event::Watched { .. } => {}
            Event::Traffic { sent, is_busy } => self.count_traffic(sent, is_busy),
            Event::Work(work) => self.sample(&work),
            Event::JobStarted(started) => self.job_started(started),
            Event::Scaling(news) => self.scale(news),
            Event::Stop(stop) => self.stop(Ending::Stopped(stop)),
            Event::Tick => self.tick(),
        }
        if !is_routine {
            self.place_groups();
            self.mind_jobs();
            self.ask_for_files();
        }
        std::mem::take(&mut self.actions)
    }

    pub fn facts(&self) -> &Facts {
        &self.facts
    }

    pub fn clock(&self) -> Duration {
        self.clock
    }

    pub fn arrangement(&self) -> Option<&Arrangement> {
        self.arrangement.as_ref()
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    pub fn groups(&self) -> impl ExactSizeIterator<Item = &Group> {
        self.groups.iter().map(|state| &state.group)
    }

    /// The groups that serve, or may yet.
    pub fn unended_groups(&self) -> Vec<GroupId> {
        self.groups.iter().filter(|state| !state.is_over()).map(|state| state.group.id).collect()
    }

    /// `None` until the group has its plan.
    pub fn server(&self, group: GroupId) -> Option<Server<'_>> {
        let state = self.groups.get(group.index())?;
        let (listener, head) = (state.listener.as_ref()?, state.group.head());
        Some(Server { group: &state.group, listener, tunnel: self.tunnel_address(head) })
    }

    /// The groups that take requests, each with its run and whether it has lately printed an error.
    pub fn serving_runs(&self) -> impl Iterator<Item = (GroupId, u32, bool)> {
        self.serving().map(|state| (state.group.id, state.run, state.clues.any(self.clock)))
    }

    /// Whether an idle service can be told from a busy one.
    pub fn sees_traffic(&self) -> bool {
        self.has_counters || self.has_gateway()
    }

    pub fn ending(&self) -> Option<&Ending> {
        self.ending.as_ref()
    }

    pub fn is_over(&self) -> bool {
        self.ending.is_some() && self.remaining == 0
    }

    /// As vLLM's own: 0 after a signal once it serves.
    pub fn exit_status(&self) -> i32 {
        match &self.ending {
            Some(Ending::Failed(_, status)) => *status,
            Some(Ending::Stopped(Stop::Finished)) => 0,
            Some(Ending::Stopped(stop)) if self.facts.is_batch => stop.status_before_ready(),
            Some(Ending::Stopped(stop @ Stop::Signal(Signal::SIGHUP))) => {
                stop.status_before_ready()
            }
            // The script may have had its answers already.
            Some(Ending::Stopped(Stop::Signal(_))) if self.has_listened => 0,
            Some(Ending::Stopped(stop)) if !self.has_served() => stop.status_before_ready(),
            _ => 0,
        }
    }

    /// What the script's wrapper is told.
    pub fn outcome(&self) -> Outcome {
        match &self.ending {
            Some(Ending::Stopped(Stop::Dismissed | Stop::ScriptEnded)) if self.facts.is_batch => {
                Outcome::Failed
            }
            ending => ending.as_ref().map_or(Outcome::Signalled, Ending::outcome),
        }
    }

    fn has_served(&self) -> bool {
        self.endpoint == Endpoint::Ready
    }

    fn has_gateway(&self) -> bool {
        self.arrangement.as_ref().is_some_and(|arrangement| arrangement.has_gateway)
    }

    fn serving(&self) -> impl Iterator<Item = &GroupState> {
        let serves = |state: &&GroupState| {
            (&state.phase, state.presence) == (&Phase::Serving, Presence::Here)
        };
        self.groups.iter().filter(serves)
    }

    fn group_ids(&self) -> impl Iterator<Item = GroupId> + use<> {
        (0..self.groups.len() as u32).map(GroupId)
    }

    fn say(&mut self, lines: String) {
        self.actions.push(Action::Say(lines));
    }

    /// Ends the service for a reason that is no one group's.
    fn fail(&mut self, reason: &str) {
        let report = match self.placing.earlier_failure {
            Some(earlier) => format!("error: {earlier}: {reason}"),
            None => format!("error: {reason}"),
        };
        self.stop(Ending::Failed(report, 1));
    }

    fn stop(&mut self, ending: Ending) {
        self.ending.get_or_insert(ending);
        for id in self.group_ids() {
            let head_grace = self.facts.drain + HEAD_GRACE;
            self.groups[id.index()].stop(head_grace, self.clock, &mut self.actions);
            self.settle(id);
        }
    }

    fn count_traffic(&mut self, sent: Vec<u64>, is_busy: bool) {
        let mut has_grown = false;
        for (state, sent) in self.groups.iter_mut().zip(sent) {
            // A gateway that has closed has forgotten its counts.
            let before = state.sent.unwrap_or(0);
            has_grown |= sent > before;
            state.sent = Some(sent.max(before));
        }
        if is_busy || has_grown {
            self.busy_at = self.clock;
        }
    }

    fn tick(&mut self) {
        self.clock += TICK;
        self.mind_nodes();
        let (now, patience) = (self.clock, self.facts.patience);
        for id in self.group_ids() {
            let state = &mut self.groups[id.index()];
            state.restart_if_due(now, &mut self.actions);
            // Progress is heard of with the heartbeat that follows its measurement.
            let is_stuck = state.phase == Phase::Starting
                && state.presence == Presence::Here
                && !state.is_held
                && !state.waits_for_script()
                && now - state.progress_at > patience + measuring_period(patience) + HEARTBEAT;
            if is_stuck {
                let (launch, stage) = state.slowest().unwrap_or_default();
                let reason =
                    format!("made no progress for {} while {stage}", show_duration(patience));
                state.fail(Trigger::NoProgress { launch, reason }, now, &mut self.actions);
            }
            self.settle(id);
        }
        self.stop_if_idle();
    }

    fn stop_if_idle(&mut self) {
        // Nobody can tell what a server that is out of reach is doing.
        let is_hidden = |state: &GroupState| state.presence != Presence::Here && !state.is_over();
        if self.serving().any(|state| state.is_sleeping)
            || self.serving().next().is_none() && self.groups.iter().any(is_hidden)
        {
            self.busy_at = self.clock;
        }
        let may_stop = self.has_served() && self.sees_traffic() && self.ending.is_none();
        let Some(limit) = self.facts.idle_timeout.filter(|_| may_stop) else { return };
        if self.clock - self.busy_at > limit + self.facts.sampling {
            self.say(format!("no request for {}; stopping", show_duration(limit)));
            // The last samples of an idle service hold all that it has done.
            for state in self.groups.iter_mut().filter(|state| state.phase == Phase::Serving) {
                state.uncounted_runs =
                    state.uncounted_runs.saturating_sub(u32::from(self.has_counters));
            }
            self.stop(Ending::Idle);
        }
    }
}
