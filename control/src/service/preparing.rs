//! Brings a placed group to its start: its nodes get their files, and it gets its plan.

use super::group::{Phase, Presence};
use super::nodes::{NodePhase, NodeState};
use super::placing::SLOW_AFTER;
use super::{Action, Copied, Endpoint, State};
use crate::messages::{ToAgent, Warm};
use slurm_vllm_plan::ids::{GroupId, NodeId};
use slurm_vllm_plan::service::paths::Moved;
use slurm_vllm_plan::vllm::version::Feature;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

impl State {
    /// The first nodes get their files together, so that they can share the reading. Each later
    /// one, and each that comes back, gets them by itself.
    pub(super) fn ask_for_files(&mut self) {
        if self.ending.is_some() || self.arrangement.is_none() {
            return;
        }
        let has_others = self.has_replicas();
        let is_claiming = self.nodes.values().any(|node| node.phase == NodePhase::Claiming);
        let are_slow = self.groups.len() > 1 && self.clock - self.placing.answered_at >= SLOW_AFTER;
        if self.ticket == 0 && is_claiming && !are_slow {
            return;
        }
        let lacks_files =
            |node: &NodeState| node.phase == NodePhase::Claimed && !(node.is_silent && has_others);
        let ids = self.nodes_where(lacks_files);
        if ids.is_empty() {
            return;
        }
        self.end_turn();
        self.actions.extend(self.placing.notes.drain(..).map(Action::Say));
        let now = self.clock;
        for nodes in ids.chunks(if self.ticket == 0 { ids.len() } else { 1 }) {
            self.ticket += 1;
            let ticket = self.ticket;
            nodes.iter().for_each(|id| self.node(*id).enter(NodePhase::Copying(ticket), now));
            let (nodes, may_leave) = (nodes.to_vec(), self.groups.len() > 1);
            self.actions.push(Action::CopyFiles { ticket, nodes, may_leave });
        }
        self.dismiss_unneeded();
    }

    /// Lets the nodes go that no group has, once no group can come to need them.
    fn dismiss_unneeded(&mut self) {
        let may_move = self.groups.iter().any(|state| state.phase == Phase::Unplaced)
            || self.nodes.values().any(|node| node.phase == NodePhase::Claiming);
        let now = self.clock;
        let mut ids =
            self.nodes_where(|node| !may_move && node.groups.is_empty() && !node.is_gone());
        ids.retain(|id| self.is_home(*id));
        for id in ids {
            self.node(id).enter(NodePhase::Dismissed, now);
            self.actions.push(Action::Dismiss(id));
        }
    }

    pub(super) fn copied(&mut self, ticket: u32, mut ids: Vec<NodeId>, outcome: Copied) {
        ids.retain(|id| self.nodes[id].phase == NodePhase::Copying(ticket));
        let now = self.clock;
        match outcome {
            Copied::Failed(reason) => self.give_up(&ids, reason),
            Copied::LeftBehind => {
                ids.iter().for_each(|id| self.node(*id).enter(NodePhase::Claimed, now))
            }
            Copied::Done(Moved { root, paths, host_paths, .. }) => {
                if let Some(inspection) = &mut self.inspection {
                    let moved = &mut inspection.planner.setting.moved;
                    moved.root = root.or(moved.root.take());
                    moved.paths.extend(paths);
                    moved.host_paths.extend(host_paths);
                }
                ids.iter().for_each(|id| self.node(*id).enter(NodePhase::Ready, now));
                self.use_nodes(&ids);
            }
        }
    }

    /// Lets the groups on these nodes go on, where all of their nodes are ready.
    pub(super) fn use_nodes(&mut self, ids: &[NodeId]) {
        if self.ending.is_some() {
            return;
        }
        let mut groups =
            BTreeSet::from_iter(ids.iter().flat_map(|id| self.nodes[id].groups.clone()));
        groups.retain(|id| {
            self.groups[id.index()].group.parts().all(|part| self.nodes[&part.node].is_usable())
        });
        let is_placed = |id: &GroupId| self.groups[id.index()].phase == Phase::Placed;
        let placed = Vec::from_iter(groups.iter().copied().filter(is_placed));
        self.read_ahead(&placed);
        placed.into_iter().for_each(|id| self.plan(id));
        for id in groups {
            self.groups[id.index()].come_back(self.clock, &mut self.actions);
            self.start_if_due(id);
        }
    }

    fn plan(&mut self, id: GroupId) {
        let group = &self.groups[id.index()].group;
        let arrangement = self.arrangement_of(group).cloned();
        let (Some(inspection), Some(arrangement)) = (&self.inspection, arrangement) else { return };
        let plan = inspection.planner.plan(&arrangement, group, &self.pool, &mut self.ports);
        let head = group.head();
        self.actions.push(Action::Send(head, ToAgent::Tunnel(id, plan.listener.clone())));
        // Every node must reach the head, unless it has already come to us by that address.
        let mut untried = BTreeSet::new();
        if let Some(address) = self.tunnel_address(head) {
            let has_come = |node: &NodeId| {
                self.nodes[node].route.is_some_and(|route| route.supervisor == address.ip())
            };
            untried.extend(group.nodes().into_iter().filter(|it| *it != head && !has_come(it)));
            let reach = |node: &NodeId| Action::Send(*node, ToAgent::Reach(vec![address]));
            self.actions.extend(untried.iter().map(reach));
        }
        let pin_cpus = self.groups().filter(|other| other.head().job == head.job).nth(1).is_some();
        self.groups[id.index()].take_plan(plan, untried, pin_cpus);
    }

    pub(super) fn reached(&mut self, node: NodeId) {
        for id in self.nodes[&node].groups.clone() {
            if let Phase::Planned { untried } = &mut self.groups[id.index()].phase {
                untried.remove(&node);
                self.start_if_due(id);
            }
        }
    }

    pub(super) fn open_endpoint(&mut self) {
        self.endpoint = Endpoint::Opening;
        self.actions.push(Action::OpenEndpoint);
    }

    pub(super) fn endpoint_opened(&mut self) {
        self.endpoint = self.endpoint.max(Endpoint::Open);
        if self.groups.is_empty() && self.has_gateway() {
            (self.endpoint, self.busy_at) = (Endpoint::Ready, self.clock);
            // A script may wait for this line before it sends the request that starts a server.
            let line = "INFO:     Application startup complete.\n";
            let text = if self.facts.shows_output { line.into() } else { String::new() };
            self.actions.extend([Action::Output { is_stderr: true, text }, Action::Opened]);
        }
        self.group_ids().for_each(|id| self.start_if_due(id));
    }

    fn start_if_due(&mut self, id: GroupId) {
        let state = &mut self.groups[id.index()];
        let is_due = matches!(&state.phase, Phase::Planned { untried } if untried.is_empty());
        match self.endpoint {
            _ if !is_due || state.presence != Presence::Here => {}
            Endpoint::Closed => self.open_endpoint(),
            Endpoint::Opening => {}
            Endpoint::Open | Endpoint::Ready => {
                // What went wrong before the agents were started again explains nothing from here on.
                self.placing.earlier_failure = None;
                state.start(self.clock, &mut self.actions);
            }
        }
    }

    /// Has each node of `groups` warm its page cache with the pipeline stages that it runs.
    fn read_ahead(&mut self, groups: &[GroupId]) {
        let Some(inspection) = &self.inspection else { return };
        let setting = &inspection.planner.setting;
        let Some(request) = inspection.planner.workload.server() else { return };
        let is_copied =
            request.flags.model().is_some_and(|it| setting.moved.paths.contains_key(it));
        if is_copied || inspection.weights.is_empty() {
            return;
        }
        let stage_width = (request.shape.width / request.pp) as usize;
        let mut stages: BTreeMap<NodeId, Range<u32>> = BTreeMap::new();
        for instance in groups.iter().flat_map(|id| &self.groups[id.index()].group.instances) {
            let mut rank = 0;
            for part in instance {
                let end = rank + part.gpus.len();
                let own = (rank / stage_width) as u32..end.div_ceil(stage_width) as u32;
                let all = stages.entry(part.node).or_insert(own.clone());
                (*all, rank) = (all.start.min(own.start)..all.end.max(own.end), end);
            }
        }
        for (node, stages) in stages {
            let warm = Warm {
                files: inspection.weights.clone(),
                stages,
                pp: request.pp,
                memory_bytes: self.facts.hosts[&node].memory_mb << 20,
                vllm_prefetches: setting.software.vllm.has(Feature::Prefetch),
            };
            self.actions.push(Action::Send(node, ToAgent::Warm(Box::new(warm))));
        }
    }
}
