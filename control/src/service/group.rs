//! The life of one group: its launches start stage by stage, serve, and end together.

use super::Action;
use super::failure::{Clues, Diagnosis, Trigger};
use super::restarts::Restarts;
use super::usage::Usage;
use crate::messages::{End, LaunchId, ToAgent};
use slurm_vllm_plan::ids::NodeId;
use slurm_vllm_plan::service::{Group, Launch, Listener, Plan, Role};
use slurm_vllm_plan::vllm::log::{Stage, Weight};
use std::collections::BTreeSet;
use std::time::Duration;

/// For ranks that follow a failure or a stopped head: time to print their last words.
const GRACE: Duration = Duration::from_secs(2);
/// Beyond its grace, for a process that even `KILL` does not end.
const STOP_SLACK: Duration = Duration::from_secs(8);
/// For the launch that failed first to end by itself. `ray start` looks at its daemons once a second.
const LAST_WORDS: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, PartialEq)]
pub enum Phase {
    /// It waits for nodes to report. Until then its place is only a guess.
    Unplaced,
    /// Its nodes are being prepared.
    Placed,
    /// With the nodes that have yet to show that they reach its head.
    Planned {
        untried: BTreeSet<NodeId>,
    },
    Starting,
    Serving,
    /// With what it failed of, and when, unless it was asked to stop.
    Stopping {
        failure: Option<(Trigger, Duration)>,
        deadline: Duration,
        /// Until then nothing is stopped, since all that has ended so far only lost a peer.
        held_until: Option<Duration>,
    },
    /// It has failed and nothing of it runs. It starts again at this time.
    Restarting(Duration),
    Stopped,
    Failed,
}

/// Whether a group's nodes answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Here,
    /// One is silent, or is catching up on files after a silence.
    Away,
    /// Its server is catching up on the calls that it has missed.
    Returning,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum LaunchPhase {
    #[default]
    Pending,
    Running,
    /// It has done what the next stage waits for.
    Up,
    /// It has been told to stop, or has exited.
    Ending,
    /// It gave up waiting for a slow head, and starts again once it is gone.
    Retrying,
    Gone,
}

#[derive(Debug, Clone, Default)]
pub struct Member {
    pub phase: LaunchPhase,
    pub stage: Stage,
    pub gave_up_on_head: bool,
    /// A rank that is started again prints and reads as before, which is no progress.
    pub is_repeating: bool,
    /// A Ray worker gets one more try, once its head is up.
    pub was_deferred: bool,
}

pub struct GroupState {
    pub group: Group,
    /// Its plan, once it has one.
    pub listener: Option<Listener>,
    pub launches: Vec<Launch>,
    pub phase: Phase,
    pub presence: Presence,
    pub run: u32,
    /// One for each launch.
    pub members: Vec<Member>,
    pub has_served: bool,
    pub may_restart: bool,
    pub restarts: Restarts,
    pub is_sleeping: bool,
    /// Whether the gateway keeps it waiting, which is no lack of progress.
    pub is_held: bool,
    /// Whether it failed just after an agent had been sent TERM.
    pub was_signalled: bool,
    pub progress_at: Duration,
    pub clues: Clues,
    /// The lines that say its server listens, kept back until the gateway does.
    pub held_lines: Vec<String>,
    pub usage: Vec<Usage>,
    /// The runs that have served, and whose counters were not read at their end.
    pub uncounted_runs: u32,
    /// The requests that a gateway has sent to it.
    pub sent: Option<u64>,
    pub pin_cpus: bool,
}

impl GroupState {
    pub fn new(group: Group) -> Self {
        Self {
            listener: None,
            launches: Vec::new(),
            phase: Phase::Unplaced,
            presence: Presence::Here,
            run: 0,
            members: Vec::new(),
            has_served: false,
            may_restart: true,
            restarts: Restarts::default(),
            is_sleeping: false,
            is_held: false,
            was_signalled: false,
            progress_at: Duration::ZERO,
            clues: Clues::default(),
            held_lines: Vec::new(),
            usage: vec![Usage::default(); group.instances.len()],
            uncounted_runs: 0,
            sent: None,
            pin_cpus: false,
            group,
        }
    }

    pub fn take_plan(&mut self, plan: Plan, untried: BTreeSet<NodeId>, pin_cpus: bool) {
        self.members = vec![Member::default(); plan.launches.len()];
        self.may_restart &= plan.listener != Listener::Script;
        (self.listener, self.launches) = (Some(plan.listener), plan.launches);
        (self.phase, self.pin_cpus) = (Phase::Planned { untried }, pin_cpus);
    }

    fn id(&self, index: usize) -> LaunchId {
        LaunchId { group: self.group.id, index, run: self.run }
    }

    pub fn head(&self) -> Option<usize> {
        self.launches.iter().position(|launch| launch.role == Role::Head)
    }

    /// Its head, if that is the script's own engine, which we neither watch nor stop.
    fn head_in_script(&self) -> Option<usize> {
        self.head().filter(|_| self.listener == Some(Listener::Script))
    }

    /// Whether its start is now in the script's hands, where no progress can be seen.
    pub fn waits_for_script(&self) -> bool {
        self.head_in_script().is_some_and(|head| self.members[head].phase == LaunchPhase::Running)
    }

    /// The launch whose log has the lines of a rank. Ray passes those of its actors to the head.
    pub fn launch_of(&self, rank: usize) -> Option<usize> {
        let node = self.group.instances.get(rank)?.first()?.node;
        let runs_it = |launch: &Launch| {
            launch.node == node && matches!(launch.role, Role::Head | Role::Headless)
        };
        self.launches.iter().position(runs_it).or(self.head())
    }

    /// The gateway's count of a replica's requests, where vLLM's own has gaps.
    pub fn sent_instead(&self) -> Option<u64> {
        let has_gaps = self.uncounted_runs > u32::from(self.phase == Phase::Serving);
        self.sent.filter(|_| has_gaps && self.usage.len() == 1)
    }

    pub fn is_live(&self) -> bool {
        !self.is_over() && !matches!(self.phase, Phase::Stopping { .. })
    }

    /// Whether it has come as far as its first start, or will never.
    pub fn has_begun(&self) -> bool {
        !matches!(self.phase, Phase::Unplaced | Phase::Placed | Phase::Planned { .. })
    }

    pub fn runs(&self) -> bool {
        matches!(self.phase, Phase::Starting | Phase::Serving)
    }

    pub fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Stopped | Phase::Failed)
    }

    pub fn start_member(&mut self, index: usize, actions: &mut Vec<Action>) {
        let launch = Box::new(self.launches[index].clone());
        self.members[index].phase = LaunchPhase::Running;
        if Some(index) == self.head_in_script() {
            return actions.push(Action::StartInScript(launch));
        }
        actions.push(Action::Send(
            launch.node,
            ToAgent::Start { id: self.id(index), launch, pin_cpus: self.pin_cpus },
        ));
    }

    /// Starts the next stage if all before it is up. True once nothing is left to wait for, which
    /// only happens to a Ray cluster with no server.
    pub fn advance(&mut self, actions: &mut Vec<Action>) -> bool {
        if self.phase != Phase::Starting
            || self
                .members
                .iter()
                .any(|member| matches!(member.phase, LaunchPhase::Running | LaunchPhase::Retrying))
        {
            return false;
        }
        let is_pending = |index: &usize| self.members[*index].phase == LaunchPhase::Pending;
        let mut due = Vec::from_iter((0..self.members.len()).filter(is_pending));
        let Some(next) = due.iter().map(|index| self.launches[*index].stage).min() else {
            return true;
        };
        due.retain(|index| self.launches[*index].stage == next);
        for index in due {
            self.start_member(index, actions);
            if self.launches[index].role == Role::Head && self.presence == Presence::Here {
                actions.push(Action::Watch { group: self.group.id, run: self.run });
            }
        }
        false
    }

    pub fn start(&mut self, now: Duration, actions: &mut Vec<Action>) {
        (self.phase, self.progress_at) = (Phase::Starting, now);
        self.advance(actions);
    }

    /// All of its nodes answer again, and are up to date.
    pub fn come_back(&mut self, now: Duration, actions: &mut Vec<Action>) {
        if self.presence != Presence::Away {
            return;
        }
        (self.presence, self.progress_at) = (Presence::Here, now);
        let (group, run) = (self.group.id, self.run);
        let head = self.head().map(|head| self.members[head].phase);
        match (&self.phase, head) {
            (Phase::Serving, Some(_)) => {
                // The new watch finds out anew whether it sleeps.
                (self.presence, self.is_sleeping) = (Presence::Returning, false);
                actions.push(Action::Resume { group, run });
            }
            (Phase::Starting, Some(LaunchPhase::Running)) => {
                actions.push(Action::Watch { group, run })
            }
            _ => {}
        }
    }

    pub fn serve(&mut self, now: Duration, actions: &mut Vec<Action>) {
        (self.phase, self.has_served) = (Phase::Serving, true);
        self.uncounted_runs += 1;
        self.restarts.began_serving(now);
        self.clues.forget_port_races();
        actions.extend(
            self.launches
                .iter()
                .enumerate()
                .map(|(index, launch)| Action::Send(launch.node, ToAgent::Serving(self.id(index)))),
        );
    }

    fn stop_members(
        &mut self,
        which: impl Fn(usize) -> bool,
        grace: Duration,
        actions: &mut Vec<Action>,
    ) {
        for index in (0..self.members.len()).filter(|index| which(*index)) {
            match self.members[index].phase {
                _ if Some(index) == self.head_in_script() => {
                    self.members[index].phase = LaunchPhase::Gone
                }
                LaunchPhase::Pending | LaunchPhase::Gone => {
                    self.members[index].phase = LaunchPhase::Gone
                }
                LaunchPhase::Ending => {}
                LaunchPhase::Running | LaunchPhase::Up | LaunchPhase::Retrying => {
                    self.members[index].phase = LaunchPhase::Ending;
                    actions.push(Action::Send(
                        self.launches[index].node,
                        ToAgent::Stop { id: self.id(index), grace },
                    ));
                }
            }
        }
    }

    pub fn fail(&mut self, trigger: Trigger, now: Duration, actions: &mut Vec<Action>) {
        let lost_a_peer = self.only_lost_a_peer(&trigger, now);
        if self.is_live() {
            self.restarts.stopped_serving(now);
            self.phase = Phase::Stopping {
                failure: Some((trigger, now)),
                deadline: now + LAST_WORDS + GRACE + STOP_SLACK,
                held_until: Some(now + LAST_WORDS),
            };
            actions.push(Action::Withdraw(self.group.id));
        } else if let Phase::Stopping { failure: Some((blamed, _)), held_until: Some(_), .. } =
            &mut self.phase
            && !lost_a_peer
        {
            *blamed = trigger;
        }
        if !lost_a_peer {
            self.stop_the_rest(actions);
        }
    }

    /// Makes a failure of a stop, since a launch had died before it was asked to.
    pub fn had_failed(&mut self, trigger: Trigger, now: Duration) {
        if let Phase::Stopping { failure, .. } = &mut self.phase {
            failure.get_or_insert((trigger, now));
        }
    }

    /// Whether a launch gave up because of another, which a stop of ours would then hide.
    fn only_lost_a_peer(&self, trigger: &Trigger, now: Duration) -> bool {
        let Trigger::Exit { launch, end: End::Status(_), .. } = trigger else { return false };
        match self.clues.weight(*launch, now) {
            Some(Weight::Link) => true,
            // On Ray, the workers and engines that a head speaks of belong to other launches.
            Some(Weight::Wrapper) => {
                Some(*launch) == self.head()
                    && self.launches.iter().any(|launch| launch.role == Role::Ray)
            }
            _ => false,
        }
    }

    fn stop_the_rest(&mut self, actions: &mut Vec<Action>) {
        if let Phase::Stopping { held_until, .. } = &mut self.phase
            && held_until.take().is_some()
        {
            self.stop_members(|_| true, GRACE, actions);
        }
    }

    /// A serving head goes first, and may drain for `head_grace` while its ranks still work.
    pub fn stop(&mut self, head_grace: Duration, now: Duration, actions: &mut Vec<Action>) {
        if !self.is_live() {
            return self.stop_the_rest(actions);
        }
        let may_drain = self.phase == Phase::Serving && self.head_in_script().is_none();
        let head = self.head().filter(|_| may_drain);
        let deadline = now + head_grace + GRACE + STOP_SLACK;
        self.phase = Phase::Stopping { failure: None, deadline, held_until: None };
        actions.push(Action::Unwatch(self.group.id));
        match head {
            Some(head) => self.stop_members(|index| index == head, head_grace, actions),
            None => self.stop_members(|_| true, GRACE, actions),
        }
    }

    /// Notes that a launch has ended while the group stops; the rest follow its head.
    pub fn ended(&mut self, index: usize, phase: LaunchPhase, actions: &mut Vec<Action>) {
        self.members[index].phase = phase;
        if matches!(self.phase, Phase::Stopping { held_until: None, .. })
            && Some(index) == self.head()
        {
            self.stop_members(|_| true, GRACE, actions);
        }
    }

    /// Waits no longer for the launches on some nodes, and returns the first of them.
    pub fn write_off(
        &mut self,
        is_on: impl Fn(NodeId) -> bool,
        actions: &mut Vec<Action>,
    ) -> usize {
        let there =
            Vec::from_iter((0..self.launches.len()).filter(|at| is_on(self.launches[*at].node)));
        // The order still arrives if the node comes back in time.
        self.stop_members(|index| there.contains(&index), GRACE, actions);
        there.iter().for_each(|index| self.ended(*index, LaunchPhase::Gone, actions));
        there.first().copied().unwrap_or(0)
    }

    /// Gives a stop its whole time again, from `now`.
    pub fn put_off_deadline(&mut self, now: Duration) {
        if let Phase::Stopping { deadline, .. } = &mut self.phase {
            *deadline = now + LAST_WORDS + GRACE + STOP_SLACK;
        }
    }

    pub fn blame_node(&mut self, node: NodeId) {
        let launch = self.launches.iter().position(|launch| launch.node == node).unwrap_or(0);
        if let Phase::Stopping { failure: Some((blamed, _)), .. } = &mut self.phase {
            *blamed = Trigger::NodeLost { launch };
        }
    }

    /// Ends a stop that is complete or overdue, with the diagnosis if it was a failure.
    pub fn settle(&mut self, now: Duration, actions: &mut Vec<Action>) -> Option<Diagnosis> {
        let any_runs = self
            .members
            .iter()
            .any(|member| matches!(member.phase, LaunchPhase::Running | LaunchPhase::Up));
        if matches!(self.phase, Phase::Stopping { held_until: Some(end), .. } if now >= end || !any_runs)
        {
            self.stop_the_rest(actions);
        }
        let Phase::Stopping { failure, deadline, .. } = &self.phase else {
            return None;
        };
        let all_gone = self.members.iter().all(|member| member.phase == LaunchPhase::Gone);
        if !all_gone && now < *deadline {
            return None;
        }
        // What cannot be killed still holds its GPUs.
        self.may_restart &= all_gone;
        let diagnosis = failure.as_ref().map(|(trigger, at)| self.clues.diagnose(trigger, *at));
        // Ranks that were waiting for such a head go now.
        self.stop_members(|_| true, GRACE, actions);
        self.phase = if diagnosis.is_some() { Phase::Failed } else { Phase::Stopped };
        diagnosis
    }

    /// Forgets the run that has failed. The next one starts at `then`.
    pub fn restart_at(&mut self, then: Duration) {
        self.run += 1;
        (self.is_sleeping, self.is_held, self.was_signalled) = (false, false, false);
        (self.phase, self.clues) = (Phase::Restarting(then), Clues::default());
        self.members.fill(Member::default());
        self.held_lines.clear();
        if self.presence == Presence::Returning {
            self.presence = Presence::Here;
        }
    }

    pub fn restart_if_due(&mut self, now: Duration, actions: &mut Vec<Action>) {
        let is_due = matches!(self.phase, Phase::Restarting(then) if now >= then);
        if is_due && self.presence == Presence::Here {
            self.start(now, actions);
        }
    }

    /// The launch that a start is waiting for, and how far it has come.
    pub fn slowest(&self) -> Option<(usize, Stage)> {
        let running = self
            .members
            .iter()
            .enumerate()
            .filter(|(_, member)| member.phase == LaunchPhase::Running);
        running.map(|(index, member)| (index, member.stage)).min_by_key(|(_, stage)| *stage)
    }
}
