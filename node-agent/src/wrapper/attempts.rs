//! Finds out whether a script still tries to reach a dead service, without giving it an answer.

use crate::host::os::processes;
use crate::host::os::{env, net, sockets};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::Pid;
use slurm_vllm_control::ending::{Address, Attempt};
use std::collections::BTreeMap;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

const MOST_LOGS: usize = 64;

enum Listener {
    /// Its queue is full, so a client waits a second, in which it can be seen, and is
    /// refused as usual once this has closed.
    Port(u16, #[expect(dead_code, reason = "held open")] [socket2::Socket; 2]),
    /// A client is held until it has been seen, and then dropped with no answer.
    Socket(UnixListener, PathBuf, Option<UnixStream>),
    /// The node's count of refused connections at the last look.
    OtherNode(u64),
}

impl Listener {
    fn open(address: &Address) -> Option<Self> {
        match address {
            Address::Port(port) => Some(Self::Port(*port, net::listen_deaf(*port).ok()?)),
            Address::Socket(path) => {
                let path = env::path(path);
                let is_stale = path.metadata().is_ok_and(|file| file.file_type().is_socket())
                    && UnixStream::connect(&path).is_err();
                if is_stale {
                    std::fs::remove_file(&path).ok()?;
                }
                let listener = UnixListener::bind(&path).ok()?;
                listener.set_nonblocking(true).ok()?;
                Some(Self::Socket(listener, path, None))
            }
            Address::OtherNode => Some(Self::OtherNode(sockets::failed_connections())),
            Address::Unknown => None,
        }
    }

    fn attempt(&mut self, script: &[Pid]) -> Option<Attempt> {
        match self {
            Self::Port(port, _) => {
                sockets::connecting_to(*port, script).map(|pid| Attempt::By(pid.as_raw()))
            }
            Self::Socket(listener, _, held) => {
                *held = listener.accept().ok().map(|(client, _)| client);
                let pid = getsockopt(held.as_ref()?, PeerCredentials).ok()?.pid();
                script.contains(&Pid::from_raw(pid)).then_some(Attempt::By(pid))
            }
            Self::OtherNode(before) => (std::mem::replace(before, sockets::failed_connections())
                != *before)
                .then_some(Attempt::Anonymous),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Socket(_, path, _) = self {
            let _ = std::fs::remove_file(path);
        }
    }
}

#[derive(Default)]
pub struct AttemptWatch {
    listeners: BTreeMap<Address, Listener>,
    /// The files that the script was writing when a server started or ended.
    pub logs: Vec<PathBuf>,
    log_readers: Option<Inotify>,
}

impl AttemptWatch {
    /// Listens on these and on no others.
    pub fn listen(&mut self, addresses: &[Address]) {
        self.listeners.retain(|address, _| addresses.contains(address));
        for address in addresses {
            if !self.listeners.contains_key(address) {
                self.listeners
                    .extend(Listener::open(address).map(|listener| (address.clone(), listener)));
            }
        }
    }

    pub fn is_listening(&self) -> bool {
        !self.listeners.is_empty()
    }

    /// A server's log is among these, whether it gets there directly or through `tee` or `srun`.
    pub fn note_logs(&mut self, script: &[Pid]) {
        for file in script.iter().flat_map(|pid| processes::open_files(*pid)) {
            let is_file = file.target.is_absolute() && !file.target.starts_with("/dev");
            if is_file && file.is_written && !self.logs.contains(&file.target) {
                self.logs.push(file.target);
            }
        }
        self.logs.drain(..self.logs.len().saturating_sub(MOST_LOGS));
    }

    pub fn watch_logs(&mut self) {
        self.log_readers = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok();
        for (readers, log) in self.log_readers.iter().cycle().zip(&self.logs) {
            let _ = readers.add_watch(log, AddWatchFlags::IN_CLOSE_NOWRITE);
        }
    }

    pub fn attempt(&mut self, script: &[Pid]) -> Option<Attempt> {
        let is_read =
            self.log_readers.as_ref().is_some_and(|readers| readers.read_events().is_ok());
        let at_endpoint = self.listeners.values_mut().find_map(|listener| listener.attempt(script));
        // A read of the log names no process, so it counts only while no address is listened at.
        at_endpoint.or((is_read && !self.is_listening()).then_some(Attempt::Anonymous))
    }
}
