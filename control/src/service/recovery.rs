//! What becomes of a group that has failed or lost a node, and of the service with it.

use super::failure::{Culprit, Diagnosis, Trigger};
use super::group::{GroupState, LaunchPhase, Phase};
use super::nodes::NodePhase;
use super::restarts::{PORT_TRIES, PORT_WAIT};
use super::{Action, Ending, State, Stop};
use slurm_vllm_plan::ids::{GroupId, NodeId};
use slurm_vllm_plan::values::show_duration;
use std::collections::BTreeSet;
use std::time::Duration;

const SIGNAL_FIX: &str = "the service's processes on that node were sent TERM, as at a shutdown; if Slurm's --signal sent it, warn the script alone, with --signal=B:TERM or `scancel --batch`";
/// A failure like one that was reported this recently gets one line.
const REPEAT_TIME: Duration = Duration::from_secs(60);

impl State {
    /// The node's agent has ended, or has been waited for long enough.
    pub(super) fn lose(&mut self, id: NodeId, reason: &str) {
        if self.nodes[&id].is_gone() {
            return;
        }
        let (name, said) = (self.facts.name(id), self.srun_output(id.job));
        if !self.is_home(id) {
            return self.lose_job(id.job, format!("{name} was lost: {reason}{said}"));
        }
        if self.nodes[&id].route.is_some() {
            self.lost_node.get_or_insert(id);
        }
        let on_it = self.nodes[&id].groups.iter().map(|group| &self.groups[group.index()]);
        let struck = Vec::from_iter(on_it.filter(|state| state.has_begun() && !state.is_over()));
        let report = if struck.is_empty() {
            format!("lost {name}: {reason}{said}")
        } else {
            let is_elsewhere = |state: &&GroupState| !state.group.nodes().contains(&id);
            let goes_on = self.groups.iter().filter(is_elsewhere).any(|it| self.has_a_future(it));
            self.facts.lost_node(&struck, id, reason, goes_on, self.lost_node_fix())
        };
        self.give_up(&[id], report);
    }

    /// Does without these nodes of one job from now on. One report covers all that was on them.
    pub(super) fn give_up(&mut self, ids: &[NodeId], report: String) {
        let ids = Vec::from_iter(ids.iter().copied().filter(|id| !self.nodes[id].is_gone()));
        let Some(&first) = ids.first() else { return };
        if !self.is_home(first) {
            return self.lose_job(first.job, report);
        }
        let now = self.clock;
        for &id in &ids {
            self.node(id).enter(NodePhase::Lost(report.clone()), now);
            self.actions.push(Action::Dismiss(id));
        }
        self.placing.has_news = true;
        if self.arrangement.is_none() {
            if self.facts.is_one_group || self.nodes.values().all(|node| node.is_gone()) {
                self.fail(&report);
            }
            return;
        }
        let struck = BTreeSet::from_iter(ids.iter().flat_map(|id| self.nodes[id].groups.clone()));
        let (mut unstarted, mut has_live) = (Vec::new(), false);
        for id in &struck {
            let state = &mut self.groups[id.index()];
            if !state.has_begun() {
                unstarted.push(*id);
            } else if !state.is_over() {
                has_live |= state.is_live();
                state.may_restart = false;
                let launch = state.write_off(|node| ids.contains(&node), &mut self.actions);
                state.fail(Trigger::NodeLost { launch }, now, &mut self.actions);
            }
        }
        if !unstarted.is_empty() {
            self.fail_unstarted(&unstarted, &report);
        } else if let Some(going_on) = self.going_on().filter(|_| has_live) {
            self.say(format!("{report}\n{going_on}"));
        }
        struck.into_iter().for_each(|id| self.settle(id));
    }

    /// Ends groups of which nothing has run.
    pub(super) fn fail_unstarted(&mut self, ids: &[GroupId], report: &str) {
        let head = ids.first().map(|id| self.groups[id.index()].group.head());
        if let Some(head) = head.filter(|head| !self.is_home(*head)) {
            return self.lose_job(head.job, report.into());
        }
        for &id in ids {
            self.groups[id.index()].phase = Phase::Failed;
            self.retire(id);
        }
        match self.going_on() {
            Some(going_on) => self.say(format!("{report}\n{going_on}")),
            None => self.fail(report),
        }
        self.announce_replicas();
    }

    fn retire(&mut self, id: GroupId) {
        self.remaining -= 1;
        self.actions.push(Action::Retire(id));
    }

    fn restarts(&self) -> u32 {
        self.arrangement.as_ref().map_or(0, |arrangement| arrangement.restarts)
    }

    /// Whether the group serves, or may yet.
    pub(super) fn has_a_future(&self, state: &GroupState) -> bool {
        let has_a_restart = state.has_served && state.restarts.used < self.restarts();
        let comes_back = !state.is_over() && state.may_restart && has_a_restart;
        state.is_live() || comes_back && self.ending.is_none()
    }

    /// A home that has never served has a bad command more likely than a bad node.
    fn outlives_its_replicas(&self) -> bool {
        self.scaler.is_some() && self.has_served() && self.ending.is_none()
    }

    /// The line for a service that outlives some of its replicas, unless none can serve again.
    fn going_on(&self) -> Option<String> {
        if self.outlives_its_replicas() {
            return Some("an extra job will take its place".into());
        }
        let left = self.groups.iter().filter(|state| self.has_a_future(state)).count();
        (left > 0).then(|| format!("going on with {left} of {} replicas", self.groups.len()))
    }

    /// Says how many replicas serve, once none is on its first start any more.
    pub(super) fn announce_replicas(&mut self) {
        let (serving, all) = (self.serving().count(), self.groups.len());
        let is_starting = |state: &GroupState| !state.has_served && !state.is_over();
        if all == 1
            || self.scaler.is_some()
            || serving <= self.announced
            || self.groups.iter().any(is_starting)
        {
            return;
        }
        self.announced = serving;
        self.actions.push(Action::Say(match serving {
            _ if serving == all => format!("all {all} replicas are serving"),
            1 => format!("1 of {all} replicas is serving"),
            _ => format!("{serving} of {all} replicas are serving"),
        }));
    }

    /// A stop cannot be carried out on a node that does not answer.
    fn mind_absent_nodes(&mut self, id: GroupId) {
        let (now, state) = (self.clock, &self.groups[id.index()]);
        let Phase::Stopping { failure, deadline, .. } = &state.phase else { return };
        let unfinished = state.members.iter().zip(&state.launches);
        let unfinished = unfinished.filter(|(member, _)| member.phase != LaunchPhase::Gone);
        let mut nodes = unfinished.map(|(_, launch)| (launch.node, &self.nodes[&launch.node]));
        let Some((absent, node)) = nodes.find(|(_, node)| node.is_quiet(now)) else { return };
        let went_first = failure.as_ref().is_some_and(|(_, at)| node.heard_at <= *at);
        let silence = now - node.heard_at;
        if self.ending.is_some() {
            // Its agent ends what is left when it finds the supervisor gone.
            let is_silent = |node| self.nodes[&node].is_silent;
            self.groups[id.index()].write_off(is_silent, &mut self.actions);
        } else if self.has_a_future(state) {
            self.groups[id.index()].put_off_deadline(now);
        } else if now >= *deadline && went_first && !self.has_replicas() {
            // The other ranks gave up on it before we did.
            self.groups[id.index()].blame_node(absent);
            self.lose_to_silence(absent, silence);
        }
    }

    /// Decides what becomes of a group that has stopped.
    pub(super) fn settle(&mut self, id: GroupId) {
        self.mind_absent_nodes(id);
        let state = &mut self.groups[id.index()];
        if state.is_over() {
            return;
        }
        let diagnosis = state.settle(self.clock, &mut self.actions);
        if !state.is_over() {
            return;
        }
        // Where Slurm signals every process, the ranks may go before this one hears of the job's end.
        let is_excused = state.was_signalled && self.ending.is_some();
        let is_excused = is_excused || self.job_of(id).is_some_and(|job| job.is_leaving);
        let state = &mut self.groups[id.index()];
        let Some(mut diagnosis) = diagnosis.filter(|_| !is_excused) else {
            state.phase = Phase::Stopped;
            return self.retire(id);
        };
        let node = &self.nodes[&state.launches[diagnosis.launch].node];
        let is_shut_down = state.was_signalled && node.signalled_at.is_some();
        diagnosis.fix = diagnosis.fix.or(is_shut_down.then_some(SIGNAL_FIX));
        let lost = match &node.phase {
            NodePhase::Lost(report) if diagnosis.culprit == Culprit::Node => Some(report.clone()),
            _ => None,
        };
        if let Some(next) = self.restart(id, &diagnosis) {
            return self.report(id, diagnosis, &next);
        }
        self.retire(id);
        let report = self.facts.failure(&self.groups[id.index()], &diagnosis);
        if let Some(job) = self.job_of(id) {
            job.report.get_or_insert(report);
            return;
        }
        // A stop that came after the failure, as from a script's closing `kill`, does not undo it.
        let have_all_failed = || self.groups.iter().all(|state| state.phase == Phase::Failed);
        let is_finished = self.ending == Some(Ending::Stopped(Stop::Finished));
        let is_left = |state: &GroupState| !state.is_over() && self.is_home(state.group.head());
        let is_last = !self.groups.iter().any(is_left) && !self.outlives_its_replicas();
        if is_last && (self.ending.is_none() || have_all_failed() && !is_finished) {
            self.ending = None;
            self.stop(Ending::Failed(
                format!("error: {}", lost.unwrap_or(report)),
                diagnosis.status,
            ));
        } else if let Some(going_on) = self.going_on().filter(|_| lost.is_none()) {
            self.report(id, diagnosis, &going_on);
        } else if is_finished && lost.is_none() {
            self.report(id, diagnosis, "the others have finished its work");
        }
        self.announce_replicas();
    }

    /// Has a group that has failed start again, if it may, and gives the line that says so.
    fn restart(&mut self, id: GroupId, diagnosis: &Diagnosis) -> Option<String> {
        let (budget, state) = (self.restarts(), &mut self.groups[id.index()]);
        if self.ending.is_some() || !state.may_restart {
            return None;
        }
        let (name, restarts) = (&state.group.name, &mut state.restarts);
        let (wait, line) = if diagnosis.is_port_race && restarts.take_port_try() {
            let tries = restarts.port_tries;
            (
                PORT_WAIT,
                format!("{name} lost a race for a port; trying again ({tries} of {PORT_TRIES})"),
            )
        } else {
            let wait = restarts.take(if state.has_served { budget } else { 0 })?;
            let used = restarts.used;
            (wait, format!("restarting {name} ({used} of {budget}) in {}", show_duration(wait)))
        };
        state.restart_at(self.clock + wait);
        Some(line)
    }

    /// Tells of a failure that the service outlives, and of what comes `next`. Replicas tend to
    /// fail alike, so only the first is told of in full.
    fn report(&mut self, id: GroupId, diagnosis: Diagnosis, next: &str) {
        let state = &self.groups[id.index()];
        let is_repeat = self
            .last_reported
            .as_ref()
            .is_some_and(|(last, at)| self.clock - *at < REPEAT_TIME && diagnosis.repeats(last));
        let lines = if is_repeat {
            format!("{}, as above; {next}", self.facts.headline(state, &diagnosis))
        } else {
            let lines = format!("{}\n{next}", self.facts.failure(state, &diagnosis));
            self.last_reported = Some((diagnosis, self.clock));
            lines
        };
        self.actions.push(Action::Say(lines));
    }
}
