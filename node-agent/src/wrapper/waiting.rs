//! The wrapper's one loop: signals, its children's exits, and the supervisors' notes.

use super::lookout::Lookout;
use super::notes::{self, Note, Sink};
use crate::os::processes::{self, Tree};
use crate::say;
use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use slurm_vllm_plan::values::show_duration;
use std::collections::HashMap;
use std::io::{IsTerminal, Read};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A supervisor needs less than this to stop, unless its server drains.
const STOP_TIME: Duration = Duration::from_secs(20);
const LONGEST_STOP: Duration = Duration::from_secs(30);
/// Between asking a script to end and killing it.
const SCRIPT_GRACE: Duration = Duration::from_secs(10);
/// Job control acts on the terminal's whole group by itself; faults are this process's own.
const NOT_FORWARDED: [Signal; 9] = [
    Signal::SIGTSTP,
    Signal::SIGTTIN,
    Signal::SIGTTOU,
    Signal::SIGPIPE,
    Signal::SIGSEGV,
    Signal::SIGBUS,
    Signal::SIGFPE,
    Signal::SIGILL,
    Signal::SIGTRAP,
];
const CONT_TO_TERM: Duration = Duration::from_secs(2);
const FAILED: i32 = 1 << 8;

struct Connection {
    stream: UnixStream,
    pid: Option<Pid>,
    unread: Vec<u8>,
    is_supervisor: bool,
    stopped_since: Option<Instant>,
}

pub struct Waiting {
    signals: SignalFd,
    listener: Option<UnixListener>,
    connections: Vec<Connection>,
    /// The statuses of the children that are asked after, once they have ended.
    children: HashMap<Pid, Option<ExitStatus>>,
    /// When Slurm last sent CONT.
    continued_at: Option<Instant>,
    caught: bool,
    ready: Option<Vec<(String, String)>>,
    /// Whether the last service to end did so without the script's asking.
    ended_by_itself: bool,
    /// The last failure, and the size of the job's output once it was in there.
    failure: Option<(String, u64)>,
}

fn output_size() -> u64 {
    notes::own_metadata().map_or(0, |file| file.len())
}

impl Waiting {
    /// From here on, a signal waits to be passed on.
    pub fn begin() -> Result<Self> {
        // A server that the script has detached must still be found, and ended.
        nix::sys::prctl::set_child_subreaper(true)?;
        let mut all = SigSet::all();
        NOT_FORWARDED.into_iter().for_each(|signal| all.remove(signal));
        all.thread_block()?;
        Ok(Self {
            signals: SignalFd::with_flags(&all, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?,
            listener: None,
            connections: Vec::new(),
            children: HashMap::new(),
            continued_at: None,
            caught: false,
            ready: None,
            ended_by_itself: false,
            failure: None,
        })
    }

    pub fn listen(&mut self, path: &Path) -> Result<()> {
        Ok(self.listener.insert(UnixListener::bind(path)?).set_nonblocking(true)?)
    }

    /// The service's variables, or the status to end with.
    pub fn until_ready(&mut self, service: Pid) -> Result<Vec<(String, String)>, ExitStatus> {
        self.adopt(service);
        loop {
            if let Some(status) = self.children[&service] {
                return Err(if status.success() { ExitStatus::from_raw(FAILED) } else { status });
            }
            if let Some(variables) = self.ready.take() {
                return Ok(variables);
            }
            self.wait(Some(service), Some(Instant::now() + LOOK_EVERY));
            self.wake_frozen();
        }
    }

    /// `service` is the one that started first. With `patience`, a script that only waits for that
    /// long after its last service has ended by itself is ended too.
    pub fn until_script_ends(
        &mut self,
        script: Pid,
        service: Option<Pid>,
        patience: Option<Duration>,
    ) -> ExitStatus {
        self.adopt(script);
        let mut lookout = Lookout::default();
        let (mut look_at, mut waited) = (Instant::now() + LOOK_EVERY, Duration::ZERO);
        loop {
            if self.children[&script].is_none() {
                self.wait(Some(script), Some(look_at));
            }
            if let Some(status) = self.children[&script] {
                return status;
            }
            let service_status = service.and_then(|service| self.children[&service]);
            if let Some(status) =
                service_status.filter(|status| self.ended_by_itself || !status.success())
            {
                if !status.success() && self.failure.is_none() {
                    self.failure = Some((format!("error: the service ended with {status}"), 0));
                }
                return self.end_script(script, "its service has ended");
            }
            if Instant::now() < look_at {
                continue;
            }
            look_at = Instant::now() + LOOK_EVERY;
            self.wake_frozen();
            let (warning, only_waits) = lookout.look(script);
            warning.iter().for_each(|warning| say(warning));
            let is_pointless =
                only_waits && self.ended_by_itself && self.supervisors().next().is_none();
            waited = if is_pointless { waited + LOOK_EVERY } else { Duration::ZERO };
            // After a failure the script may be about to try again; after a dismissal it is done.
            let limit = patience.map(|patience| {
                if self.failure.is_some() { patience } else { patience.min(5 * LOOK_EVERY) }
            });
            if limit.is_some_and(|limit| waited > limit) {
                return self.end_script(
                    script,
                    &format!(
                        "it has only waited for {} since its service ended",
                        show_duration(waited)
                    ),
                );
            }
        }
    }

    /// A stopped supervisor watches nothing and closes its gateway, and without a terminal nobody
    /// is there to continue it.
    fn wake_frozen(&mut self) {
        for connection in self.connections.iter_mut().filter(|connection| connection.is_supervisor)
        {
            let Some(pid) = connection.pid.filter(|pid| processes::is_stopped(*pid)) else {
                connection.stopped_since = None;
                continue;
            };
            let stopped = connection.stopped_since.get_or_insert_with(Instant::now).elapsed();
            if stopped > LONGEST_STOP && !std::io::stdin().is_terminal() {
                say(&format!(
                    "the service has been stopped by a signal for {}; continuing it",
                    show_duration(stopped)
                ));
                let _ = kill(pid, Signal::SIGCONT);
            }
        }
    }

    fn end_script(&mut self, script: Pid, reason: &str) -> ExitStatus {
        say(&format!("ending the script, as {reason}"));
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            for pid in [script].into_iter().chain(Tree::now().descendants(script)) {
                let _ = kill(pid, signal);
            }
            let deadline = Instant::now() + SCRIPT_GRACE;
            while self.children[&script].is_none() && Instant::now() < deadline {
                self.wait(Some(script), Some(deadline));
            }
            if self.children[&script].is_some() {
                break;
            }
        }
        ExitStatus::from_raw(if self.failure.is_some() { FAILED } else { 0 })
    }

    /// Stops the services that the script has left, and says whether there ever was one.
    pub fn stop_services(&mut self) -> bool {
        self.wait(None, Some(Instant::now()));
        let deadline = Instant::now() + STOP_TIME;
        let mut told = Vec::new();
        while self.supervisors().next().is_some() && Instant::now() < deadline {
            for pid in self.supervisors().filter(|pid| !told.contains(pid)).collect::<Vec<_>>() {
                let _ = (kill(pid, Signal::SIGTERM), kill(pid, Signal::SIGCONT));
                told.push(pid);
            }
            self.wait(None, Some(deadline));
        }
        for pid in self.supervisors() {
            let _ = kill(pid, Signal::SIGKILL);
        }
        if let Some((report, size)) = self.failure.take()
            && output_size() > size
        {
            say(&report);
        }
        self.caught
    }

    /// Ends the daemons that a batch script has left, such as its own Ray. Slurm does that too, but
    /// without cgroups it loses them once this process, which has adopted them, is gone.
    pub fn end_leftovers(&mut self) {
        // A signal to srun would kill its tasks outright; the job's end stops them in good order.
        let left = || {
            let mut left = Tree::now().descendants(Pid::this());
            left.retain(|pid| processes::name(*pid) != "srun");
            left
        };
        // A `tee` ends by itself, once it has written what it has.
        for pid in left().into_iter().filter(|pid| processes::name(*pid) != "tee") {
            let _ = kill(pid, Signal::SIGTERM);
        }
        let deadline = Instant::now() + LOOK_EVERY;
        while !left().is_empty() && Instant::now() < deadline {
            self.wait(None, Some(deadline));
        }
        for pid in left() {
            let _ = kill(pid, Signal::SIGKILL);
        }
    }

    fn supervisors(&self) -> impl Iterator<Item = Pid> {
        self.connections
            .iter()
            .filter(|connection| connection.is_supervisor)
            .filter_map(|connection| connection.pid)
    }

    /// Handles what comes first, before `deadline`. Signals go on to `heir`.
    fn wait(&mut self, heir: Option<Pid>, deadline: Option<Instant>) {
        let left = deadline.map(|deadline| {
            deadline.saturating_duration_since(Instant::now()) + Duration::from_micros(999)
        });
        let sockets = self
            .listener
            .iter()
            .map(AsFd::as_fd)
            .chain(self.connections.iter().map(|connection| connection.stream.as_fd()));
        let mut watched: Vec<PollFd> = sockets
            .chain([self.signals.as_fd()])
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .collect();
        let _ = poll(
            &mut watched,
            left.and_then(|left| PollTimeout::try_from(left).ok()).unwrap_or(PollTimeout::NONE),
        );

        self.pass_signals_on(heir.filter(|heir| self.children[heir].is_none()));
        self.reap();
        self.read_notes();
    }

    /// Passes on the signals that `heir` has not had from their sender.
    fn pass_signals_on(&mut self, heir: Option<Pid>) {
        let received: Vec<_> =
            std::iter::from_fn(|| self.signals.read_signal().ok().flatten()).collect();
        let is_continue = |info: &siginfo| info.ssi_signo == Signal::SIGCONT as u32;
        if received.iter().any(|info| is_continue(info) && info.ssi_uid == 0) {
            self.continued_at = Some(Instant::now());
        }
        for info in received {
            let has_it = match Signal::try_from(info.ssi_signo as i32) {
                Ok(Signal::SIGCHLD) => true,
                // Slurm ends a step with CONT and then TERM, to all of its processes.
                Ok(Signal::SIGTERM) => {
                    info.ssi_uid == 0
                        && self.continued_at.is_some_and(|at| at.elapsed() < CONT_TO_TERM)
                }
                Ok(Signal::SIGHUP) => false,
                // The terminal signals its whole group.
                _ => info.ssi_code == libc::SI_KERNEL,
            };
            if let Some(heir) = heir.filter(|_| !has_it) {
                crate::os::raw::send_signal(heir, info.ssi_signo as i32);
            }
        }
    }

    /// Follows a new child, which has missed the signals that came before it.
    fn adopt(&mut self, child: Pid) {
        self.children.insert(child, None);
        while let Ok(Some(info)) = self.signals.read_signal() {
            match info.ssi_signo == Signal::SIGCHLD as u32 {
                true => self.reap(),
                false => crate::os::raw::send_signal(child, info.ssi_signo as i32),
            }
        }
    }

    fn reap(&mut self) {
        loop {
            let (pid, raw) = match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::Exited(pid, code)) => (pid, code << 8),
                Ok(WaitStatus::Signaled(pid, signal, _)) => (pid, signal as i32),
                _ => break,
            };
            self.children.entry(pid).and_modify(|status| *status = Some(ExitStatus::from_raw(raw)));
        }
    }

    fn read_notes(&mut self) {
        while let Some((stream, _)) =
            self.listener.as_ref().and_then(|listener| listener.accept().ok())
        {
            let pid = getsockopt(&stream, PeerCredentials)
                .ok()
                .map(|peer| peer.pid())
                .filter(|pid| *pid > 0)
                .map(Pid::from_raw);
            if stream.set_nonblocking(true).is_ok() {
                self.connections.push(Connection {
                    stream,
                    pid,
                    unread: Vec::new(),
                    is_supervisor: false,
                    stopped_since: None,
                });
            }
        }
        for mut connection in std::mem::take(&mut self.connections) {
            let is_open = connection
                .stream
                .read_to_end(&mut connection.unread)
                .is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock);
            while let Some(end) = connection.unread.iter().position(|byte| *byte == b'\n') {
                let line: Vec<u8> = connection.unread.drain(..=end).collect();
                if let Ok(note) = serde_json::from_slice(&line) {
                    connection.is_supervisor |= matches!(note, Note::Caught);
                    self.noted(note);
                }
            }
            if is_open {
                self.connections.push(connection);
            }
        }
    }

    fn noted(&mut self, note: Note) {
        match note {
            Note::Caught => (self.caught, self.ended_by_itself) = (true, false),
            Note::Line(lines, sink) if sink != Sink::own() && !sink.is_pipe => say(&lines),
            Note::Line(..) => {}
            Note::Failure(report, sink) => {
                if sink != Sink::own() && !sink.is_pipe {
                    say(&report);
                }
                // Through a pipe it may never have reached the job's output.
                let size = if sink != Sink::own() && sink.is_pipe { 0 } else { output_size() };
                (self.failure, self.ended_by_itself) = (Some((report, size)), true);
            }
            Note::Ready(variables) => self.ready = Some(variables),
            Note::Dismissed => self.ended_by_itself = true,
        }
    }
}
