//! The life of a node: it joins, is prepared, may go silent and come back, and may be lost.

use super::group::Presence;
use super::{Action, Ending, HOME_SILENCE, Route, State};
use crate::messages::{FromAgent, HEARTBEAT, ToAgent};
use crate::scaling::News;
use slurm_vllm_plan::ids::{GroupId, NodeId};
use slurm_vllm_plan::service::NodeReport;
use slurm_vllm_plan::values::show_duration;
use std::net::SocketAddr;
use std::time::Duration;

/// After this long with no word from a node, its requests go elsewhere.
pub const SILENT_AFTER: Duration = Duration::from_secs(12);
/// After this long, a node may be on its way to being silent.
const QUIET_AFTER: Duration = HEARTBEAT.saturating_mul(3);
/// When to say which nodes a start is waiting for.
const REMARK_AFTER: Duration = Duration::from_secs(10);
const MOST_NAMED: usize = 8;
const MOST_SRUN_LINES: usize = 8;

#[derive(Debug, Clone, PartialEq)]
pub enum NodePhase {
    /// Its agent has not connected yet.
    Awaited,
    Joined,
    Surveying,
    /// It is free to be given groups.
    Reported(Box<NodeReport>),
    Claiming,
    /// It holds its GPUs and ports, but may lack files.
    Claimed,
    /// With the ticket of the order to copy.
    Copying(u32),
    Ready,
    /// No group needs it.
    Dismissed,
    /// With the report that says why.
    Lost(String),
}

pub struct NodeState {
    pub phase: NodePhase,
    /// When the phase began.
    pub since: Duration,
    pub route: Option<Route>,
    pub heard_at: Duration,
    pub is_silent: bool,
    /// When its agent last got TERM.
    pub signalled_at: Option<Duration>,
    /// The job's GPUs on it, once it has reported.
    pub gpus: Option<Vec<String>>,
    pub agent_port: Option<u16>,
    /// The groups that have been put on it.
    pub groups: Vec<GroupId>,
}

impl NodeState {
    pub fn new(now: Duration) -> Self {
        Self {
            phase: NodePhase::Awaited,
            since: now,
            route: None,
            heard_at: now,
            is_silent: false,
            signalled_at: None,
            gpus: None,
            agent_port: None,
            groups: Vec::new(),
        }
    }

    pub fn enter(&mut self, phase: NodePhase, now: Duration) {
        (self.phase, self.since) = (phase, now);
    }

    pub fn is_gone(&self) -> bool {
        matches!(self.phase, NodePhase::Dismissed | NodePhase::Lost(_))
    }

    pub fn is_connected(&self) -> bool {
        self.route.is_some() && !self.is_gone()
    }

    pub fn is_quiet(&self, now: Duration) -> bool {
        self.is_connected() && now - self.heard_at > QUIET_AFTER
    }

    pub fn is_usable(&self) -> bool {
        self.phase == NodePhase::Ready && !self.is_silent
    }

    fn owes_an_answer(&self) -> bool {
        matches!(self.phase, NodePhase::Awaited | NodePhase::Surveying | NodePhase::Claiming)
    }
}

fn by_job(ids: &[NodeId]) -> impl Iterator<Item = &[NodeId]> {
    ids.chunk_by(|a, b| a.job == b.job)
}

impl State {
    /// Whether some agent will not end by being dismissed, so that its Slurm step may linger.
    pub fn has_absent_nodes(&self) -> bool {
        let is_absent = |node: &NodeState| node.route.is_none() || node.is_silent;
        let mut nodes = self.nodes.iter();
        self.lost_node.is_some()
            || nodes.any(|(id, node)| is_absent(node) && (self.is_home(*id) || !node.is_gone()))
    }

    /// A node that a failed service was missing, and for whose loss Slurm may requeue the job.
    pub fn missing_node(&self) -> Option<&str> {
        let silent = self.home_nodes().find(|(_, node)| node.is_silent && !node.is_gone());
        let missing = self.lost_node.or(silent.map(|(id, _)| *id));
        let has_failed = matches!(self.ending, Some(Ending::Failed(..)));
        missing.filter(|_| has_failed).map(|id| self.facts.name(id))
    }

    pub(super) fn node(&mut self, id: NodeId) -> &mut NodeState {
        self.nodes.get_mut(&id).expect("events name only the service's own nodes")
    }

    pub(super) fn nodes_where(&self, test: impl Fn(&NodeState) -> bool) -> Vec<NodeId> {
        self.nodes.iter().filter(|(_, node)| test(node)).map(|(id, _)| *id).collect()
    }

    pub(super) fn tunnel_address(&self, id: NodeId) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.pool.get(&id)?.address(), self.nodes[&id].agent_port?))
    }

    pub(super) fn joined(&mut self, id: NodeId, route: Route) {
        let now = self.clock;
        let node = self.node(id);
        match node.phase {
            NodePhase::Awaited => {
                (node.route, node.heard_at) = (Some(route), now);
                node.enter(NodePhase::Joined, now);
                if self.inspection.is_some() {
                    self.survey(id);
                }
            }
            NodePhase::Dismissed | NodePhase::Lost(_) => {
                node.route = Some(route);
                self.actions.push(Action::Dismiss(id));
            }
            // It knows nothing of what the first one was told.
            _ => self.lose(id, "a second agent has taken the place of its own"),
        }
    }

    /// Has the node let go of any claim, and say what it has.
    pub(super) fn survey(&mut self, id: NodeId) {
        let now = self.clock;
        self.node(id).enter(NodePhase::Surveying, now);
        self.actions.push(Action::Send(id, ToAgent::Survey));
    }

    pub(super) fn heard(&mut self, id: NodeId, message: FromAgent) {
        let now = self.clock;
        let node = self.node(id);
        if !node.is_connected() {
            return;
        }
        let silence = now - std::mem::replace(&mut node.heard_at, now);
        if std::mem::take(&mut node.is_silent) {
            self.came_back(id, silence);
        }
        match message {
            FromAgent::Report(report) => self.reported(id, report),
            FromAgent::Claimed { ports, agent_port, spare } => {
                self.claimed(id, ports, agent_port, spare)
            }
            FromAgent::Refused { reason, contested: true } if self.is_home(id) => {
                self.contested(id, &reason)
            }
            FromAgent::Refused { reason, .. } => {
                self.give_up(&[id], format!("{}: {reason}", self.facts.name(id)))
            }
            FromAgent::Reached => self.reached(id),
            FromAgent::Remark(line) => self.say(format!("{}: {line}", self.facts.name(id))),
            FromAgent::Signalled if self.is_home(id) => self.node(id).signalled_at = Some(now),
            FromAgent::Signalled => self.scale(News::Warned(id.job)),
            about_a_launch => self.heard_of_launch(about_a_launch),
        }
    }

    /// Finds the nodes that have been silent, or have owed an answer, for too long.
    pub(super) fn mind_nodes(&mut self) {
        let (now, limit, patience) = (self.clock, self.facts.silence_limit, self.facts.patience);
        let silent_for = |node: &NodeState, time| node.is_connected() && now - node.heard_at > time;
        for id in self.nodes_where(|node| silent_for(node, limit)) {
            self.lose_to_silence(id, limit);
        }
        for id in self.nodes_where(|node| silent_for(node, HOME_SILENCE)) {
            if !self.is_home(id) {
                self.lose_to_silence(id, HOME_SILENCE);
            }
        }
        let silent = self.nodes_where(|node| !node.is_silent && silent_for(node, SILENT_AFTER));
        self.went_silent(&silent);
        if self.ending.is_some() {
            return;
        }
        let late = self.nodes_where(|node| node.owes_an_answer() && now - node.since > patience);
        for late in by_job(&late) {
            let report = format!(
                "{} did not answer within {}; check those nodes, or raise the timeout option{}",
                self.names(late),
                show_duration(patience),
                self.srun_output(late[0].job)
            );
            self.give_up(late, report);
        }
        let slow =
            self.nodes_where(|node| node.owes_an_answer() && now - node.since == REMARK_AFTER);
        for slow in by_job(&slow) {
            self.say(format!("waiting for {}{}", self.names(slow), self.srun_output(slow[0].job)));
        }
    }

    pub(super) fn lose_to_silence(&mut self, id: NodeId, silence: Duration) {
        self.lose(id, &format!("it has been silent for {}", show_duration(silence)));
    }

    fn went_silent(&mut self, ids: &[NodeId]) {
        // A lone group has nowhere else to send requests, and its other ranks may still serve them.
        let has_others = self.has_replicas();
        let (now, is_going_on) = (self.clock, self.ending.is_none());
        for &id in ids {
            let node = self.node(id);
            node.is_silent = true;
            for group in node.groups.clone() {
                let state = &mut self.groups[group.index()];
                let was_away = std::mem::replace(&mut state.presence, Presence::Away);
                if was_away != Presence::Away && state.runs() {
                    let leave = if has_others { Action::Suspend } else { Action::Unwatch };
                    self.actions.push(leave(group));
                }
            }
            let node = self.node(id);
            if has_others && matches!(node.phase, NodePhase::Copying(_) | NodePhase::Ready) {
                node.enter(NodePhase::Claimed, now);
                self.actions.push(Action::LeaveBehind(id));
            }
        }
        for ids in by_job(ids).filter(|_| is_going_on) {
            let limit = self.facts.silence_limit;
            let limit = if self.is_home(ids[0]) { limit } else { limit.min(HOME_SILENCE) };
            let line = super::report::silence(&self.names(ids), ids.len(), has_others, limit);
            self.say(line);
        }
    }

    fn came_back(&mut self, id: NodeId, silence: Duration) {
        if self.ending.is_none() {
            self.say(format!("{} is back after {}", self.facts.name(id), show_duration(silence)));
            self.ask_for_files();
            self.use_nodes(&[id]);
        }
    }

    pub(super) fn srun_said(&mut self, job: u32, line: String, mut failed: Vec<NodeId>) {
        let lines = match self.is_home(NodeId { job, index: 0 }) {
            true => Some(&mut self.srun_lines),
            false => self.extra.get_mut(&job).map(|extra| &mut extra.srun_lines),
        };
        if let Some(lines) = lines.filter(|lines| lines.len() < MOST_SRUN_LINES) {
            lines.push(line);
        }
        // An agent that was running is missed through its connection, unless that is cut.
        for id in failed.iter().filter(|id| self.nodes[id].is_silent).copied().collect::<Vec<_>>() {
            self.lose(id, "Slurm reports that its agent has ended");
        }
        failed.retain(|id| self.nodes[id].phase == NodePhase::Awaited);
        let report = format!(
            "an agent could not start; slurm-vllm must be at the same path on every node{}",
            self.srun_output(job)
        );
        self.give_up(&failed, report);
    }

    pub(super) fn srun_ended(&mut self, mut ids: Vec<NodeId>) {
        ids.retain(|id| self.nodes[id].phase == NodePhase::Awaited);
        let Some(first) = ids.first() else { return };
        let (names, said) = (self.names(&ids), self.srun_output(first.job));
        self.give_up(&ids, format!("Slurm did not run the agents on {names}{said}"));
    }

    pub(super) fn srun_output(&self, job: u32) -> String {
        let lines = self.extra.get(&job).map_or(&self.srun_lines, |extra| &extra.srun_lines);
        lines.iter().map(|line| format!("\n  {line}")).collect()
    }

    fn names(&self, ids: &[NodeId]) -> String {
        let named = Vec::from_iter(ids.iter().take(MOST_NAMED).map(|id| self.facts.name(*id)));
        match ids.len() - named.len() {
            0 => named.join(", "),
            more => format!("{} and {more} more", named.join(", ")),
        }
    }
}
