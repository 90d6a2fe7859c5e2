//! The life of a wrapper, from the start of its script to the job's status.
//!
//! Its driver sends [`Event::Tick`] first of all, after each batch of other events, and at
//! [`Wrapper::deadline`]. It carries out each event's actions before it sends the next.

use super::Exit;
use super::policy::{Decision, Policy, Reason};
use super::services::{Address, Outcome, ServiceId, ServiceKind};
use super::signals::{Delivery, Forwarder, Sent, WitnessReports};
use super::snapshot::Snapshot;
use std::collections::BTreeMap;
use std::time::Duration;

/// No event says what a script's processes are doing, so they are looked at this often.
const CHECK_EVERY: Duration = Duration::from_secs(1);
/// The same while the wrapper listens at a dead service's address: an attempt shows for a second.
const LISTEN_EVERY: Duration = Duration::from_millis(100);
/// A longer gap between two events means that the job was suspended.
const LONGEST_GAP: Duration = Duration::from_secs(3);
/// Between asking a script to end and killing it; Slurm's own default.
const SCRIPT_GRACE: Duration = Duration::from_secs(30);
/// For a supervisor that has just started to announce itself.
const ANNOUNCE_TIME: Duration = Duration::from_secs(1);
/// A supervisor needs less than this to stop, unless its server drains.
const STOP_TIME: Duration = Duration::from_secs(20);
const SIGKILL: i32 = 9;

/// One connection to the wrapper's socket.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId(pub u64);

/// A service in another step of the job, as its state file shows it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StepService {
    pub name: String,
    /// With the name, this tells it from an earlier service.
    pub started: u64,
    pub address: Address,
    pub outcome: Option<Outcome>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Event {
    Tick,
    Signal(Sent),
    Witnesses(WitnessReports),
    /// A supervisor starts a service. One in another process namespace has no `pid`.
    Announced {
        from: ConnectionId,
        pid: Option<i32>,
        address: Address,
        kind: ServiceKind,
    },
    Ready {
        from: ConnectionId,
        port: Option<u16>,
    },
    Ended {
        from: ConnectionId,
        outcome: Outcome,
    },
    Disconnected(ConnectionId),
    /// The supervisor that the wrapper itself started, before the script.
    ManagedExited(Exit),
    ScriptExited(Exit),
    /// Another user owns the folder from which the script's programs load our hooks.
    HooksTaken,
    StepServices(Vec<StepService>),
    /// Answers [`Action::TakeSnapshot`].
    Snapshot(Snapshot),
    /// Answers [`Action::Listen`], if an address could be had.
    Listening,
    /// Answers [`Action::FindUnannounced`], if there is no such supervisor.
    AllAnnounced,
    /// Answers [`Action::ReadStepServices`].
    LastStepServices(Vec<StepService>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Action {
    StartScript,
    /// Until there is a script, the managed service's supervisor gets the signals.
    SignalManaged(i32),
    Forward(Sent, Delivery),
    /// TERM to the script and its descendants.
    TerminateScript,
    /// KILL to the same.
    KillScript,
    /// Look for servers that were not caught, stopped supervisors and services in other steps.
    RoutineChecks,
    TakeSnapshot,
    /// Watch for attempts to connect to these addresses, and let go of all others.
    Listen(Vec<Address>),
    /// Remember the files that the script is writing, since a server's log is among them.
    NoteLogs,
    /// Watch for readers of those files.
    WatchLogs,
    /// Look for a supervisor below the wrapper that has not yet announced itself.
    FindUnannounced,
    StopSupervisor(i32),
    /// A supervisor that a signal has paused cannot stop.
    ContinueSupervisor(i32),
    KillSupervisor(i32),
    ReadStepServices,
    Tell(Notice),
}

/// What the user is told.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Notice {
    GpusIdle,
    EndingScript(Reason),
    HooksTaken,
    ManagedKilled(i32),
    /// The last failure's report once more, so that the job's output ends with it.
    LastFailure,
    /// The script succeeded, and the job fails for its service's sake.
    StatusChanged,
}

/// In their order. The script's own exit is carried along until the job's status is known.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    AwaitingManaged,
    Running,
    Terminating { until: Duration },
    Killing { until: Duration },
    AwaitingAnnouncements { script: Exit, until: Duration },
    StoppingServices { script: Exit, until: Duration },
    ReadingSteps { script: Exit },
    Finished(Exit),
}

#[derive(Debug)]
struct Supervisor {
    pid: Option<i32>,
    service: ServiceId,
    was_told_to_stop: bool,
}

#[derive(Debug)]
struct Managed {
    pid: i32,
    service: Option<ServiceId>,
    is_ready: bool,
    exit: Option<Exit>,
}

#[derive(Debug)]
pub struct Wrapper {
    phase: Phase,
    policy: Policy,
    forwarder: Forwarder,
    managed: Option<Managed>,
    supervisors: BTreeMap<ConnectionId, Supervisor>,
    in_steps: BTreeMap<(String, u64), ServiceId>,
    script_exit: Option<Exit>,
    were_hooks_taken: bool,
    /// The time of the last event.
    now: Duration,
    /// The same without the job's suspensions, during which the script has not been waiting.
    awake: Duration,
    checks_at: Duration,
    snapshot_at: Duration,
    actions: Vec<Action>,
}

impl Wrapper {
    /// `limit` is how long a script may wait for a dead service, or `None` if it is never ended.
    /// `managed` is the process id of the supervisor whose service the script waits for.
    pub fn new(limit: Option<Duration>, managed: Option<i32>) -> Self {
        Self {
            phase: Phase::AwaitingManaged,
            policy: Policy::new(limit),
            forwarder: Forwarder::default(),
            managed: managed.map(|pid| Managed { pid, service: None, is_ready: false, exit: None }),
            supervisors: BTreeMap::new(),
            in_steps: BTreeMap::new(),
            script_exit: None,
            were_hooks_taken: false,
            now: Duration::ZERO,
            awake: Duration::ZERO,
            checks_at: CHECK_EVERY,
            snapshot_at: Duration::ZERO,
            actions: Vec::new(),
        }
    }

    /// How the job ends, once that is decided.
    pub fn status(&self) -> Option<Exit> {
        if let Phase::Finished(exit) = self.phase { Some(exit) } else { None }
    }

    pub fn has_seen_a_service(&self) -> bool {
        !self.policy.services.is_empty()
    }

    /// When the next [`Event::Tick`] is due. Nothing once the status is decided.
    pub fn deadline(&self) -> Option<Duration> {
        let own = match self.phase {
            Phase::AwaitingManaged => self.checks_at,
            Phase::Running if self.policy.needs_snapshots() => self.checks_at.min(self.snapshot_at),
            Phase::Running => self.checks_at,
            Phase::Terminating { until }
            | Phase::Killing { until }
            | Phase::AwaitingAnnouncements { until, .. } => until,
            Phase::StoppingServices { until, .. } => until.min(self.now + CHECK_EVERY),
            Phase::ReadingSteps { .. } | Phase::Finished(_) => return None,
        };
        let signals = self.forwarder.deadline(self.now).filter(|_| self.has_script());
        Some(signals.map_or(own, |due| due.min(own)))
    }

    /// `now` is the time since the wrapper began.
    pub fn handle(&mut self, now: Duration, event: Event) -> Vec<Action> {
        self.awake += now.saturating_sub(self.now).min(LONGEST_GAP);
        self.now = now;
        match event {
            _ if self.status().is_some() => {}
            Event::Tick => self.tick(),
            Event::Signal(signal) => self.signalled(signal),
            Event::Witnesses(reports) if self.has_script() => {
                let decided = self.forwarder.decide(now, &reports).into_iter();
                self.actions.extend(decided.map(|(signal, way)| Action::Forward(signal, way)));
            }
            Event::Witnesses(_) => {}
            Event::Announced { from, pid, address, kind } => {
                let service = self.service_started(address, kind);
                self.supervisors.insert(from, Supervisor { pid, service, was_told_to_stop: false });
                if let Some(managed) = self.managed.as_mut().filter(|own| Some(own.pid) == pid) {
                    managed.service = Some(service);
                }
            }
            Event::Ready { from, port } => self.service_ready(from, port),
            Event::Ended { from, outcome } => {
                if let Some(service) = self.service_of(from) {
                    self.service_ended(service, outcome);
                }
            }
            Event::Disconnected(from) => self.disconnected(from),
            Event::ManagedExited(exit) => {
                self.managed.iter_mut().for_each(|managed| managed.exit = Some(exit));
            }
            Event::ScriptExited(exit) => self.script_exit = Some(exit),
            Event::HooksTaken if self.is_running() => {
                self.were_hooks_taken = true;
                self.end_script(Notice::HooksTaken);
            }
            Event::HooksTaken => {}
            Event::StepServices(services) => self.follow_steps(services),
            Event::Snapshot(snapshot) if self.is_running() => self.judge(&snapshot),
            Event::Snapshot(_) => {}
            Event::Listening => self.snapshot_at = now + LISTEN_EVERY,
            Event::AllAnnounced => {
                if let Phase::AwaitingAnnouncements { script, .. } = self.phase {
                    self.enter(Phase::StoppingServices { script, until: now + STOP_TIME });
                }
            }
            Event::LastStepServices(services) => {
                self.follow_steps(services);
                if let Phase::ReadingSteps { script } = self.phase {
                    self.finish(script);
                }
            }
        }
        std::mem::take(&mut self.actions)
    }

    /// Whether the script's process id is still its own, so that it may be signalled.
    fn has_script(&self) -> bool {
        self.script_exit.is_none()
            && matches!(
                self.phase,
                Phase::Running | Phase::Terminating { .. } | Phase::Killing { .. }
            )
    }

    fn is_running(&self) -> bool {
        self.phase == Phase::Running && self.script_exit.is_none()
    }

    fn is_managed_running(&self) -> bool {
        self.managed.as_ref().is_some_and(|managed| managed.exit.is_none())
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.tick();
    }

    fn tick(&mut self) {
        self.count_managed_exit();
        let now = self.now;
        match (self.phase, self.script_exit) {
            (Phase::AwaitingManaged, _) => self.await_managed(),
            (Phase::Running | Phase::Terminating { .. } | Phase::Killing { .. }, Some(exit)) => {
                self.script_ended(exit)
            }
            (Phase::Running, None) => {
                self.check_if_due();
                if now >= self.snapshot_at && self.policy.needs_snapshots() {
                    self.snapshot_at = now + CHECK_EVERY;
                    self.actions.push(Action::TakeSnapshot);
                }
            }
            (Phase::Terminating { until }, None) if now >= until => {
                self.actions.push(Action::KillScript);
                self.phase = Phase::Killing { until: now + SCRIPT_GRACE };
            }
            // A process that waits for a dead file system may outlive KILL.
            (Phase::Killing { until }, None) if now >= until => {
                self.script_ended(Exit::Signal(SIGKILL))
            }
            (Phase::AwaitingAnnouncements { script, until }, _) if now >= until => {
                self.enter(Phase::StoppingServices { script, until: now + STOP_TIME })
            }
            (Phase::AwaitingAnnouncements { .. }, _) => self.actions.push(Action::FindUnannounced),
            (Phase::StoppingServices { script, until }, _) => self.stop_services(script, until),
            _ => {}
        }
    }

    fn check_if_due(&mut self) {
        if self.now >= self.checks_at {
            self.checks_at = self.now + CHECK_EVERY;
            self.actions.push(Action::RoutineChecks);
        }
    }

    fn await_managed(&mut self) {
        match self.managed {
            // The script has not run, so the job has failed even if the service was only stopped.
            Some(Managed { exit: Some(Exit::Status(0)), .. }) => {
                self.phase = Phase::Finished(Exit::Status(1))
            }
            Some(Managed { exit: Some(exit), .. }) => self.phase = Phase::Finished(exit),
            Some(Managed { is_ready: false, .. }) => self.check_if_due(),
            Some(_) | None => {
                (self.phase, self.checks_at) = (Phase::Running, self.now + CHECK_EVERY);
                self.actions.push(Action::StartScript);
            }
        }
    }

    fn signalled(&mut self, signal: Sent) {
        if self.has_script() {
            self.forwarder.received(self.now, signal);
        } else if self.phase == Phase::AwaitingManaged && self.is_managed_running() {
            self.actions.push(Action::SignalManaged(signal.number));
        }
    }

    fn service_of(&self, connection: ConnectionId) -> Option<ServiceId> {
        self.supervisors.get(&connection).map(|supervisor| supervisor.service)
    }

    fn service_started(&mut self, address: Address, kind: ServiceKind) -> ServiceId {
        // The new service may need an address at which the wrapper is listening.
        self.actions.extend([Action::Listen(Vec::new()), Action::NoteLogs]);
        self.policy.services.started(address, kind)
    }

    fn service_ready(&mut self, from: ConnectionId, port: Option<u16>) {
        let Some(service) = self.service_of(from) else { return };
        if let Some(port) = port {
            self.policy.services.moved(service, Address::Port(port));
        }
        if let Some(managed) = self.managed.as_mut().filter(|own| own.service == Some(service)) {
            managed.is_ready = true;
        }
    }

    fn service_ended(&mut self, service: ServiceId, outcome: Outcome) {
        if self.policy.services.ended(service, outcome, self.awake) {
            self.actions.extend([Action::NoteLogs, Action::WatchLogs]);
            self.snapshot_at = self.now;
        }
    }

    /// A supervisor that goes without a word was killed, which is one way for a script to stop it.
    /// The managed one is not the script's to kill, and its exit will say how it ended.
    fn disconnected(&mut self, from: ConnectionId) {
        let Some(Supervisor { service, .. }) = self.supervisors.remove(&from) else { return };
        if self.managed.as_ref().is_none_or(|managed| managed.service != Some(service)) {
            self.service_ended(service, Outcome::Signalled);
        }
    }

    /// This waits for a tick, so that what the supervisor said before its exit counts first.
    fn count_managed_exit(&mut self) {
        let Some(Managed { service: Some(service), exit: Some(exit), .. }) = self.managed else {
            return;
        };
        if !self.policy.services.is_live(service) {
            return;
        }
        if let Exit::Signal(number) = exit {
            self.actions.push(Action::Tell(Notice::ManagedKilled(number)));
        }
        let outcome = if exit == Exit::Status(0) { Outcome::Signalled } else { Outcome::Failed };
        self.service_ended(service, outcome);
    }

    fn follow_steps(&mut self, services: Vec<StepService>) {
        for StepService { name, started, address, outcome } in services {
            let key = (name, started);
            let known = self.in_steps.get(&key).copied();
            let id = known.unwrap_or_else(|| self.service_started(address, ServiceKind::Server));
            self.in_steps.insert(key, id);
            if let Some(outcome) = outcome {
                self.service_ended(id, outcome);
            }
        }
    }

    fn judge(&mut self, snapshot: &Snapshot) {
        let decision = self.policy.decide(self.awake, snapshot);
        if let Decision::Listen(addresses) = decision {
            return self.actions.push(Action::Listen(addresses));
        }
        self.actions.push(Action::Listen(Vec::new()));
        match decision {
            Decision::Warn => self.actions.push(Action::Tell(Notice::GpusIdle)),
            Decision::End(reason) => self.end_script(Notice::EndingScript(reason)),
            Decision::Leave | Decision::Listen(_) => {}
        }
    }

    /// The signal goes first, since telling the user blocks while nothing reads the job's output.
    fn end_script(&mut self, why: Notice) {
        self.actions.extend([Action::TerminateScript, Action::Tell(why)]);
        self.phase = Phase::Terminating { until: self.now + SCRIPT_GRACE };
    }

    /// A script that finds another server on its port can finish before its own has announced
    /// itself. That one's failure must still count.
    fn script_ended(&mut self, exit: Exit) {
        let script = if self.were_hooks_taken { Exit::Status(1) } else { exit };
        self.actions.push(Action::Listen(Vec::new()));
        self.enter(Phase::AwaitingAnnouncements { script, until: self.now + ANNOUNCE_TIME });
    }

    fn stop_services(&mut self, script: Exit, until: Duration) {
        let pids: Vec<i32> = self.supervisors.values().filter_map(|each| each.pid).collect();
        // The managed supervisor's connection closes just before its exit, which is still needed.
        if self.now >= until || (pids.is_empty() && !self.is_managed_running()) {
            // Slurm would have killed a server that outlives its script, so this is no failure.
            self.actions.extend(pids.into_iter().map(Action::KillSupervisor));
            self.actions.push(Action::ReadStepServices);
            self.phase = Phase::ReadingSteps { script };
            return;
        }
        for supervisor in self.supervisors.values_mut() {
            let Some(pid) = supervisor.pid else { continue };
            if !std::mem::replace(&mut supervisor.was_told_to_stop, true) {
                self.actions.push(Action::StopSupervisor(pid));
            }
            self.actions.push(Action::ContinueSupervisor(pid));
        }
    }

    fn finish(&mut self, script: Exit) {
        let status = self.policy.status(script);
        if self.policy.services.last_has_failed() {
            self.actions.push(Action::Tell(Notice::LastFailure));
            if script == Exit::Status(0) && status != script {
                self.actions.push(Action::Tell(Notice::StatusChanged));
            }
        }
        self.phase = Phase::Finished(status);
    }
}
