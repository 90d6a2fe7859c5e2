//! The wrapper's one loop: signals, its children's exits, and the supervisors' notes.

use super::ending::Ending;
use super::lookout::Lookout;
use super::signals::{self, Relay};
use super::steps::Steps;
use super::supervisors::{Connection, Supervisors};
use crate::channel::notes::{self, Note, Sink};
use crate::host::hooks::Hooks;
use crate::host::os::processes::{self, Tree};
use crate::host::os::raw;
use crate::host::say;
use crate::host::slurm;
use crate::service::SCRIPT_ENDED;
use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;
use slurm_vllm_control::ending::{Address, Exit, Outcome, ServiceId};
use slurm_vllm_plan::vllm::command::ServerCommand;
use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A knock can be seen for one second.
const LISTEN_EVERY: Duration = Duration::from_millis(100);
/// A supervisor needs less than this to stop, unless its server drains.
const STOP_TIME: Duration = Duration::from_secs(20);
/// Between asking a script to end and killing it; Slurm's own default.
const SCRIPT_GRACE: Duration = Duration::from_secs(30);

pub struct Waiting {
    pub ending: Ending,
    pub steps: Option<Steps>,
    /// A node that a failed service lost.
    pub lost_node: Option<String>,
    /// Whether TERM has come, as it does when Slurm ends the job.
    is_terminated: bool,
    /// When Slurm will kill this process, once it is ending the job.
    killed_at: Arc<OnceLock<Instant>>,
    is_batch: bool,
    signals: SignalFd,
    relay: Option<Relay>,
    hooks: Hooks,
    supervisors: Supervisors,
    /// The exits of the children that are asked after, once they have ended.
    children: HashMap<Pid, Option<Exit>>,
    /// The supervisor that the wrapper started before the script, and its service.
    first: Option<(Pid, Option<ServiceId>)>,
    ready: Option<Vec<(String, String)>>,
    look_at: Instant,
    /// The last failure, and the size of the job's output once it was in there.
    failure: Option<(String, u64)>,
}

fn output_size() -> u64 {
    notes::own_metadata().map_or(0, |file| file.len())
}

impl Waiting {
    /// From here on, a signal waits to be passed on.
    pub fn begin(
        ending: Ending,
        is_batch: bool,
        hooks: impl FnOnce() -> Result<Hooks>,
    ) -> Result<Self> {
        // A server that the script has detached must still be found, and ended.
        nix::sys::prctl::set_child_subreaper(true)?;
        let (signals, hooks) = (signals::hold_back()?, hooks()?);
        let mut supervisors = Supervisors::default();
        supervisors.listen(&hooks.path().join(notes::SOCKET))?;
        Ok(Self {
            ending,
            steps: None,
            lost_node: None,
            is_terminated: false,
            killed_at: Arc::default(),
            is_batch,
            signals,
            relay: None,
            hooks,
            supervisors,
            children: HashMap::new(),
            first: None,
            ready: None,
            look_at: Instant::now(),
            failure: None,
        })
    }

    /// The service's variables, or the status to end with.
    pub fn until_ready(&mut self, service: Pid) -> Result<Vec<(String, String)>, Exit> {
        self.children.insert(service, None);
        self.first = Some((service, None));
        loop {
            if let Some(exit) = self.children[&service] {
                return Err(if exit == Exit::Status(0) { Exit::Status(1) } else { exit });
            }
            if let Some(variables) = self.ready.take() {
                return Ok(variables);
            }
            self.wait(Some(service), Instant::now() + LOOK_EVERY);
            self.supervisors.wake_frozen();
        }
    }

    /// Returns the script's own exit.
    pub fn until_script_ends(&mut self, script: Pid, has_own_group: bool) -> Exit {
        self.children.insert(script, None);
        self.relay = Some(Relay::start(script, has_own_group));
        let (mut lookout, mut chores_at) = (Lookout::default(), Instant::now() + LOOK_EVERY);
        let exit = loop {
            self.wait(None, self.look_at.min(chores_at));
            if let Some(exit) = self.children[&script] {
                break exit;
            }
            if Instant::now() >= chores_at {
                chores_at = Instant::now() + LOOK_EVERY;
                self.supervisors.wake_frozen();
                lookout.look(script).iter().for_each(|warning| say(warning));
                let records = self.steps.as_ref().and_then(|steps| steps.records.try_iter().last());
                self.ending.follow_steps(&records.unwrap_or_default(), || descendants(&self.relay));
            }
            if self.hooks.is_taken() {
                self.end_script(script, "error: ending the script, as a cleaner removed the folder from which its programs load our hooks, and another user has taken the name; tell an administrator");
                break Exit::Status(1);
            }
            if let Some(reason) = self.look() {
                break self.end_script(script, &reason);
            }
        };
        self.relay = None;
        exit
    }

    /// Why the script must end, if a look at it is due and shows that.
    fn look(&mut self) -> Option<String> {
        if Instant::now() < self.look_at {
            return None;
        }
        self.ending.now();
        let wanted = self.ending.policy.wants_a_look();
        let reason = wanted
            .then(|| self.ending.verdict(&descendants(&self.relay), &self.supervisors.pids()));
        self.look_at = Instant::now()
            + if self.ending.knocks.is_listening() { LISTEN_EVERY } else { LOOK_EVERY };
        reason.flatten()
    }

    fn end_script(&mut self, script: Pid, reason: &str) -> Exit {
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            for pid in [script].into_iter().chain(Tree::now().descendants(script)) {
                let _ = kill(pid, signal);
            }
            if signal == Signal::SIGTERM {
                say(reason);
            }
            let deadline = Instant::now() + SCRIPT_GRACE;
            while self.children[&script].is_none() && Instant::now() < deadline {
                self.wait(None, deadline);
            }
            if let Some(exit) = self.children[&script] {
                return exit;
            }
        }
        Exit::Signal(Signal::SIGKILL as i32)
    }

    /// Stops the services that the script has left.
    pub fn stop_services(&mut self) {
        self.ending.knocks.listen(&[]);
        self.wait(None, Instant::now());
        // A script that finds another server on its port can finish before its own has said a word.
        let deadline = Instant::now() + LOOK_EVERY;
        while self.has_unannounced_supervisor() && Instant::now() < deadline {
            self.wait(None, deadline);
        }
        let (deadline, mut told) = (Instant::now() + STOP_TIME, Vec::new());
        while self.has_supervisor() && Instant::now() < deadline {
            for pid in self.supervisors.pids() {
                if !told.contains(&pid) {
                    let _ = kill(pid, SCRIPT_ENDED);
                    told.push(pid);
                }
                let _ = kill(pid, Signal::SIGCONT);
            }
            self.wait(None, deadline.min(Instant::now() + LOOK_EVERY));
        }
        // Slurm would have killed a server that outlives its script, so this is no failure.
        self.first = None;
        for pid in self.supervisors.pids() {
            let _ = kill(pid, Signal::SIGKILL);
        }
        let records = self.steps.as_mut().map(Steps::finish);
        self.ending.follow_steps(&records.unwrap_or_default(), Vec::new);
        if let Some((report, size)) = self.failure.take()
            && output_size() > size
            && self.ending.policy.services.last_has_failed()
        {
            say(&report);
        }
    }

    /// The first one's connection closes just before its exit, which says whether it was killed.
    fn has_supervisor(&self) -> bool {
        !self.supervisors.pids().is_empty()
            || self.first.is_some_and(|(pid, _)| self.children[&pid].is_none())
    }

    fn has_unannounced_supervisor(&self) -> bool {
        let is_caught = |pid: &Pid| {
            let words = processes::command_line(*pid);
            words.get(1).is_some_and(|verb| verb == "catch")
                && ServerCommand::recognise(&words).is_some()
        };
        let known = self.supervisors.pids();
        descendants(&None).iter().any(|pid| !known.contains(pid) && is_caught(pid))
    }

    /// Ends the daemons that a batch script has left, such as its own Ray. Slurm does that too, but
    /// without cgroups it loses them once this process, which has adopted them, is gone.
    pub fn end_leftovers(&mut self) {
        // A signal to srun would kill its tasks outright; the job's end stops them in good order.
        let left = || {
            let mut left = descendants(&None);
            left.retain(|pid| processes::name(*pid) != "srun");
            left
        };
        // A `tee` ends by itself, once it has written what it has.
        for pid in left().into_iter().filter(|pid| processes::name(*pid) != "tee") {
            let _ = kill(pid, Signal::SIGTERM);
        }
        let deadline = Instant::now() + LOOK_EVERY;
        while !left().is_empty() && Instant::now() < deadline {
            self.wait(None, deadline);
        }
        for pid in left() {
            let _ = kill(pid, Signal::SIGKILL);
        }
    }

    /// It reaps nothing, since another thread now runs commands and waits for them.
    pub fn until_terminated(&mut self, is_done: impl Fn() -> bool) {
        while !self.is_terminated && !is_done() {
            let _ = poll(&mut [PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)], 200u8);
            self.pass_signals_on(None);
        }
    }

    /// Handles what comes first, before `deadline`. Until there is a script, `heir` gets the signals.
    fn wait(&mut self, heir: Option<Pid>, deadline: Instant) {
        let deadline =
            self.relay.as_ref().and_then(Relay::deadline).map_or(deadline, |due| due.min(deadline));
        let left = deadline.saturating_duration_since(Instant::now()) + Duration::from_micros(999);
        let descriptors =
            self.supervisors.descriptors().chain(self.relay.iter().flat_map(Relay::descriptors));
        let descriptors = descriptors.chain(self.hooks.deletions()).chain([self.signals.as_fd()]);
        let mut watched: Vec<PollFd> =
            descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let _ = poll(&mut watched, PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX));

        self.pass_signals_on(heir);
        self.renew_hooks();
        self.reap();
        self.read_notes();
        self.note_end_of_first();
    }

    fn pass_signals_on(&mut self, heir: Option<Pid>) {
        while let Ok(Some(info)) = self.signals.read_signal() {
            let number = info.ssi_signo as i32;
            self.is_terminated |= number == Signal::SIGTERM as i32;
            if let (libc::SIGTERM, 0, Some(job)) = (number, info.ssi_uid, slurm::own_job()) {
                let killed_at = self.killed_at.clone();
                std::thread::spawn(move || slurm::time_of_kill(job).map(|at| killed_at.set(at)));
            }
            // A write to a closed pipe raises PIPE, which is this process's own.
            if number == Signal::SIGCHLD as i32 || info.ssi_pid == std::process::id() {
                continue;
            }
            self.relay.iter_mut().for_each(|relay| relay.received(&info));
            heir.into_iter().for_each(|heir| raw::send_signal(heir, number));
        }
        self.relay.iter_mut().for_each(Relay::pass_on);
    }

    fn renew_hooks(&mut self) {
        let socket = self.hooks.path().join(notes::SOCKET);
        if self.killed_at.get().is_some_and(|at| Instant::now() + 2 * LOOK_EVERY > *at) {
            self.hooks.remove();
        } else if self.hooks.renew() && !socket.exists() {
            let _ = self.supervisors.listen(&socket);
        }
    }

    fn reap(&mut self) {
        while let raw::Reaped::Child(pid, exit) = raw::reap() {
            self.children.entry(pid).and_modify(|known| *known = Some(exit));
            if let Some(relay) = &mut self.relay {
                relay.reaped(pid);
            }
            // Its id is free again, so nothing more may be sent to it.
            if self.children.contains_key(&pid) && self.first.is_none_or(|(first, _)| first != pid)
            {
                self.relay = None;
            }
        }
    }

    /// The wrapper's own child needs no last word, since its exit shows whether it failed.
    fn note_end_of_first(&mut self) {
        let Some((pid, Some(service))) = self.first else { return };
        let Some(exit) =
            self.children[&pid].filter(|_| self.ending.policy.services.is_live(service))
        else {
            return;
        };
        if let Exit::Signal(number) = exit {
            self.failure =
                Some((format!("error: the service was killed by signal {number}"), output_size()));
            self.failure.iter().for_each(|(report, _)| say(report));
        }
        let outcome = if exit == Exit::Status(0) { Outcome::Signalled } else { Outcome::Failed };
        self.service_ended(service, outcome);
    }

    fn service_ended(&mut self, service: ServiceId, outcome: Outcome) {
        self.ending.ended(service, outcome, &descendants(&self.relay));
        self.look_at = Instant::now();
    }

    fn read_notes(&mut self) {
        self.supervisors.accept();
        for mut connection in std::mem::take(&mut self.supervisors.connections) {
            let (notes, is_open) = connection.read();
            notes.into_iter().for_each(|note| self.noted(note, &mut connection));
            let is_first = self.first.is_some_and(|(pid, _)| Some(pid) == connection.pid);
            if is_open {
                self.supervisors.connections.push(connection);
            } else if let Some(service) = connection.service.filter(|_| !is_first) {
                self.service_ended(service, Outcome::Signalled);
            }
        }
    }

    fn noted(&mut self, note: Note, from: &mut Connection) {
        match (note, from.service) {
            (Note::Started { address, is_ray }, _) => {
                from.service =
                    Some(self.ending.started(address, is_ray, &descendants(&self.relay)));
                if let Some((_, service)) =
                    self.first.as_mut().filter(|(pid, _)| Some(*pid) == from.pid)
                {
                    *service = from.service;
                }
                from.answer(self.is_batch);
            }
            (Note::Ready { variables, port }, Some(service)) => {
                port.into_iter().for_each(|port| {
                    self.ending.policy.services.moved(service, Address::Port(port))
                });
                if self.first.is_some_and(|(_, first)| first == Some(service)) {
                    self.ready = Some(variables);
                }
            }
            (Note::Ended { outcome, lost_node }, Some(service)) => {
                self.lost_node = lost_node.or(self.lost_node.take());
                self.service_ended(service, outcome);
            }
            (Note::Line(lines, sink), _) if sink != Sink::own() && !sink.is_pipe => say(&lines),
            (Note::Aside(lines, sink), _) if sink != Sink::own() => say(&lines),
            (Note::Failure(report, sink), _) => {
                if sink != Sink::own() && !sink.is_pipe {
                    say(&report);
                }
                // Through a pipe it may never have reached the job's output.
                let size = if sink != Sink::own() && sink.is_pipe { 0 } else { output_size() };
                self.failure = Some((report, size));
            }
            _ => {}
        }
    }
}

/// The script's live processes, parents first.
fn descendants(relay: &Option<Relay>) -> Vec<Pid> {
    let mut all = Tree::now().descendants(Pid::this());
    all.retain(|pid| !relay.as_ref().is_some_and(|relay| relay.is_witness(*pid)));
    all
}
