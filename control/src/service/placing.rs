//! Puts groups on the nodes that have reported, and has those claim what the groups need.
//!
//! This goes in rounds. A round comes when every node has reported, or when the rest are slow. A
//! slow node is taken to be free, so that it keeps its share, and its groups wait for a later round.

use super::group::{GroupState, Phase};
use super::nodes::{NodePhase, NodeState};
use super::{Action, Inspection, State};
use crate::messages::{Claim, ToAgent};
use slurm_vllm_plan::ids::{GroupId, NodeId};
use slurm_vllm_plan::service::{
    Endpoint, Group, Listener, Node, NodeReport, Pool, Ports, Role, shares_a_network,
};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// A node is slow once no other has answered for this long.
pub const SLOW_AFTER: Duration = Duration::from_secs(2);
/// The longest that this service keeps the script's others from planning.
const LONGEST_TURN: Duration = Duration::from_secs(10);
/// Services that start at once from different nodes can each take a part of what the other wants.
const ATTEMPTS: u32 = 5;
const APART: &str = "each step has a Slingshot network of its own here, and one step has as many GPUs on each node as on the smallest; ask for even nodes with --gres, or use layout=replicas";

#[derive(Default)]
pub struct Placing {
    /// Whether anything has happened since the last round.
    pub has_news: bool,
    /// When a node last reported or claimed.
    pub answered_at: Duration,
    /// Since when the script's other services wait for this one.
    turn_since: Option<Duration>,
    contested: u32,
    /// Lines to print once the claims have held.
    pub notes: Vec<String>,
    /// Why the agents were started again, if they were.
    pub earlier_failure: Option<&'static str>,
}

fn is_unreported(node: &NodeState) -> bool {
    matches!(node.phase, NodePhase::Awaited | NodePhase::Joined | NodePhase::Surveying)
}

impl State {
    pub(super) fn inspected(&mut self, inspection: Box<Inspection>) {
        self.inspection = Some(inspection);
        self.placing.turn_since = Some(self.clock);
        // A home that holds no instance has no node to wait for.
        self.placing.has_news |= self.nodes.is_empty();
        self.nodes_where(|node| node.phase == NodePhase::Joined)
            .into_iter()
            .for_each(|id| self.survey(id));
    }

    pub(super) fn end_turn(&mut self) {
        self.actions.extend(self.placing.turn_since.take().map(|_| Action::EndTurn));
    }

    pub(super) fn reported(&mut self, id: NodeId, report: Box<NodeReport>) {
        let now = self.clock;
        if self.nodes[&id].phase == NodePhase::Surveying {
            self.node(id).gpus = Some(report.gpus.clone());
            self.node(id).enter(NodePhase::Reported(report), now);
            (self.placing.has_news, self.placing.answered_at) = (true, now);
        }
    }

    /// Holds as many rounds as are due.
    pub(super) fn place_groups(&mut self) {
        if self.placing.turn_since.is_some_and(|since| self.clock - since > LONGEST_TURN) {
            self.end_turn();
        }
        while self.placing.has_news && self.inspection.is_some() && self.ending.is_none() {
            let is_complete = !self.home_nodes().any(|(_, node)| is_unreported(node));
            if !is_complete && self.clock - self.placing.answered_at < SLOW_AFTER {
                return;
            }
            self.placing.has_news = false;
            let Some(pool) = self.unclaimed_nodes() else { continue };
            match self.arrangement {
                None => self.arrange(pool, is_complete),
                Some(_) => self.place_waiting(pool),
            }
        }
    }

    /// `None` if a node had to be given up, which calls for another round.
    fn unclaimed_nodes(&mut self) -> Option<Pool> {
        let planner = &self.inspection.as_ref()?.planner;
        let (iface, own) = (planner.workload.options().iface.as_ref(), planner.setting.script_node);
        let own_address = self
            .home_nodes()
            .filter(|(id, _)| Some(**id) != own)
            .find_map(|(_, node)| Some(node.route?.supervisor));
        let mut pool = Pool::new();
        for id in Vec::from_iter(self.home_nodes().map(|(id, _)| *id)) {
            let state = &self.nodes[&id];
            let host = self.facts.hosts[&id].clone();
            let node = match &state.phase {
                NodePhase::Reported(report) => {
                    let in_use =
                        if Some(id) == own { own_address } else { state.route.map(|it| it.agent) };
                    Node::new(host, (**report).clone(), iface, in_use)
                }
                // The service is the same, and as large, as if no node had been lost so early.
                NodePhase::Lost(_) if self.arrangement.is_none() => Ok(Node::assumed(host)),
                _ if is_unreported(state) => Ok(Node::assumed(host)),
                _ => continue,
            };
            match node {
                Ok(node) => pool.insert(id, node),
                Err(refusal) => {
                    self.give_up(&[id], refusal.to_string());
                    return None;
                }
            };
        }
        Some(pool)
    }

    fn can_take(&self, group: &Group) -> bool {
        group.parts().all(|part| matches!(self.nodes[&part.node].phase, NodePhase::Reported(_)))
    }

    /// Why the first of the lost nodes among `ids` was lost.
    fn loss_among(&self, ids: impl IntoIterator<Item = NodeId>) -> Option<String> {
        ids.into_iter().find_map(|id| match &self.nodes[&id].phase {
            NodePhase::Lost(report) => Some(report.clone()),
            _ => None,
        })
    }

    /// The first round, which decides the layout and how many groups there are.
    fn arrange(&mut self, pool: Pool, is_complete: bool) {
        let Some(inspection) = &self.inspection else { return };
        let (arrangement, groups) = match inspection.planner.arrange(&pool) {
            Ok(arranged) => arranged,
            Err(refusal) if is_complete => return self.fail(&refusal.to_string()),
            // It may rest on what was only assumed.
            Err(_) => return,
        };
        if groups.is_empty() {
            let notes = inspection.note.iter().chain(&arrangement.notes).cloned();
            self.actions.extend(notes.map(Action::Say));
            self.arrangement = Some(arrangement);
            self.end_turn();
            return self.open_endpoint();
        }
        if !groups.iter().any(|group| self.can_take(group)) {
            let is_hopeless = is_complete || groups.len() == 1;
            let loss = self.loss_among(groups.iter().flat_map(Group::nodes));
            return loss.filter(|_| is_hopeless).iter().for_each(|loss| self.fail(loss));
        }
        let is_apart = |group: &Group| self.can_take(group) && !shares_a_network(group, &pool);
        if groups.iter().any(is_apart) {
            return self.restart_in_one_step();
        }
        self.placing.notes = inspection.note.iter().chain(&arrangement.notes).cloned().collect();
        (self.arrangement, self.remaining) = (Some(arrangement), groups.len());
        self.groups = groups.into_iter().map(GroupState::new).collect();
        // Those on a node that is lost already need another place.
        self.placing.has_news = self.loss_among(pool.keys().copied()).is_some();
        self.claim(self.group_ids().collect(), pool);
    }

    fn restart_in_one_step(&mut self) {
        if self.placing.earlier_failure.take().is_some() {
            return self.fail(APART);
        }
        let gpus = self.facts.fewest_gpus.max(1);
        self.placing.earlier_failure = Some(APART);
        self.facts.hosts.values_mut().for_each(|host| host.gpus = gpus);
        self.nodes.values_mut().for_each(|node| *node = NodeState::new(self.clock));
        self.srun_lines.clear();
        self.actions.push(Action::RestartAgents);
    }

    /// A later round, for the replicas that have no nodes yet.
    fn place_waiting(&mut self, pool: Pool) {
        let (Some(inspection), Some(arrangement)) = (&self.inspection, &self.arrangement) else {
            return;
        };
        let unplaced = self.groups.iter().filter(|state| state.phase == Phase::Unplaced);
        let waiting = Vec::from_iter(unplaced.map(|state| &state.group));
        let placed = inspection.planner.place(arrangement, &waiting, &pool);
        let left_over = Vec::from_iter(waiting[placed.len()..].iter().map(|group| group.id));
        let ids = Vec::from_iter(placed.iter().map(|group| group.id));
        for group in placed {
            let index = group.id.index();
            self.groups[index].group = group;
        }
        if !left_over.is_empty() {
            let loss = self.loss_among(self.home_nodes().map(|(id, _)| *id));
            let report = loss.unwrap_or_else(|| self.facts.no_room(&left_over));
            self.fail_unstarted(&left_over, &report);
        }
        self.claim(ids, pool);
    }

    /// Fixes the place of those of `ids` whose nodes have all reported.
    pub(super) fn claim(&mut self, mut ids: Vec<GroupId>, mut pool: Pool) {
        ids.retain(|id| self.can_take(&self.groups[id.index()].group));
        let Some(inspection) = self.inspection.as_ref().filter(|_| self.ending.is_none()) else {
            return;
        };
        let groups = Vec::from_iter(ids.iter().map(|id| &self.groups[id.index()].group));
        let checked = match groups.iter().all(|group| shares_a_network(group, &pool)) {
            true => inspection.planner.check(&groups, &pool).map_err(|it| it.to_string()),
            false => Err(APART.into()),
        };
        let claims = self.claims(&groups, &pool);
        match checked {
            Ok(warnings) => self.placing.notes.extend(warnings),
            Err(reason) => return self.fail_unstarted(&ids, &reason),
        }
        for id in ids {
            self.groups[id.index()].phase = Phase::Placed;
            for node in self.groups[id.index()].group.nodes() {
                self.node(node).groups.push(id);
            }
        }
        let now = self.clock;
        for (id, claim) in claims {
            self.pool.extend(pool.remove_entry(&id));
            self.node(id).enter(NodePhase::Claiming, now);
            self.actions.push(Action::Send(id, ToAgent::Claim(Box::new(claim))));
        }
    }

    /// What each node has to take for `groups`, by a draft of their plans.
    fn claims(&self, groups: &[&Group], pool: &Pool) -> BTreeMap<NodeId, Claim> {
        let (mut claims, mut ports) = (BTreeMap::<NodeId, Claim>::new(), Ports::default());
        let arrangement = groups.first().and_then(|group| self.arrangement_of(group));
        let (Some(inspection), Some(arrangement)) = (&self.inspection, arrangement) else {
            return claims;
        };
        let Inspection { planner, software, folders, .. } = &**inspection;
        let endpoint = planner.workload.server().map(|request| &request.endpoint);
        for group in groups {
            let draft = planner.plan(arrangement, group, pool, &mut ports);
            let spans = group.parts().any(|part| part.node != group.head());
            for node in group.nodes() {
                let empty = || Claim {
                    software: software.clone(),
                    folders: folders.clone(),
                    ..Claim::default()
                };
                let claim = claims.entry(node).or_insert_with(empty);
                claim.ports = ports.taken(node);
                claim.needs_agent_port |= spans && node == group.head();
            }
            for launch in draft.launches {
                let claim = claims.entry(launch.node).or_default();
                claim.gpus.extend(launch.gpus);
                match (launch.role, &draft.listener, endpoint) {
                    (Role::Head, Listener::Endpoint, Some(Endpoint::Tcp { host, port })) => {
                        claim.endpoint = Some((host.clone(), *port))
                    }
                    (Role::Head, Listener::Unix(_) | Listener::Loopback(_), _) => {
                        claim.needs_agent_port |= Some(launch.node) != planner.setting.script_node
                    }
                    _ => {}
                }
            }
        }
        claims
    }

    pub(super) fn claimed(
        &mut self,
        id: NodeId,
        ports: Vec<u16>,
        agent_port: Option<u16>,
        spare: BTreeMap<String, String>,
    ) {
        let now = self.clock;
        let node = self.node(id);
        if node.phase != NodePhase::Claiming {
            return;
        }
        node.agent_port = agent_port;
        node.enter(NodePhase::Claimed, now);
        self.placing.answered_at = now;
        self.ports.set_leased(id, ports);
        if let Some(inspection) = &mut self.inspection {
            inspection.planner.setting.moved.spare.insert(id, spare);
        }
    }

    /// Another service has taken something since the node's report, so its groups are placed again.
    pub(super) fn contested(&mut self, id: NodeId, reason: &str) {
        if self.nodes[&id].phase != NodePhase::Claiming || self.ending.is_some() {
            return;
        }
        let report =
            format!("{}: {reason}; start the services one after the other", self.facts.name(id));
        self.placing.contested += 1;
        // Until the first files are copied, nothing rests on the arrangement.
        let starts_afresh = self.ticket == 0 && self.remaining == self.groups.len();
        if self.placing.contested >= ATTEMPTS {
            return if starts_afresh { self.fail(&report) } else { self.give_up(&[id], report) };
        }
        let mut nodes = BTreeSet::from([id]);
        if starts_afresh {
            nodes.extend(self.nodes_where(NodeState::is_connected));
            (self.arrangement, self.groups, self.remaining) = (None, Vec::new(), 0);
        } else {
            for group in self.nodes[&id].groups.clone() {
                let state = &mut self.groups[group.index()];
                if state.phase == Phase::Placed {
                    nodes.extend(state.group.nodes());
                    *state = GroupState::new(state.group.clone());
                }
            }
        }
        for id in nodes {
            self.node(id).groups.clear();
            self.pool.remove(&id);
            if !is_unreported(&self.nodes[&id]) {
                self.survey(id);
            }
        }
    }
}
