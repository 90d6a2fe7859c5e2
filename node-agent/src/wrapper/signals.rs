//! Gives the script each signal that it would have got as Slurm's own child.
//!
//! Slurm sends a signal to the task alone, to its process group or to all of its descendants,
//! depending on the command and on the site's process tracker, and the signal does not say which.
//! So two idle processes bear witness: one in the script's group, and one in the wrapper's.

use crate::host::os::{processes, raw};
use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use nix::unistd::{Pid, getpgid};
use std::collections::VecDeque;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

const WITNESS: &str = "slurm-witness";
/// How long a sender may take to go through a job's processes. No event says that it has finished.
const SPREAD_TIME: Duration = Duration::from_millis(200);
/// For a witness that has been woken, but has not yet had the CPU.
const LONGEST_SPREAD: Duration = Duration::from_secs(2);

/// A signal's number and the id of its sender.
type Sent = [u32; 2];

fn sent(info: &siginfo) -> Sent {
    [info.ssi_signo, info.ssi_pid]
}

/// Whether this process leads a group that no terminal controls, as Slurm's tasks do. The script
/// then gets a group of its own, so that `kill -- -$$` works.
pub fn leads_a_group() -> bool {
    nix::unistd::getpgrp() == Pid::this() && !processes::has_terminal(Pid::this())
}

/// From here on, signals wait to be read. A terminal's job control must still stop this process.
pub fn hold_back() -> Result<SignalFd> {
    let mut held = SigSet::all();
    if processes::has_terminal(Pid::this()) {
        [Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU]
            .into_iter()
            .for_each(|signal| held.remove(signal));
    }
    held.thread_block()?;
    Ok(SignalFd::with_flags(&held, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?)
}

/// Reports its signals until the wrapper is gone. A `guard` then kills its group, which
/// `proctrack/pgid` does not know of.
pub fn run_witness(is_guard: bool) -> Result<i32> {
    let _ = nix::sys::prctl::set_name(c"slurm-witness");
    let (signals, wrapper, reports) = (hold_back()?, std::io::stdin(), std::io::stdout());
    loop {
        let mut watched =
            [wrapper.as_fd(), signals.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let _ = poll(&mut watched, PollTimeout::NONE);
        if watched[0].any().unwrap_or(false) {
            if is_guard {
                kill(Pid::from_raw(0), Signal::SIGKILL)?;
            }
            return Ok(0);
        }
        while let Ok(Some(info)) = signals.read_signal() {
            // In one write: the buffer of `stdout` would split it at a newline, which USR1's number is.
            let _ = nix::unistd::write(&reports, sent(&info).map(u32::to_ne_bytes).as_flattened());
        }
    }
}

struct Witness {
    pid: Pid,
    reports: ChildStdout,
    heard: Vec<(Sent, Instant)>,
    _lifeline: ChildStdin,
}

impl Witness {
    /// In the wrapper's group, or as the guard of another.
    fn start(group: Option<Pid>) -> Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0(WITNESS).arg(if group.is_some() { "guard" } else { "witness" }).env_clear();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        if let Some(group) = group {
            command.process_group(group.as_raw());
        }
        let mut child = command.spawn()?;
        let (lifeline, reports) =
            child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
        fcntl(&reports, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Self {
            pid: Pid::from_raw(child.id() as i32),
            reports,
            heard: Vec::new(),
            _lifeline: lifeline,
        })
    }

    fn listen(&mut self) {
        let mut report = [[0; 4]; 2];
        while self.reports.read_exact(report.as_flattened_mut()).is_ok() {
            self.heard.push((report.map(u32::from_ne_bytes), Instant::now()));
        }
    }

    /// Whether it got this signal too, at about that time. Each report counts once.
    fn confirms(&mut self, signal: Sent, at: Instant) -> bool {
        self.heard.retain(|(_, heard_at)| *heard_at + SPREAD_TIME > at);
        let found = self.heard.iter().position(|(heard, _)| *heard == signal);
        found.map(|found| self.heard.remove(found)).is_some()
    }
}

pub struct Relay {
    script: Pid,
    beside_script: Option<Witness>,
    beside_wrapper: Option<Witness>,
    undecided: VecDeque<(Sent, Instant)>,
}

impl Relay {
    /// Without a witness every signal is passed on: a duplicate does less harm than a loss.
    pub fn start(script: Pid, has_own_group: bool) -> Self {
        Self {
            script,
            beside_script: Witness::start(has_own_group.then_some(script)).ok(),
            beside_wrapper: has_own_group.then(|| Witness::start(None).ok()).flatten(),
            undecided: VecDeque::new(),
        }
    }

    fn witnesses(&self) -> impl Iterator<Item = &Witness> {
        self.beside_script.iter().chain(&self.beside_wrapper)
    }

    pub fn is_witness(&self, pid: Pid) -> bool {
        self.witnesses().any(|witness| witness.pid == pid)
    }

    pub fn reaped(&mut self, pid: Pid) {
        for witness in [&mut self.beside_script, &mut self.beside_wrapper] {
            witness.take_if(|witness| witness.pid == pid);
        }
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.witnesses().map(|witness| witness.reports.as_fd())
    }

    pub fn received(&mut self, info: &siginfo) {
        self.undecided.push_back((sent(info), Instant::now()));
    }

    /// When [`Self::pass_on`] is next due, even if nothing happens.
    pub fn deadline(&self) -> Option<Instant> {
        let (_, at) = self.undecided.front()?;
        Some((*at + SPREAD_TIME).max(Instant::now() + SPREAD_TIME / 20))
    }

    /// Passes on, in their order, the signals that the script has not had from their sender.
    pub fn pass_on(&mut self) {
        let is_behind = !self.undecided.is_empty()
            && self.witnesses().any(|witness| processes::is_runnable(witness.pid));
        self.beside_script.iter_mut().chain(&mut self.beside_wrapper).for_each(Witness::listen);
        while let Some(&(signal, at)) = self.undecided.front() {
            // An interactive shell leaves the group in which it was started.
            let beside_script = self
                .beside_script
                .as_mut()
                .filter(|witness| getpgid(Some(witness.pid)) == getpgid(Some(self.script)));
            let script_has_it = beside_script.is_some_and(|witness| witness.confirms(signal, at));
            if !script_has_it && at.elapsed() < if is_behind { LONGEST_SPREAD } else { SPREAD_TIME }
            {
                return;
            }
            let is_for_group =
                self.beside_wrapper.as_mut().is_some_and(|witness| witness.confirms(signal, at));
            if !script_has_it {
                let target =
                    if is_for_group { -self.script.as_raw() } else { self.script.as_raw() };
                raw::send_signal(Pid::from_raw(target), signal[0] as i32);
            }
            self.undecided.pop_front();
        }
        for witness in self.beside_script.iter_mut().chain(&mut self.beside_wrapper) {
            witness.heard.retain(|(_, at)| at.elapsed() < SPREAD_TIME);
        }
    }
}

impl Drop for Relay {
    /// Before their lifelines close, so that the guard spares what the script has left running.
    fn drop(&mut self) {
        for witness in self.witnesses() {
            let _ = kill(witness.pid, Signal::SIGKILL);
            let _ = nix::sys::wait::waitpid(witness.pid, None);
        }
    }
}
