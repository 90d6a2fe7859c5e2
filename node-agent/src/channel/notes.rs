//! What supervisors tell the wrapper above them, over a socket in the hooks' private folder.

use crate::channel;
use crate::host::hooks::WRAPPER_SOCKET;
use crate::host::os::env;
use serde::{Deserialize, Serialize};
use slurm_vllm_control::ending::{Address, Outcome};
use slurm_vllm_plan::names;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::time::Duration;

const ANSWER_TIME: Duration = Duration::from_secs(2);

/// Where a process's standard error goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sink {
    file: (u64, u64),
    /// What goes into a pipe may well come out in the job's output, through `tee`.
    pub is_pipe: bool,
}

impl Sink {
    pub fn own() -> Self {
        let metadata = own_metadata();
        Self {
            file: metadata.as_ref().map_or((0, 0), |file| (file.dev(), file.ino())),
            is_pipe: metadata.is_some_and(|file| file.file_type().is_fifo()),
        }
    }
}

pub fn own_metadata() -> Option<std::fs::Metadata> {
    std::fs::File::from(std::io::stderr().as_fd().try_clone_to_owned().ok()?).metadata().ok()
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Note {
    /// The sender is a supervisor; its connection closes when it ends. The wrapper answers with
    /// one byte, which says whether it runs a batch script.
    Started {
        address: Address,
        is_ray: bool,
    },
    /// Lines that it has printed to this sink.
    Line(String, Sink),
    Failure(String, Sink),
    /// Lines about output that is stuck in this sink, which therefore cannot go through it.
    Aside(String, Sink),
    /// With the variables for a script that waits for it, and the port that it has chosen.
    Ready {
        variables: Vec<(String, String)>,
        port: Option<u16>,
    },
    Ended {
        outcome: Outcome,
        lost_node: Option<String>,
    },
}

impl Note {
    pub fn line(lines: &str) -> Self {
        Self::Line(lines.into(), Sink::own())
    }

    pub fn failure(report: &str) -> Self {
        Self::Failure(report.into(), Sink::own())
    }
}

pub struct Notifier(UnixStream);

impl Notifier {
    pub fn connect() -> Option<Self> {
        UnixStream::connect(env::path(&env::get(names::HOOKS)?).join(WRAPPER_SOCKET)).ok().map(Self)
    }

    /// Returns once the wrapper has stopped listening at the address, as it may after an earlier
    /// service has ended. True if it runs a batch script.
    pub fn announce(&mut self, address: Address, is_ray: bool) -> bool {
        self.send(&Note::Started { address, is_ray });
        self.answer() != 0
    }

    pub fn send(&mut self, note: &Note) {
        let _ = self.0.write_all(&channel::encode(note));
        // The wrapper now looks whether the script waits for this process, so it must still be there.
        if matches!(note, Note::Ended { outcome: Outcome::EndpointTaken, .. }) {
            self.answer();
        }
    }

    fn answer(&mut self) -> u8 {
        let mut byte = [0];
        let _ = self.0.set_read_timeout(Some(ANSWER_TIME)).and_then(|()| self.0.read(&mut byte));
        byte[0]
    }
}

/// Says something here, and in the job's output if that is elsewhere.
pub fn tell_job(lines: &str) {
    crate::host::say(lines);
    Notifier::connect().iter_mut().for_each(|notifier| notifier.send(&Note::line(lines)));
}
