//! Runs commands in a container that is already running, so that no node starts an image again for
//! each. Outside, a small process stands for the command: its output, signals and status.

use super::link::{End, Link};
use crate::host::os::env::{self, Environment};
use crate::host::os::{self, processes, raw};
use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::socket::{setsockopt, sockopt};
use nix::unistd::Pid;
use serde_json::json;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

/// That process's name in `ps`. The id of the command's parent inside follows it.
const NAME: &str = "slurm-within";
/// The command's variables get this in front, since they are not meant for a program of the host.
const INNER: &str = "INNER_";
const DOOR: &str = "DOOR";
const TOKEN: &str = "TOKEN";
const CWD: &str = "CWD";

/// An abstract socket on which a process inside takes commands from whoever has the token.
#[derive(Clone)]
pub struct Door {
    name: String,
    token: String,
}

impl Door {
    pub fn new() -> Self {
        let random = || os::hex(&os::random::<16>());
        Self { name: format!("slurm-door-{}", random()), token: random() }
    }

    /// Has the other end of `link` take commands. It is given the socket, as it may be in another
    /// network. A copy then answers with the first of the `expected` paths that it lacks.
    pub fn open(&self, link: &Link, expected: &BTreeMap<String, String>) -> io::Result<()> {
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&self.name)?)?;
        let message = json!({ "Serve": { "token": self.token, "expected": expected } });
        link.send(&message, &[listener.as_fd()])
    }

    /// The words and the variables of a process that stands for this command inside.
    pub fn command(
        &self,
        words: &[String],
        inner: &Environment,
        cwd: &str,
    ) -> (Vec<String>, Environment) {
        let mut environment = Environment::from_iter(
            inner.iter().map(|(name, value)| (format!("{INNER}{name}"), value.clone())),
        );
        let own = [(DOOR, &*self.name), (TOKEN, &self.token), (CWD, cwd)];
        environment.extend(own.map(|(name, value)| (name.into(), value.into())));
        ([&["/proc/self/exe".into(), "within".into()], words].concat(), environment)
    }
}

/// The process in a container whose descendants `pid` stands for.
pub fn inside_of(pid: Pid) -> Option<Pid> {
    let words = (processes::name(pid) == NAME).then(|| processes::command_line(pid))?;
    words.get(1)?.parse().ok().map(Pid::from_raw)
}

/// The process that [`Door::command`] starts.
pub fn run_within(words: &[String]) -> Result<i32> {
    const GONE: &str = "the container has ended";
    let passed_on = Signal::SIGTERM | Signal::SIGINT | Signal::SIGHUP | Signal::SIGCONT;
    passed_on.thread_block()?;
    let mut link = Link::to_own(&env::get(DOOR).unwrap_or_default()).context(GONE)?;
    setsockopt(&link.stream, sockopt::PassCred, &true)?;
    let inner = env::current()
        .into_iter()
        .filter_map(|(name, value)| Some((name.strip_prefix(INNER)?.to_owned(), value)));
    let allowed = nix::sched::sched_getaffinity(Pid::from_raw(0))?;
    let cpus = (0..nix::sched::CpuSet::count()).filter(|cpu| allowed.is_set(*cpu) == Ok(true));
    let order = json!({
        "token": env::get(TOKEN),
        "words": words,
        "env": Environment::from_iter(inner),
        "cwd": env::get(CWD),
        "cpus": Vec::from_iter(cpus),
    });
    link.send(&order, &[io::stdout().as_fd(), io::stderr().as_fd()]).context(GONE)?;
    link.receive::<String>().context(GONE)?;
    raw::set_command_line(&[NAME, &link.sender.map_or(0, Pid::as_raw).to_string()]);
    let _ = nix::sys::prctl::set_name(c"slurm-within");

    let signals = Link::new(link.stream.try_clone()?);
    std::thread::spawn(move || {
        while SigSet::wait(&passed_on).is_ok_and(|it| signals.send(&(it as i32), &[]).is_ok()) {}
    });
    match link.receive().context(GONE)? {
        End::Status(status) => Ok(status),
        End::Signal(number) => raw::die_of(number),
    }
}
