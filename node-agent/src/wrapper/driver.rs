//! The wrapper's one loop. It turns signals, exits and the supervisors' notes into events for
//! [`Wrapper`], and carries out the actions that come back.

use super::activity::Observer;
use super::attempts::AttemptWatch;
use super::batch_container::{self, Holder};
use super::messages::Messages;
use super::script::Script;
use super::snapshot_log::SnapshotLog;
use super::state_files::{Added, StateFiles};
use super::supervisors::{Connection, Supervisors};
use super::uncaught::UncaughtServers;
use super::witness::{self, ScriptGroup, Witnesses};
use super::{podman, pyxis_steps};
use crate::channel::notes::Note;
use crate::host::briefing::Briefing;
use crate::host::hooks::{Hooks, WRAPPER_SOCKET};
use crate::host::os::processes::{self, Tree};
use crate::host::os::{self, raw, sockets};
use crate::host::site::Site;
use crate::host::{record, say, slurm};
use crate::invocation::container::relay;
use crate::service::SCRIPT_ENDED;
use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;
use slurm_vllm_control::ending::{
    self, Action, DEFAULT_LIMIT, Delivery, Event, Exit, Notice, Outcome, Process, Sent,
    ServiceKind, Snapshot, Wrapper,
};
use slurm_vllm_plan::names;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::values::NEVER;
use slurm_vllm_plan::vllm::command::ServerCommand;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use tracing::debug;

/// For the daemons that a script has left to end by themselves, after TERM.
const LEFTOVER_GRACE: Duration = Duration::from_secs(1);
/// For Podman to remove a container that has been killed.
const PODMAN_TIME: Duration = Duration::from_secs(8);
/// How long before Slurm's KILL the hooks' folder is removed. The loop wakes every second.
const CLEAN_UP_TIME: Duration = Duration::from_secs(2);

/// What only a batch script's wrapper knows.
pub struct Batch {
    pub job: u32,
    pub log_dir: PathBuf,
    pub added: Vec<Added>,
    /// The script itself.
    pub text: String,
}

pub struct Driver {
    wrapper: Wrapper,
    began: Instant,
    script: Script,
    /// These two are forgotten once they are reaped, as their ids may then be used again.
    script_pid: Option<Pid>,
    managed_pid: Option<Pid>,
    /// What the managed service has for the script.
    variables: Option<Vec<(String, String)>>,
    signals: SignalFd,
    witnesses: Witnesses,
    hooks: Hooks,
    supervisors: Supervisors,
    /// Only a batch script's wrapper follows them.
    state_files: Option<StateFiles>,
    uncaught: UncaughtServers,
    observer: Observer,
    attempts: AttemptWatch,
    messages: Messages,
    /// The job's time limit, in seconds since 1970.
    time_limit: Option<u64>,
    snapshot_log: SnapshotLog,
    lost_node: Option<String>,
    /// Whether TERM has come, as it does when Slurm ends the job.
    is_terminated: bool,
    /// When Slurm will kill this process, once it is ending the job.
    killed_at: Arc<OnceLock<Instant>>,
    /// For a batch script in a container.
    holder: Option<Holder>,
}

/// How long a script may wait for a dead service.
fn script_limit(options: &Options) -> Option<Duration> {
    let by_default = options.timeout.map_or(DEFAULT_LIMIT, |timeout| timeout.min(DEFAULT_LIMIT));
    Some(options.script_timeout.unwrap_or(by_default)).filter(|limit| *limit != NEVER)
}

fn signal_name(number: i32) -> String {
    Signal::try_from(number).map_or(format!("signal {number}"), |signal| signal.to_string())
}

impl Driver {
    /// Installs the hooks and starts the managed service, if there is one. From here on, a signal
    /// waits to be passed on.
    pub fn start(
        mut script: Script,
        site: &Site,
        batch: Option<Batch>,
        time_limit: Option<u64>,
        briefing: Option<Briefing>,
    ) -> Result<Self> {
        // A server that the script has detached must still be found, and ended.
        nix::sys::prctl::set_child_subreaper(true)?;
        let signals = witness::hold_back()?;
        let hooks = Hooks::install(os::own_path()?, site, &mut script.environment)?.kept();
        briefing.inspect(|briefing| briefing.leave_in(hooks.path()));
        let mut supervisors = Supervisors::default();
        supervisors.listen(&hooks.path().join(WRAPPER_SOCKET))?;
        let (state_files, text) = batch
            .map(|batch| (StateFiles::follow(batch.job, batch.log_dir, batch.added), batch.text))
            .unzip();
        let container = script.environment.remove(names::BATCH_CONTAINER);
        let on_host = script.environment.clone();
        let holder = container.map(|words| {
            batch_container::enter(
                &serde_json::from_str::<Vec<_>>(&words)?,
                hooks.path(),
                &mut script,
            )
        });
        let holder = holder.transpose()?;
        let managed =
            script.options.starts_first().then(|| script.start_service(on_host)).transpose()?;
        Ok(Self {
            wrapper: Wrapper::new(script_limit(&script.options), managed.map(Pid::as_raw)),
            began: Instant::now(),
            messages: Messages::new(script.options.flag("script-timeout")),
            script,
            script_pid: None,
            managed_pid: managed,
            variables: None,
            signals,
            witnesses: Witnesses::default(),
            hooks,
            supervisors,
            state_files,
            uncaught: UncaughtServers::default(),
            observer: Observer::new(text.unwrap_or_default()),
            attempts: AttemptWatch::default(),
            time_limit,
            snapshot_log: SnapshotLog::default(),
            lost_node: None,
            is_terminated: false,
            killed_at: Arc::default(),
            holder,
        })
    }

    /// Runs the script and stops its services. Returns how the job is to end.
    pub fn run(&mut self) -> Result<Exit> {
        loop {
            self.handle(Event::Tick)?;
            self.supervisors.release_waiting();
            if let Some(exit) = self.wrapper.status() {
                debug!("the job ends with {exit:?}");
                self.witnesses = Witnesses::default();
                return Ok(exit);
            }
            self.wait(self.began + self.wrapper.deadline().unwrap_or_default())?;
        }
    }

    pub fn has_seen_a_service(&self) -> bool {
        self.wrapper.has_seen_a_service()
    }

    /// A node that a failed service lost.
    pub fn lost_node(&self) -> Option<String> {
        self.lost_node.clone()
    }

    /// Ends the daemons that a batch script has left, such as its own Ray. Slurm does that too, but
    /// without cgroups it loses them once this process, which has adopted them, is gone.
    pub fn end_leftovers(&mut self) -> Result<()> {
        for (signal, grace) in [(Signal::SIGTERM, LEFTOVER_GRACE), (Signal::SIGKILL, PODMAN_TIME)] {
            if !podman::is_at_work() {
                break;
            }
            podman::contained().into_iter().for_each(|pid| _ = kill(pid, signal));
            let deadline = Instant::now() + grace;
            while podman::is_at_work() && Instant::now() < deadline {
                self.wait(deadline)?;
            }
        }
        // A signal to srun would kill its tasks outright; the job's end stops them in good order.
        // The relay ends with this process.
        let left = || {
            let mut left = Tree::now().descendants(Pid::this());
            left.retain(|pid| !["srun", relay::NAME].contains(&&*processes::name(*pid)));
            left
        };
        // A `tee` ends by itself, once it has written what it has.
        for pid in left().into_iter().filter(|pid| processes::name(*pid) != "tee") {
            debug!("ending process {pid} ({}), which the script has left", processes::name(pid));
            let _ = kill(pid, Signal::SIGTERM);
        }
        let deadline = Instant::now() + LEFTOVER_GRACE;
        while !left().is_empty() && Instant::now() < deadline {
            self.wait(deadline)?;
        }
        for pid in left() {
            let _ = kill(pid, Signal::SIGKILL);
        }
        // A signal to srun kills the wrapper of its step outright.
        self.hooks.path().parent().into_iter().for_each(os::private_dir::sweep);
        Ok(())
    }

    /// It reaps nothing, since another thread now runs commands and waits for them.
    pub fn until_terminated(&mut self, is_done: impl Fn() -> bool) {
        while !self.is_terminated && !is_done() {
            let _ = poll(&mut [PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)], 200u8);
            while self.next_signal().is_some() {}
        }
    }

    /// Waits until something happens, or until `deadline`, and sends all that has happened.
    fn wait(&mut self, deadline: Instant) -> Result<()> {
        // `poll` counts whole milliseconds, and must not return early.
        let left = deadline.saturating_duration_since(Instant::now()) + Duration::from_micros(999);
        let descriptors = self.supervisors.descriptors().chain(self.witnesses.descriptors());
        let descriptors = descriptors.chain(self.hooks.deletions()).chain([self.signals.as_fd()]);
        let mut watched: Vec<PollFd> =
            descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let _ = poll(&mut watched, PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX));

        while let Some(signal) = self.next_signal() {
            self.handle(Event::Signal(signal))?;
        }
        if let Some(script) = self.script_pid {
            let reports = self.witnesses.read(script);
            self.handle(Event::Witnesses(reports))?;
        }
        self.renew_hooks();
        self.reap()?;
        self.read_notes()?;
        if self.hooks.is_taken() {
            self.handle(Event::HooksTaken)?;
        }
        Ok(())
    }

    /// The next signal that is meant for the script.
    fn next_signal(&mut self) -> Option<Sent> {
        loop {
            let info = self.signals.read_signal().ok()??;
            let signal = Sent { number: info.ssi_signo as i32, sender: info.ssi_pid as i32 };
            self.is_terminated |= signal.number == libc::SIGTERM;
            // Only a TERM from root can be Slurm's.
            if let (libc::SIGTERM, 0, Some(job)) = (signal.number, info.ssi_uid, slurm::own_job()) {
                let killed_at = self.killed_at.clone();
                std::thread::spawn(move || slurm::time_of_kill(job).map(|at| killed_at.set(at)));
            }
            // A write to a closed pipe raises PIPE, which is this process's own.
            if signal.number != libc::SIGCHLD && info.ssi_pid != std::process::id() {
                debug!("got {} from process {}", signal_name(signal.number), signal.sender);
                return Some(signal);
            }
        }
    }

    fn renew_hooks(&mut self) {
        let socket = self.hooks.path().join(WRAPPER_SOCKET);
        if self.killed_at.get().is_some_and(|at| Instant::now() + CLEAN_UP_TIME > *at) {
            self.hooks.remove();
        } else if self.hooks.renew() && !socket.exists() {
            let _ = self.supervisors.listen(&socket);
        }
    }

    fn reap(&mut self) -> Result<()> {
        while let raw::Reaped::Child(pid, exit) = raw::reap() {
            self.witnesses.reaped(pid);
            if self.script_pid.take_if(|script| *script == pid).is_some() {
                debug!("the script has ended with {exit:?}");
                self.witnesses = Witnesses::default();
                self.handle(Event::ScriptExited(exit))?;
            } else if self.managed_pid.take_if(|managed| *managed == pid).is_some() {
                debug!("the managed service's supervisor has ended with {exit:?}");
                self.handle(Event::ManagedExited(exit))?;
            }
        }
        Ok(())
    }

    fn read_notes(&mut self) -> Result<()> {
        self.supervisors.accept();
        for mut connection in std::mem::take(&mut self.supervisors.connections) {
            let (notes, is_open) = connection.read();
            notes.into_iter().try_for_each(|note| self.noted(note, &mut connection))?;
            match is_open {
                true => self.supervisors.connections.push(connection),
                false => self.handle(Event::Disconnected(connection.id))?,
            }
        }
        Ok(())
    }

    fn noted(&mut self, note: Note, connection: &mut Connection) -> Result<()> {
        let (from, pid) = (connection.id, connection.pid.map(Pid::as_raw));
        let supervisor = pid.unwrap_or(0);
        match note {
            Note::Started { address, is_ray } => {
                let kind = if is_ray { ServiceKind::Ray } else { ServiceKind::Server };
                debug!("supervisor {supervisor} starts a service at {address:?}: {kind:?}");
                connection.is_supervisor = true;
                self.handle(Event::Announced { from, pid, address, kind })?;
                connection.answer(self.state_files.is_some());
            }
            Note::Ready { variables, port } => {
                debug!(port, "the service of supervisor {supervisor} is ready");
                if connection.pid == self.managed_pid {
                    self.variables = Some(variables);
                }
                self.handle(Event::Ready { from, port })?;
            }
            Note::Ended { outcome, lost_node } => {
                debug!(lost_node, "supervisor {supervisor} has ended its service: {outcome:?}");
                self.lost_node = lost_node.or(self.lost_node.take());
                self.handle(Event::Ended { from, outcome })?;
                connection.awaits_look = outcome == Outcome::EndpointTaken;
            }
            Note::Line(lines, sink) => self.messages.repeat(&lines, sink),
            Note::Aside(lines, sink) => self.messages.repeat_unread(&lines, sink),
            Note::Failure(report, sink) => self.messages.failed(report, sink),
        }
        Ok(())
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        for action in self.wrapper.handle(self.began.elapsed(), event) {
            if let Some(answer) = self.perform(action)? {
                self.handle(answer)?;
            }
        }
        Ok(())
    }

    /// Returns the event that answers the action, if it has one.
    fn perform(&mut self, action: Action) -> Result<Option<Event>> {
        match action {
            Action::StartScript => return self.start_script(),
            Action::SignalManaged(number) => {
                debug!(
                    "{} goes to the managed service: there is no script yet",
                    signal_name(number)
                );
                self.managed_pid.into_iter().for_each(|pid| raw::send_signal(pid, number));
            }
            Action::Forward(signal, delivery) => self.forward(signal, delivery),
            Action::TerminateScript => self.signal_whole_script(Signal::SIGTERM),
            Action::KillScript => self.signal_whole_script(Signal::SIGKILL),
            Action::RoutineChecks => return Ok(self.routine_checks()),
            Action::TakeSnapshot => return Ok(Some(Event::Snapshot(self.take_snapshot()))),
            Action::Listen(addresses) => {
                let was_listening = self.attempts.is_listening();
                self.attempts.listen(&addresses);
                if !was_listening && self.attempts.is_listening() {
                    debug!("listening at {addresses:?}, to see whether the script still polls it");
                }
                return Ok(self.attempts.is_listening().then_some(Event::Listening));
            }
            Action::NoteLogs => self.attempts.note_logs(&self.script_processes()),
            Action::WatchLogs => self.attempts.watch_logs(),
            Action::FindUnannounced => {
                return Ok((!self.has_unannounced_supervisor()).then_some(Event::AllAnnounced));
            }
            Action::StopSupervisor(pid) => {
                debug!("stopping supervisor {pid}, since the script has ended");
                raw::send_signal(Pid::from_raw(pid), SCRIPT_ENDED as i32);
            }
            Action::ContinueSupervisor(pid) => raw::send_signal(Pid::from_raw(pid), libc::SIGCONT),
            Action::KillSupervisor(pid) => {
                debug!("killing supervisor {pid}, which has not stopped in time");
                raw::send_signal(Pid::from_raw(pid), libc::SIGKILL);
            }
            Action::ReadStepServices => {
                let services = self.state_files.as_mut().map(StateFiles::finish);
                return Ok(Some(Event::LastStepServices(services.unwrap_or_default())));
            }
            Action::Tell(notice) => {
                if let Notice::EndingScript(reason) = notice {
                    debug!(
                        "ending the script: {reason:?}, as this shows:{}",
                        self.snapshot_log.last
                    );
                }
                self.messages.tell(notice);
            }
        }
        Ok(None)
    }

    fn start_script(&mut self) -> Result<Option<Event>> {
        if let Some(variables) = self.variables.take() {
            self.script.add_variables(variables)?;
        }
        let group = ScriptGroup::choose();
        match self.script.start(group) {
            Ok(pid) => {
                debug!("the script is process {pid}; its group: {group:?}");
                (self.script_pid, self.witnesses) = (Some(pid), Witnesses::start(pid, group));
                Ok(None)
            }
            Err(exit) => Ok(Some(Event::ScriptExited(exit))),
        }
    }

    fn forward(&self, signal: Sent, delivery: Delivery) {
        let Some(script) = self.script_pid else { return };
        let (target, what) = match delivery {
            Delivery::AlreadyThere => (None, "has reached the script directly"),
            Delivery::ToScript => (Some(script), "is passed on to the script"),
            Delivery::ToScriptsGroup => {
                (Some(Pid::from_raw(-script.as_raw())), "is passed on to the script's group")
            }
        };
        debug!("{} {what}", signal_name(signal.number));
        target.into_iter().for_each(|target| raw::send_signal(target, signal.number));
    }

    fn signal_whole_script(&self, signal: Signal) {
        let Some(script) = self.script_pid else { return };
        debug!("sending {signal} to the script and its descendants");
        for pid in [script].into_iter().chain(Tree::now().descendants(script)) {
            let _ = kill(pid, signal);
        }
    }

    fn routine_checks(&mut self) -> Option<Event> {
        self.supervisors.continue_stopped();
        self.uncaught.look(self.script_pid?).iter().for_each(|warning| say(warning));
        self.state_files.as_ref().map(|files| Event::StepServices(files.latest()))
    }

    /// The script's live processes, parents first.
    fn script_processes(&self) -> Vec<Pid> {
        let (tree, holder) = (Tree::now(), self.holder.as_ref().map(Holder::pid));
        let of_holder =
            Vec::from_iter(holder.iter().flat_map(|it| tree.descendants(*it)).chain(holder));
        let mut all = tree.descendants(Pid::this());
        all.retain(|pid| !self.witnesses.contains(*pid) && !of_holder.contains(pid));
        let (sruns, tasks) = pyxis_steps::find(&all, &tree);
        all.retain(|pid| !sruns.contains(pid));
        [all, tasks].concat()
    }

    fn take_snapshot(&mut self) -> Snapshot {
        let pids = self.script_processes();
        // An attempt shows only briefly, so it is looked for first.
        let attempt = self.attempts.attempt(&pids);
        let left = |end: u64| Duration::from_secs(end.saturating_sub(record::now()));
        let mut seen = self.look_at(&pids);
        // One look decides about a taken port, and it may fall between two commands of a loop.
        if self.supervisors.connections.iter().any(|connection| connection.awaits_look) {
            let again = self.look_at(&self.script_processes());
            seen = ending::with_stirring_as_busy(&seen, again);
        }
        let snapshot = Snapshot {
            processes: seen,
            refusals: sockets::failed_connections(),
            attempt,
            time_left: self.time_limit.map(left),
        };
        self.snapshot_log.note(&snapshot);
        snapshot
    }

    fn look_at(&mut self, pids: &[Pid]) -> Vec<Process> {
        self.observer.look(pids, &self.supervisors.pids(), &self.attempts.logs)
    }

    fn has_unannounced_supervisor(&self) -> bool {
        let is_caught = |pid: &Pid| {
            let words = processes::command_line(*pid);
            let verb = words.get(1).map_or("", String::as_str);
            verb == "catch" && ServerCommand::recognise(&words).is_some()
                || verb == "called" && words[0] == relay::SUPERVISOR
        };
        let known = self.supervisors.pids();
        self.script_processes().iter().any(|pid| !known.contains(pid) && is_caught(pid))
    }
}
