//! What supervisors tell the wrapper above them, over a socket in the hooks' private folder.

use crate::os::env;
use crate::wire;
use serde::{Deserialize, Serialize};
use slurm_vllm_plan::names;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;

pub const SOCKET: &str = "wrapper";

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
    /// The sender is a supervisor; its connection closes when it ends.
    Caught,
    /// Lines that it has printed to this sink.
    Line(String, Sink),
    Failure(String, Sink),
    /// With the variables for a script that waits for it.
    Ready(Vec<(String, String)>),
    /// It ends because nobody needs it, so the job need not wait for it either.
    Dismissed,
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
        UnixStream::connect(env::path(&env::get(names::HOOKS)?).join(SOCKET)).ok().map(Self)
    }

    pub fn send(&mut self, note: &Note) {
        let _ = self.0.write_all(&wire::encode(note));
    }
}

/// Says something here, and in the job's output if that is elsewhere.
pub fn tell_job(lines: &str) {
    crate::say(lines);
    Notifier::connect().iter_mut().for_each(|notifier| notifier.send(&Note::line(lines)));
}

/// Reports a server that was caught, but that no supervisor could start for.
pub fn fail_before_start(report: &str) {
    crate::say(report);
    if let Some(mut notifier) = Notifier::connect() {
        notifier.send(&Note::Caught);
        notifier.send(&Note::failure(report));
    }
}
