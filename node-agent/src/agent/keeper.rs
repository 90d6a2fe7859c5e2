//! The parent of one launch. It adopts whatever the launch orphans, and ends all of it when the
//! launch exits, when the agent asks, or when the agent dies.
//!
//! Its standard input is a socket to the agent: the command, or why there is none, comes first, then
//! at most one request to stop. It answers with the command's end, and whether that was asked for.

use crate::channel;
use crate::host::os::env;
use crate::host::os::processes::Tree;
use crate::host::os::raw::{self, Reaped};
use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use slurm_vllm_control::ending::Exit;
use slurm_vllm_control::messages::End;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::{Duration, Instant};

/// Its name in `ps`. Without "vllm", it outlives a `pkill -9 -f vllm` and clears up after it.
pub const NAME: &str = "slurm-keeper";
/// For what is left when a launch has exited or the agent has died.
const SHORT_GRACE: Duration = Duration::from_secs(1);
/// A process may fork between a look at the tree and the signal.
const KILL_AGAIN: Duration = Duration::from_millis(100);
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub argv: Vec<String>,
    pub env: env::Environment,
    pub cwd: String,
    /// Empty for all.
    pub cpus: Vec<usize>,
}

pub fn run() -> Result<i32> {
    let _ = nix::sys::prctl::set_name(c"slurm-keeper");
    nix::sys::prctl::set_child_subreaper(true)?;
    // Only the agent decides when a launch stops.
    SigSet::all().thread_block()?;
    let children = SigSet::from(Signal::SIGCHLD);
    let exits = SignalFd::with_flags(&children, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let agent = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let mut requests = BufReader::new(&agent);
    let mut line = String::new();
    requests.read_line(&mut line)?;
    let report =
        |end: End, was_asked: bool| drop((&agent).write_all(&channel::encode(&(end, was_asked))));
    let order: Result<Order, String> = serde_json::from_str(&line)?;
    let main = match order.and_then(|order| start(&order)) {
        Ok(pid) => pid,
        Err(error) => {
            report(End::NotStarted(error), false);
            return Ok(0);
        }
    };

    let mut deadline: Option<Instant> = None;
    let mut listening = true;
    loop {
        let wait = deadline.map(|deadline| {
            deadline.saturating_duration_since(Instant::now()) + Duration::from_millis(1)
        });
        let timeout = wait.map_or(PollTimeout::NONE, |wait| {
            PollTimeout::try_from(wait).unwrap_or(PollTimeout::MAX)
        });
        let mut watched = [
            PollFd::new(exits.as_fd(), PollFlags::POLLIN),
            PollFd::new(agent.as_fd(), PollFlags::POLLIN),
        ];
        let buffered = !requests.buffer().is_empty();
        if !buffered {
            let _ = poll(&mut watched[..1 + usize::from(listening)], timeout);
        }
        let was_asked = deadline.is_some();
        let mut hasten = |grace: Duration| {
            let then = Instant::now() + grace;
            deadline.replace(deadline.map_or(then, |before| before.min(then))).is_none()
        };
        // Exits come first, so that one that came before a request is not taken for its result.
        while let Ok(Some(_)) = exits.read_signal() {}
        loop {
            let end = match raw::reap() {
                Reaped::Child(pid, _) if pid != main => continue,
                Reaped::Child(_, Exit::Status(status)) => End::Status(status),
                Reaped::Child(_, Exit::Signal(number)) => End::Signal(number),
                Reaped::NoneHasEnded => break,
                Reaped::NoneIsLeft => return Ok(0),
            };
            report(end, was_asked);
            hasten(SHORT_GRACE);
            signal_all(Signal::SIGTERM);
        }
        if buffered || watched[1].any().unwrap_or(false) {
            line.clear();
            listening = requests.read_line(&mut line).is_ok_and(|length| length > 0);
            if hasten(serde_json::from_str(&line).unwrap_or(SHORT_GRACE)) {
                let _ = (kill(main, Signal::SIGTERM), kill(main, Signal::SIGCONT));
            }
        }
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            signal_all(Signal::SIGKILL);
            deadline = Some(Instant::now() + KILL_AGAIN);
        }
    }
}

fn start(order: &Order) -> Result<Pid, String> {
    let mut cpus = nix::sched::CpuSet::new();
    if !order.cpus.is_empty() && order.cpus.iter().all(|cpu| cpus.set(*cpu).is_ok()) {
        let _ = nix::sched::sched_setaffinity(Pid::from_raw(0), &cpus);
    }
    std::env::set_current_dir(env::path(&order.cwd))
        .map_err(|error| format!("cannot enter {}: {error}", order.cwd))?;
    let mut command = env::command(&order.argv, &order.env);
    raw::start_with_signals(&mut command);
    let child = command
        .stdin(Stdio::null())
        .spawn()
        .map_err(|error| format!("cannot run {}: {error}", order.argv[0]))?;
    Ok(Pid::from_raw(child.id() as i32))
}

fn signal_all(signal: Signal) {
    for pid in Tree::now().descendants(Pid::this()) {
        let _ = kill(pid, signal);
    }
}
