//! The wrapper's end of its socket: one connection for each supervisor below it.

use crate::channel::notes::Note;
use crate::host::os::processes;
use crate::host::say;
use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::Pid;
use slurm_vllm_control::ending::ConnectionId;
use slurm_vllm_plan::values::show_duration;
use std::io::{ErrorKind, IsTerminal, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

const LONGEST_STOP: Duration = Duration::from_secs(30);

pub struct Connection {
    stream: UnixStream,
    unread: Vec<u8>,
    stopped_since: Option<Instant>,
    pub pid: Option<Pid>,
    pub id: ConnectionId,
    /// Whether it has announced a service. Others only pass lines on.
    pub is_supervisor: bool,
    /// Whether it stays, after its service has ended, until the script has been looked at.
    pub awaits_look: bool,
}

impl Connection {
    /// The notes that have come, and whether more may.
    pub fn read(&mut self) -> (Vec<Note>, bool) {
        let is_open = self
            .stream
            .read_to_end(&mut self.unread)
            .is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        let whole = self.unread.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
        let lines: Vec<u8> = self.unread.drain(..whole).collect();
        (
            lines
                .split(|byte| *byte == b'\n')
                .filter_map(|line| serde_json::from_slice(line).ok())
                .collect(),
            is_open,
        )
    }

    fn supervisor(&self) -> Option<Pid> {
        self.pid.filter(|_| self.is_supervisor)
    }

    pub fn answer(&mut self, is_batch: bool) {
        let _ = self.stream.write_all(&[is_batch.into()]);
    }
}

#[derive(Default)]
pub struct Supervisors {
    listener: Option<UnixListener>,
    accepted: u64,
    pub connections: Vec<Connection>,
}

impl Supervisors {
    pub fn listen(&mut self, path: &Path) -> Result<()> {
        self.accept();
        Ok(self.listener.insert(UnixListener::bind(path)?).set_nonblocking(true)?)
    }

    pub fn accept(&mut self) {
        while let Some((stream, _)) =
            self.listener.as_ref().and_then(|listener| listener.accept().ok())
        {
            let pid = getsockopt(&stream, PeerCredentials).ok().map(|peer| peer.pid());
            let pid = pid.filter(|pid| *pid > 0).map(Pid::from_raw);
            if stream.set_nonblocking(true).is_ok() {
                self.accepted += 1;
                self.connections.push(Connection {
                    stream,
                    pid,
                    unread: Vec::new(),
                    id: ConnectionId(self.accepted),
                    is_supervisor: false,
                    awaits_look: false,
                    stopped_since: None,
                });
            }
        }
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let connections = self.connections.iter().map(|connection| connection.stream.as_fd());
        self.listener.iter().map(AsFd::as_fd).chain(connections)
    }

    pub fn release_waiting(&mut self) {
        for connection in self.connections.iter_mut().filter(|connection| connection.awaits_look) {
            connection.awaits_look = false;
            let _ = connection.stream.write_all(&[0]);
        }
    }

    pub fn pids(&self) -> Vec<Pid> {
        self.connections.iter().filter_map(Connection::supervisor).collect()
    }

    /// A supervisor that a signal has stopped watches nothing and answers no request. Without a
    /// terminal, nobody else is there to continue it.
    pub fn continue_stopped(&mut self) {
        for connection in &mut self.connections {
            let Some(pid) = connection.supervisor().filter(|pid| processes::is_stopped(*pid))
            else {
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
}
