//! What the wrapper says to the user, and what it passes on for the supervisors below it.

use crate::channel::notes::{self, Sink};
use crate::host::say;
use slurm_vllm_control::ending::{Notice, Reason};

pub struct Messages {
    /// `script-timeout`, as the user spells it.
    timeout_flag: String,
    /// The last failure, and the size of the job's output once it was in there.
    failure: Option<(String, u64)>,
}

fn output_size() -> u64 {
    notes::own_metadata().map_or(0, |file| file.len())
}

impl Messages {
    pub fn new(timeout_flag: String) -> Self {
        Self { timeout_flag, failure: None }
    }

    pub fn tell(&mut self, notice: Notice) {
        match notice {
            Notice::GpusIdle => say(
                "warning: the service has ended, so its GPUs sit idle. The script goes on, as it may have other work; if it has none, `scancel` the job",
            ),
            Notice::EndingScript(reason) => say(&format!(
                "ending the script, as {} ({}=off would leave it)",
                explain(reason),
                self.timeout_flag
            )),
            Notice::HooksTaken => say(
                "error: ending the script, as a cleaner removed the folder from which its programs load our hooks, and another user has taken the name; tell an administrator",
            ),
            Notice::ManagedKilled(number) => {
                let report = format!("error: the service was killed by signal {number}");
                say(&report);
                self.failure = Some((report, output_size()));
            }
            Notice::LastFailure => {
                let buried = self.failure.take().filter(|(_, size)| output_size() > *size);
                buried.iter().for_each(|(report, _)| say(report));
            }
            Notice::StatusChanged => say(
                "the script ended with status 0, but its service had failed, so the status is 1",
            ),
        }
    }

    /// Repeats lines that a supervisor has printed to `sink`, if that is some other file. A pipe
    /// may well lead to the job's output, through `tee`.
    pub fn repeat(&self, lines: &str, sink: Sink) {
        if sink != Sink::own() && !sink.is_pipe {
            say(lines);
        }
    }

    /// Repeats lines that are stuck in `sink`, even if that is a pipe.
    pub fn repeat_unread(&self, lines: &str, sink: Sink) {
        if sink != Sink::own() {
            say(lines);
        }
    }

    pub fn failed(&mut self, report: String, sink: Sink) {
        self.repeat(&report, sink);
        // Through a pipe it may never have reached the job's output.
        let size = if sink != Sink::own() && sink.is_pipe { 0 } else { output_size() };
        self.failure = Some((report, size));
    }
}

fn explain(reason: Reason) -> &'static str {
    match reason {
        Reason::EndpointTaken => {
            "another server answers on its port, and it would take those answers for its own"
        }
        Reason::Asleep { .. } => "it has only waited since its service ended",
        Reason::Polling => "it has only waited, and kept asking for a service that has ended",
        Reason::Idle => "it has been as idle as its service",
    }
}
