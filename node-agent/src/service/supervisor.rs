//! Runs a service: feeds events to its state, and carries out what that decides.

use super::agents::Agents;
use super::copies::Copies;
use super::endpoint::{self, Front};
use super::extra::Jobs;
use super::holders::Holder;
use super::inspect::{self, Inspected, ScriptFiles};
use super::offline::Offline;
use super::reporter::Reporter;
use super::srun::StepShape;
use super::watch::{self, Beginning, Watch};
use super::{Inbox, Input, Service, outcome_of, stop};
use crate::host::lease::Lease;
use crate::host::record;
use slurm_vllm_control::ending::Outcome;
use slurm_vllm_control::messages::{FromAgent, ToAgent};
use slurm_vllm_control::service::{Action, Event, State, Stop, TICK, Work};
use slurm_vllm_gateway::Gateway;
use slurm_vllm_plan::ids::{GroupId, NodeId};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Notify;
use tokio::task::{JoinHandle, JoinSet, spawn_blocking};

/// For the answers that are on their way to clients when the last server has ended.
const CLOSING_TIME: Duration = Duration::from_millis(500);

struct Supervisor {
    service: Arc<Service>,
    state: State,
    reporter: Reporter,
    agents: Agents,
    /// The tasks that prepare the service and its nodes. They end with it.
    tasks: JoinSet<()>,
    turn: Option<Lease>,
    files: ScriptFiles,
    /// `None` until the first nodes are given their files.
    copies: Option<Copies>,
    front: Option<Front>,
    offline: Option<Offline>,
    jobs: Option<Jobs>,
    /// Of the extra job that has just started.
    step_shape: StepShape,
    /// Whether it has been told to stop, and lets its requests finish first.
    is_draining: bool,
    watches: HashMap<GroupId, (JoinHandle<()>, Arc<Notify>)>,
    /// Stops the service just before Slurm kills the job.
    last_moment: Option<JoinHandle<()>>,
}

/// Returns the status to exit with.
pub async fn run(service: Arc<Service>, mut inbox: Inbox) -> i32 {
    let mut supervisor = Supervisor {
        state: State::new(service.facts()),
        reporter: Reporter::new(service.clone()),
        agents: Agents::default(),
        tasks: JoinSet::new(),
        turn: None,
        files: ScriptFiles::default(),
        copies: None,
        front: None,
        offline: None,
        jobs: None,
        step_shape: StepShape::default(),
        is_draining: false,
        watches: HashMap::new(),
        last_moment: None,
        service,
    };
    supervisor.begin();
    let mut ticks = crate::host::ticks(tokio::time::Instant::now(), TICK);
    while !supervisor.state.is_over() {
        tokio::select! {
            Some(input) = inbox.recv() => supervisor.take(input).await,
            _ = ticks.tick() => supervisor.tick(),
        }
    }
    supervisor.close(inbox).await
}

impl Supervisor {
    fn begin(&mut self) {
        if let Err(error) = self.agents.open(&self.service) {
            return self.apply(Event::Failed(format!("{error:#}")));
        }
        let service = self.service.clone();
        self.tasks.spawn(async move {
            let inspected = tokio::try_join!(inspect::run(&service), Jobs::open(&service));
            service.events.bring_or_fail(inspected.map(|(inspected, jobs)| match inspected {
                Some(inspected) => Input::Inspected(Box::new(inspected), jobs),
                None => Input::Event(Event::Stop(Stop::Finished)),
            }));
        });
    }

    fn gateway(&self) -> Option<&Gateway> {
        self.front.as_ref()?.gateway.as_ref()
    }

    async fn take(&mut self, input: Input) {
        let event = match input {
            // These are of agents that have been dismissed to make way for others.
            Input::Joined(..)
            | Input::Event(
                Event::Agent(..) | Event::Lost(..) | Event::SrunSaid { .. } | Event::SrunEnded(_),
            ) if !self.agents.are_wanted() => return,
            Input::Event(Event::Stop(Stop::Dismissed)) if self.may_drain() => return self.drain(),
            Input::Event(event) => event,
            Input::Rang(job, line) => {
                if let Some(jobs) = &mut self.jobs {
                    jobs.rang(job, line);
                }
                return;
            }
            Input::JobStarted(started, shape) => {
                self.step_shape = shape;
                Event::JobStarted(started)
            }
            Input::Joined(node, link) => {
                tracing::debug!(node = self.name(node), "its agent has joined");
                self.agents.add(node, link)
            }
            Input::Inspected(inspected, jobs) => {
                let Inspected { inspection, files, turn, offline } = *inspected;
                let vllm = inspection.planner.setting.software.vllm;
                tracing::debug!(%vllm, "the script's Python and files have been inspected");
                (self.files, self.turn, self.offline, self.jobs) = (files, turn, offline, jobs);
                Event::Inspected(Box::new(inspection))
            }
            Input::EndpointOpened(front) => {
                let unended = self.state.unended_groups();
                front
                    .gateway
                    .iter()
                    .for_each(|it| unended.iter().for_each(|id| it.expect(id.index())));
                self.reporter.starting(&self.state, &front);
                self.front = Some(front);
                Event::EndpointOpened
            }
            Input::StepsFinished => {
                let home = (self.service.job, &self.service.step_shape);
                match self.agents.start(&self.service, home, &self.state.facts().hosts) {
                    Ok(()) => return,
                    Err(error) => Event::Failed(format!("{error:#}")),
                }
            }
        };
        match &event {
            Event::Agent(node, FromAgent::Signalled)
                if node.job == self.service.job
                    && self.last_moment.as_ref().is_none_or(JoinHandle::is_finished) =>
            {
                let waiting = stop::before_kill(self.service.job, self.service.events.clone());
                self.last_moment = Some(tokio::spawn(waiting));
            }
            Event::Stop(stop) if self.state.ending().is_none() => self.prepare_to_stop(*stop).await,
            Event::Lost(node, why) => tracing::debug!(node = self.name(*node), why, "agent gone"),
            _ => {}
        }
        self.apply(event);
    }

    fn name(&self, node: NodeId) -> &str {
        &self.state.facts().hosts[&node].name
    }

    fn apply(&mut self, event: Event) {
        for action in self.state.handle(event) {
            self.carry_out(action);
        }
    }

    fn tick(&mut self) {
        self.apply(Event::Tick);
        self.count_traffic();
        self.reporter.tick(&self.state);
        while self.tasks.try_join_next().is_some() {}
    }

    fn count_traffic(&mut self) {
        let Some(gateway) = self.gateway() else { return };
        let loads = Vec::from_iter(self.state.groups().map(|group| gateway.load(group.id.index())));
        let is_busy = gateway.waiting() > 0 || loads.iter().any(|load| load.in_flight > 0);
        let work = self.jobs.as_ref().filter(|_| !self.is_draining).map(|_| Work {
            at: record::steady_now(),
            queued: gateway.waiting() as u64,
            in_flight: (0..).map(GroupId).zip(loads.iter().map(|load| load.in_flight)).collect(),
            longest: gateway.take_longest(),
        });
        self.apply(Event::Traffic {
            sent: loads.iter().map(|load| load.requests).collect(),
            is_busy,
        });
        work.into_iter().for_each(|work| self.apply(Event::Work(work)));
    }

    /// Only a service that others may be using. A second `stop` does not wait.
    fn may_drain(&self) -> bool {
        let is_shared = self.service.is_named || self.jobs.is_some();
        let is_serving =
            self.state.ending().is_none() && self.state.serving_runs().next().is_some();
        is_shared && is_serving && self.offline.is_none() && !self.is_draining
    }

    fn drain(&mut self) {
        self.is_draining = true;
        self.service.owner.announce_stop();
        let target = endpoint::target(&self.service, &self.state, GroupId::FIRST).ok().flatten();
        self.tasks.spawn(stop::after_draining(
            self.gateway().cloned(),
            target,
            self.service.events.clone(),
        ));
    }

    fn announce_stop(&self) {
        self.service.owner.announce_stop();
        self.agents.send_to_all(&ToAgent::Stopping);
    }

    /// Looks at each server once more, so that the closing summary holds the script's last
    /// requests, and so that a script which ends because its server has died does not pass for one
    /// that stops a sound server.
    async fn prepare_to_stop(&mut self, stop: Stop) {
        tracing::debug!(?stop, "stopping");
        if stop == Stop::Dismissed {
            self.service.console.say("stopping, as `slurm-vllm stop` asked");
        }
        self.announce_stop();
        let mut looks = JoinSet::new();
        for (group, run, has_errors) in self.state.serving_runs() {
            let Ok(Some(target)) = endpoint::target(&self.service, &self.state, group) else {
                continue;
            };
            // After a signal, a server may be going down of the same signal.
            let is_telling = !matches!(stop, Stop::Signal(_)) || has_errors;
            looks.spawn(async move { (group, run, watch::last_look(target, is_telling).await) });
        }
        for (group, run, findings) in looks.join_all().await {
            findings
                .into_iter()
                .for_each(|finding| self.apply(Event::Watched { group, run, finding }));
        }
    }

    fn carry_out(&mut self, action: Action) {
        match &action {
            // These hold the user's text, and the agents log their orders themselves.
            Action::StartInScript(_) => {}
            Action::Send(..) | Action::Say(_) | Action::Output { .. } | Action::Wake(_) => {}
            action => tracing::debug!(?action, "decided"),
        }
        match action {
            Action::Send(node, order) => self.agents.send(node, order),
            Action::StartInScript(launch) => {
                self.offline.iter().for_each(|it| it.start_in_script(launch.clone(), &self.state))
            }
            Action::Dismiss(node) => {
                self.agents.dismiss(node);
                self.copies.iter().for_each(|copies| copies.forget(node));
            }
            Action::RestartAgents => {
                let (finishing, events) =
                    (self.agents.dismiss_all(false), self.service.events.clone());
                self.tasks.spawn(async move {
                    finishing.await;
                    events.bring(Input::StepsFinished);
                });
            }
            Action::Submit(excluded) => self.jobs.iter().for_each(|it| it.submit(excluded.clone())),
            Action::ListJobs => self.jobs.iter().for_each(Jobs::list),
            Action::StartAgents(job) => {
                let (hosts, events) = (&self.state.facts().hosts, &self.service.events);
                if let Err(error) = self.agents.start(&self.service, (job, &self.step_shape), hosts)
                {
                    let failed = hosts.keys().copied().filter(|id| id.job == job).collect();
                    events.send(Event::SrunSaid { job, line: format!("{error:#}"), failed });
                }
            }
            Action::Release(job) => {
                self.jobs.iter_mut().for_each(|jobs| jobs.release(job, self.agents.finish(job)))
            }
            Action::Drain(group) => {
                self.gateway().into_iter().for_each(|gateway| gateway.drain(group.index()));
                self.offline.iter().for_each(|offline| offline.drain(group));
            }
            Action::EndTurn => self.turn = None,
            Action::CopyFiles { ticket, nodes, may_leave } => {
                self.copy_files(ticket, nodes, may_leave)
            }
            Action::LeaveBehind(node) => self.copies.iter().for_each(|it| it.leave_behind(node)),
            Action::OpenEndpoint => {
                let copies = self.copies();
                self.offline.iter().for_each(|it| it.open(&self.state, copies.clone()));
                let opening = endpoint::open(self.service.clone(), &self.state, copies);
                let events = self.service.events.clone();
                self.tasks.spawn(async move {
                    events.bring_or_fail(opening.await.map(Input::EndpointOpened))
                });
            }
            Action::Watch { group, run } => self.watch(group, run, Beginning::FirstToken),
            Action::Resume { group, run } => self.watch(group, run, Beginning::Resume),
            Action::Wake(group) => {
                self.watches.get(&group).into_iter().for_each(|(_, wake)| wake.notify_one())
            }
            Action::Unwatch(group) => self.unwatch(group),
            Action::Suspend(group) => {
                self.unwatch(group);
                self.gateway().into_iter().for_each(|gateway| gateway.suspend(group.index()));
                self.offline.iter().for_each(|offline| offline.withdraw(group, false));
            }
            Action::Withdraw(group) => {
                self.unwatch(group);
                self.gateway().into_iter().for_each(|gateway| gateway.remove(group.index()));
                self.offline.iter().for_each(|offline| offline.withdraw(group, true));
            }
            Action::Retire(group) => {
                self.gateway().into_iter().for_each(|gateway| gateway.retire(group.index()));
                self.offline.iter().for_each(|offline| offline.retire(group));
            }
            Action::Say(lines) => self.reporter.say(lines),
            Action::Output { is_stderr, text } => self.service.console.forward(is_stderr, &text),
            Action::Opened => match self.service.published.as_ref().map(|it| it.open()).transpose()
            {
                Ok(forwarding) => {
                    forwarding.into_iter().for_each(|it| _ = self.tasks.spawn(it));
                    self.front.iter().for_each(|it| self.reporter.ready(&self.state, it));
                }
                Err(error) => self.service.events.send(Event::Failed(format!("{error:#}"))),
            },
        }
    }

    fn copies(&mut self) -> Copies {
        let copies = self.copies.get_or_insert_with(|| {
            let all = self.state.groups().flat_map(|group| group.nodes()).collect();
            Copies::new(&self.service, std::mem::take(&mut self.files), all)
        });
        copies.clone()
    }

    fn copy_files(&mut self, ticket: u32, nodes: Vec<NodeId>, may_leave: bool) {
        let copies = self.copies();
        let holder = |id: &NodeId| {
            let (link, node) = (self.agents.link(*id)?, self.state.pool().get(id)?);
            Some((*id, Holder::new(node, link)))
        };
        let giving = copies.give(nodes.iter().filter_map(holder).collect(), may_leave);
        let events = self.service.events.clone();
        self.tasks.spawn(async move {
            for (nodes, outcome) in giving.await {
                events.send(Event::Files { ticket, nodes, outcome });
            }
        });
    }

    fn watch(&mut self, group: GroupId, run: u32, beginning: Beginning) {
        self.unwatch(group);
        if let Some((offline, server)) = self.offline.as_ref().zip(self.state.server(group)) {
            return match offline.connect(&self.service, &server, run) {
                Ok(link) => self.watches.extend(link.map(|link| (group, link))),
                Err(error) => self.service.events.send(Event::Failed(format!("{error:#}"))),
            };
        }
        let target = match endpoint::target(&self.service, &self.state, group) {
            Ok(Some(target)) => target,
            Ok(None) => return,
            Err(error) => return self.service.events.send(Event::Failed(format!("{error:#}"))),
        };
        let Some(server) = self.state.server(group) else { return };
        let watch = Watch::new(&self.service, server.group, run, target, self.gateway().cloned());
        let wake = watch.wake.clone();
        self.watches.insert(group, (watch.spawn(beginning), wake));
    }

    fn unwatch(&mut self, group: GroupId) {
        self.watches.remove(&group).into_iter().for_each(|(task, _)| task.abort());
    }

    async fn close(mut self, mut inbox: Inbox) -> i32 {
        self.announce_stop();
        self.tasks.abort_all();
        self.turn = None;
        self.count_traffic();
        if let Some(gateway) = self.gateway() {
            gateway.close(CLOSING_TIME).await;
        }
        self.front = None;
        if let Some(offline) = self.offline.take() {
            offline.close().await;
        }
        let service = self.service.clone();
        let mut outcome = outcome_of(service.call.server.verb, self.state.outcome());
        // Another server that was still loading at the first look may have taken the port since.
        if let Some(port) = self.reporter.port_never_served()
            && outcome == Outcome::Failed
            && !service.workload.options().starts_first()
            && service.published.is_none()
            && endpoint::check_port(service.call.flags.value("host"), port, Some(&service.owner))
                .await
                .is_err()
        {
            outcome = Outcome::EndpointTaken;
        }
        self.reporter.ended(&self.state, outcome);

        let finishing = self.agents.dismiss_all(self.state.has_absent_nodes());
        // This drops the link of an agent that comes late, which dismisses it as well.
        let stopped = tokio::spawn(async move {
            while !matches!(inbox.recv().await, Some(Input::Event(Event::Stop(_))) | None) {}
        });
        finishing.await;
        if let Some(jobs) = self.jobs.take() {
            jobs.close().await;
        }
        let missing = self.state.missing_node().map(String::from);
        if let Some(node) = missing.filter(|_| !service.console.is_under_a_batch_wrapper) {
            let (job, console) = (service.job, service.console.clone());
            let waiting =
                move || crate::host::requeue::wait_for_slurm(job, &node, |it| console.say(it));
            tokio::select! {
                _ = spawn_blocking(waiting) => {}
                _ = stopped => {}
            }
        }
        self.state.exit_status()
    }
}
