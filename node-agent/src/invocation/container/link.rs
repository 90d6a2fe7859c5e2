//! A connection to `python/inside.py`: lines of JSON, with descriptors beside them. Bytes that are
//! not UTF-8 travel as they are.

use crate::host::os::raw;
use nix::sys::socket::{ControlMessage, MsgFlags, getsockopt, sendmsg, sockopt};
use nix::unistd::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;
use slurm_vllm_plan::text;
use std::io::{self, IoSlice, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

/// Holds an environment.
const MAX_MESSAGE: usize = 16 << 20;

pub struct Link {
    pub stream: UnixStream,
    unread: Vec<u8>,
    /// Those that have come so far.
    pub descriptors: Vec<OwnedFd>,
    /// Who sent the last message, where the connection asks for that.
    pub sender: Option<Pid>,
}

impl Link {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream, unread: Vec::new(), descriptors: Vec::new(), sender: None }
    }

    /// Connects to an abstract socket, which anybody could have made, if it is this user's.
    pub fn to_own(name: &str) -> io::Result<Self> {
        let stream = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
        match getsockopt(&stream, sockopt::PeerCredentials)?.uid() == nix::unistd::getuid().as_raw()
        {
            true => Ok(Self::new(stream)),
            false => Err(io::ErrorKind::PermissionDenied.into()),
        }
    }

    pub fn peer(&self) -> io::Result<Pid> {
        Ok(Pid::from_raw(getsockopt(&self.stream, sockopt::PeerCredentials)?.pid()))
    }

    pub fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd]) -> io::Result<()> {
        let line = text::to_bytes(&(serde_json::to_string(message)? + "\n"));
        let numbers = Vec::from_iter(descriptors.iter().map(AsRawFd::as_raw_fd));
        let rights =
            Vec::from_iter((!numbers.is_empty()).then_some(ControlMessage::ScmRights(&numbers)));
        let (socket, flags) = (self.stream.as_raw_fd(), MsgFlags::MSG_NOSIGNAL);
        let sent = sendmsg::<()>(socket, &[IoSlice::new(&line)], &rights, flags, None)?;
        (&self.stream).write_all(&line[sent..])
    }

    /// `None` once the other side is gone, or has sent what it should not.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        loop {
            if let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
                let line = Vec::from_iter(self.unread.drain(..=end));
                return serde_json::from_str(&text::from_bytes(&line)).ok();
            }
            let part = match raw::receive(self.stream.as_fd()) {
                Err(nix::Error::EINTR) => continue,
                part => part
                    .ok()
                    .filter(|it| !it.bytes.is_empty() && self.unread.len() < MAX_MESSAGE)?,
            };
            self.unread.extend(part.bytes);
            self.descriptors.extend(part.descriptors);
            self.sender = part.sender;
        }
    }
}

/// How a process has ended, or how the stub is to.
#[derive(Debug, Clone, Copy, Serialize, serde::Deserialize)]
pub enum End {
    Status(i32),
    Signal(i32),
}
