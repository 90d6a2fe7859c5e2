//! Shows in the debug log what a script is doing once its service has ended.

use crate::host::os::processes;
use nix::unistd::Pid;
use slurm_vllm_control::ending::{Process, Snapshot};
use std::time::{Duration, Instant};

/// How often a script is shown that simply goes on.
const SHOW_EVERY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct SnapshotLog {
    /// The last snapshot, with a line for each process. It is the proof if the script is ended.
    pub last: String,
    shown_at: Option<Instant>,
}

impl SnapshotLog {
    pub fn note(&mut self, snapshot: &Snapshot) {
        if !tracing::enabled!(tracing::Level::DEBUG) {
            return;
        }
        // A process's name is safe to show, and its arguments are not.
        let line = |Process { id, activity, cpu, .. }: &Process| {
            let name = processes::name(Pid::from_raw(*id));
            format!("\n  process {id} ({name}): {activity:?}, {cpu:.1?} of CPU time")
        };
        self.last = snapshot.processes.iter().map(line).collect();
        if let Some(attempt) = &snapshot.attempt {
            tracing::debug!("an attempt to reach a service that has ended: {attempt:?}");
        }
        if self.shown_at.is_none_or(|at| at.elapsed() >= SHOW_EVERY) {
            self.shown_at = Some(Instant::now());
            tracing::debug!("a service has ended, and the script is doing this:{}", self.last);
        }
    }
}
