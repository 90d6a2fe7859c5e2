//! Idle processes that report the signals which reach their process group. `control::ending`
//! learns from them which signals the script has already had.

use crate::host::os::processes;
use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getpgid};
use slurm_vllm_control::ending::{Group, Sent, WitnessReports};
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, ChildStdout, Command, Stdio};

const NAME: &str = "slurm-witness";

/// The process group in which the script runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ScriptGroup {
    Own,
    /// Under a terminal, whose job control knows only the wrapper's group.
    Wrappers,
}

/// What a witness does when the wrapper dies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnWrapperDeath {
    Exit,
    /// `proctrack/pgid` knows only the wrapper's group, and would leave the script's running.
    KillGroup,
}

impl ScriptGroup {
    /// A task of Slurm's leads its group, and scripts rely on that with `kill -- -$$`. So where the
    /// wrapper leads a group that no terminal controls, the script gets a group of its own.
    pub fn choose() -> Self {
        let leads = nix::unistd::getpgrp() == Pid::this() && !processes::has_terminal(Pid::this());
        if leads { Self::Own } else { Self::Wrappers }
    }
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

/// The witness's own process. It reports each signal's number and sender until the wrapper is gone.
pub fn run_witness(on_death: OnWrapperDeath) -> Result<i32> {
    let _ = nix::sys::prctl::set_name(c"slurm-witness");
    let (signals, wrapper, reports) = (hold_back()?, std::io::stdin(), std::io::stdout());
    loop {
        let mut watched =
            [wrapper.as_fd(), signals.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let _ = poll(&mut watched, PollTimeout::NONE);
        if watched[0].any().unwrap_or(false) {
            if on_death == OnWrapperDeath::KillGroup {
                kill(Pid::from_raw(0), Signal::SIGKILL)?;
            }
            return Ok(0);
        }
        while let Ok(Some(info)) = signals.read_signal() {
            // The buffer of `stdout` would split a report at USR1's number, which is a newline.
            let report = [info.ssi_signo, info.ssi_pid].map(u32::to_ne_bytes);
            let _ = nix::unistd::write(&reports, report.as_flattened());
        }
    }
}

struct Witness {
    pid: Pid,
    group: Group,
    reports: ChildStdout,
    /// The witness learns of the wrapper's death when this closes.
    _lifeline: ChildStdin,
}

impl Witness {
    /// In the group that `leader` leads, or else in the wrapper's.
    fn start(group: Group, leader: Option<Pid>) -> Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0(NAME).arg(if leader.is_some() { "guard" } else { "witness" }).env_clear();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        if let Some(leader) = leader {
            command.process_group(leader.as_raw());
        }
        let mut child = command.spawn()?;
        let (lifeline, reports) =
            child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
        fcntl(&reports, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Self { pid: Pid::from_raw(child.id() as i32), group, reports, _lifeline: lifeline })
    }

    fn next_report(&mut self) -> Option<(Group, Sent)> {
        let mut report = [[0; 4]; 2];
        self.reports.read_exact(report.as_flattened_mut()).ok()?;
        let [number, sender] = report.map(i32::from_ne_bytes);
        Some((self.group, Sent { number, sender }))
    }
}

#[derive(Default)]
pub struct Witnesses(Vec<Witness>);

impl Witnesses {
    /// One that cannot start is left out, and the script may then get a signal twice.
    pub fn start(script: Pid, group: ScriptGroup) -> Self {
        let wanted: &[_] = match group {
            ScriptGroup::Own => &[(Group::Script, Some(script)), (Group::Wrapper, None)],
            ScriptGroup::Wrappers => &[(Group::Script, None)],
        };
        Self(wanted.iter().flat_map(|(group, leader)| Witness::start(*group, *leader)).collect())
    }

    pub fn contains(&self, pid: Pid) -> bool {
        self.0.iter().any(|witness| witness.pid == pid)
    }

    pub fn reaped(&mut self, pid: Pid) {
        self.0.retain(|witness| witness.pid != pid);
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0.iter().map(|witness| witness.reports.as_fd())
    }

    pub fn read(&mut self, script: Pid) -> WitnessReports {
        // This comes first: a witness that is asleep by now has written all that it has.
        let is_behind = self.0.iter().any(|witness| processes::is_runnable(witness.pid));
        let has_script_left = self.0.iter().any(|witness| {
            witness.group == Group::Script && getpgid(Some(witness.pid)) != getpgid(Some(script))
        });
        let signals =
            self.0.iter_mut().flat_map(|witness| std::iter::from_fn(|| witness.next_report()));
        WitnessReports { signals: signals.collect(), is_behind, has_script_left }
    }
}

impl Drop for Witnesses {
    /// They die before their lifelines close, so that none kills what the script has left running.
    fn drop(&mut self) {
        for witness in &self.0 {
            let _ = kill(witness.pid, Signal::SIGKILL);
            let _ = nix::sys::wait::waitpid(witness.pid, None);
        }
    }
}
