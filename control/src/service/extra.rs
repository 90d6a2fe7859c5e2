//! The replicas of extra jobs. [`crate::scaling`] decides which jobs there are; this runs them.
//!
//! A job is placed once all of its nodes have reported, and is given up whole when one is lost.

use super::failure::Trigger;
use super::group::{GroupState, Phase, Presence};
use super::nodes::{NodePhase, NodeState};
use super::{Action, Endpoint, HEAD_GRACE, Started, State, Work};
use crate::scaling::{Allocation, Load, News, Order, Replicas, Sample};
use slurm_vllm_plan::ids::{GroupId, NodeId};
use slurm_vllm_plan::service::{Arrangement, Group, Node, Pool};
use std::time::Duration;

/// An extra job ends by itself after this long with no word from its home.
pub const HOME_SILENCE: Duration = Duration::from_secs(40);

#[derive(Default)]
pub struct ExtraJob {
    nodes: Vec<NodeId>,
    groups: Vec<GroupId>,
    /// Its nodes may be of another kind than the home's, and need another backend.
    arrangement: Option<Arrangement>,
    pub srun_lines: Vec<String>,
    /// Whether its replicas are on their way out, so that their end is no news.
    pub is_leaving: bool,
    /// Whether it is over though it has no groups.
    is_given_up: bool,
    pub is_unfit: bool,
    /// The first thing that went wrong.
    pub report: Option<String>,
}

impl State {
    pub(super) fn is_home(&self, node: NodeId) -> bool {
        self.facts.scaling.is_none() || node.job == self.facts.job
    }

    pub(super) fn home_nodes(&self) -> impl Iterator<Item = (&NodeId, &NodeState)> {
        self.nodes.iter().filter(|(id, _)| self.is_home(**id))
    }

    /// Whether a replica that is in trouble may have others beside it.
    pub(super) fn has_replicas(&self) -> bool {
        self.groups.len() > 1 || self.scaler.is_some()
    }

    /// The extra job of a group, while that lasts.
    pub(super) fn job_of(&mut self, group: GroupId) -> Option<&mut ExtraJob> {
        self.extra.get_mut(&self.groups[group.index()].group.head().job)
    }

    pub(super) fn arrangement_of(&self, group: &Group) -> Option<&Arrangement> {
        let own = self.extra.get(&group.head().job).and_then(|job| job.arrangement.as_ref());
        own.or(self.arrangement.as_ref())
    }

    pub(super) fn scale(&mut self, news: News) {
        let Some(scaler) = self.scaler.as_mut().filter(|_| self.ending.is_none()) else { return };
        for order in scaler.handle(news) {
            match order {
                Order::Submit(excluded) => self.actions.push(Action::Submit(excluded)),
                Order::List => self.actions.push(Action::ListJobs),
                Order::Release(job) => self.actions.push(Action::Release(job)),
                Order::Drain(job) => self.drain_job(job),
                Order::Stop(job) => self.stop_job(job),
                Order::Say(lines) => self.say(lines),
                Order::Fail(report) => self.fail(&report),
            }
        }
    }

    pub(super) fn sample(&mut self, work: &Work) {
        // Until then, the home may yet turn out to be unable to run the service.
        if self.scaler.is_none() || self.endpoint < Endpoint::Open {
            return;
        }
        let load = Load { queued: work.queued, ..Load::default() };
        let mut sample = Sample { at: work.at, load, longest: work.longest, ..Sample::default() };
        for state in &self.groups {
            sample.load.taken += state.sent.unwrap_or(state.usage[0].requests);
            if state.is_over() {
                continue;
            }
            let (head, job) = (state.group.head(), self.extra.get(&state.group.head().job));
            let in_flight = work.in_flight.get(&state.group.id).copied().unwrap_or(0);
            let serves = state.phase == Phase::Serving && state.presence == Presence::Here;
            let replicas: &mut Replicas = match self.is_home(head) {
                true => &mut sample.home,
                false => sample.jobs.entry(head.job).or_default(),
            };
            replicas.in_flight += in_flight;
            replicas.serving += u32::from(serves);
            let is_coming = !serves && state.presence != Presence::Away && self.has_a_future(state);
            replicas.coming += u32::from(is_coming);
            if serves && job.is_none_or(|job| !job.is_leaving) {
                let waiting = state.usage[0].waiting(in_flight);
                sample.load.open += 1;
                sample.load.running += in_flight - waiting;
                sample.load.waiting += waiting;
            }
        }
        self.scale(News::Sample(sample));
    }

    pub(super) fn job_started(&mut self, started: Started) {
        let Started { job, hosts, time_left, step_flags } = started;
        if self.extra.contains_key(&job) {
            return;
        }
        let nodes = hosts.iter().map(|host| host.name.clone()).collect();
        let gpus = hosts.iter().map(|host| host.gpus).sum();
        self.scale(News::Started(job, Allocation { nodes, gpus, time_left }));
        if self.ending.is_some() || self.scaler.as_ref().is_none_or(|scaler| !scaler.runs(job)) {
            return self.actions.push(Action::Release(job));
        }
        let container =
            self.inspection.as_mut().and_then(|it| it.planner.setting.container.as_mut());
        container.into_iter().for_each(|it| it.step_flags.extend(step_flags.clone()));
        let mut extra = ExtraJob::default();
        for (index, host) in (0..).zip(hosts.into_iter().filter(|host| host.gpus > 0)) {
            let id = NodeId { job, index };
            self.facts.hosts.insert(id, host);
            self.nodes.insert(id, NodeState::new(self.clock));
            extra.nodes.push(id);
        }
        let is_empty = extra.nodes.is_empty();
        self.extra.insert(job, extra);
        match is_empty {
            true => self
                .lose_job(job, "there are no GPUs; ask for some in the extra-jobs option".into()),
            false => self.actions.push(Action::StartAgents(job)),
        }
    }

    /// Places the jobs that are ready for it, and lets go of those that run nothing any more.
    pub(super) fn mind_jobs(&mut self) {
        for job in Vec::from_iter(self.extra.keys().copied()) {
            let extra = &self.extra[&job];
            let has_reported = |id| matches!(self.nodes[id].phase, NodePhase::Reported(_));
            let may_start = extra.groups.is_empty() && !extra.is_given_up && self.ending.is_none();
            if may_start
                && extra.nodes.iter().all(has_reported)
                && let Err(report) = self.place_job(job)
            {
                self.lose_job(job, report);
            }
            let extra = &self.extra[&job];
            let are_over = extra.groups.iter().all(|id| self.groups[id.index()].is_over());
            if are_over && (extra.is_given_up || !extra.groups.is_empty()) {
                self.empty_job(job);
            }
        }
    }

    fn place_job(&mut self, job: u32) -> Result<(), String> {
        let (Some(inspection), Some(scaler)) = (&self.inspection, &mut self.scaler) else {
            return Ok(());
        };
        let (planner, mut pool) = (&inspection.planner, Pool::new());
        for id in &self.extra[&job].nodes {
            let NodeState { phase: NodePhase::Reported(report), route, .. } = &self.nodes[id]
            else {
                continue;
            };
            let (host, iface) = (self.facts.hosts[id].clone(), &planner.workload.options().iface);
            let node =
                Node::new(host, (**report).clone(), iface.as_ref(), route.map(|it| it.agent));
            pool.insert(*id, node.map_err(|refusal| refusal.to_string())?);
        }
        let first = GroupId(self.groups.len() as u32);
        let (arrangement, mut groups) =
            planner.arrange_extra(&pool, first).map_err(|refusal| refusal.to_string())?;
        groups.truncate(scaler.take_size(job, groups.len() as u32) as usize);
        let ids = Vec::from_iter(groups.iter().map(|group| group.id));
        self.remaining += groups.len();
        self.groups.extend(groups.into_iter().map(GroupState::new));
        self.extra.entry(job).and_modify(|extra| {
            (extra.groups, extra.arrangement) = (ids.clone(), Some(arrangement))
        });
        self.claim(ids, pool);
        Ok(())
    }

    fn empty_job(&mut self, job: u32) {
        let Some(extra) = self.extra.remove(&job) else { return };
        let now = self.clock;
        for id in extra.nodes {
            if !self.nodes[&id].is_gone() {
                self.actions.push(Action::Dismiss(id));
            }
            self.node(id).enter(NodePhase::Dismissed, now);
        }
        self.scale(match extra.report {
            Some(report) if extra.is_unfit => News::Unfit(job, report),
            report => News::Emptied(job, report),
        });
    }

    /// Marks the job as leaving, and returns its groups that are not over.
    fn leave(&mut self, job: u32) -> Vec<GroupId> {
        let Some(extra) = self.extra.get_mut(&job) else { return Vec::new() };
        (extra.is_leaving, extra.is_given_up) = (true, true);
        let mut ids = extra.groups.clone();
        ids.retain(|id| !self.groups[id.index()].is_over());
        for id in &ids {
            self.groups[id.index()].may_restart = false;
            self.actions.push(Action::Drain(*id));
        }
        ids
    }

    fn stop_group(&mut self, id: GroupId) {
        self.actions.push(Action::Withdraw(id));
        self.groups[id.index()].stop(HEAD_GRACE, self.clock, &mut self.actions);
        self.settle(id);
    }

    fn drain_job(&mut self, job: u32) {
        let mut ids = self.leave(job);
        ids.retain(|id| self.groups[id.index()].phase != Phase::Serving);
        ids.into_iter().for_each(|id| self.stop_group(id));
    }

    fn stop_job(&mut self, job: u32) {
        self.leave(job).into_iter().for_each(|id| self.stop_group(id));
    }

    /// Does without the job's nodes from now on.
    pub(super) fn lose_job(&mut self, job: u32, report: String) {
        let Some(extra) = self.extra.get_mut(&job) else { return };
        let (now, report) = (self.clock, extra.report.get_or_insert(report).clone());
        for id in extra.nodes.clone() {
            self.node(id).enter(NodePhase::Lost(report.clone()), now);
            self.actions.push(Action::Dismiss(id));
        }
        for id in self.leave(job) {
            let state = &mut self.groups[id.index()];
            let launch = state.write_off(|_| true, &mut self.actions);
            match state.has_begun() {
                true => state.fail(Trigger::NodeLost { launch }, now, &mut self.actions),
                false => state.stop(Duration::ZERO, now, &mut self.actions),
            }
            self.settle(id);
        }
    }
}
