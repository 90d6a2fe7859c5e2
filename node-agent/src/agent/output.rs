//! Reads a launch's output: blanks secrets, logs it, and tells the supervisor what matters.

use super::Outbox;
use super::logs::Logs;
use super::progress::Progress;
use crate::host::Redactor;
use slurm_vllm_control::messages::{FromAgent, LaunchId};
use slurm_vllm_plan::text;
use slurm_vllm_plan::vllm::log::{self, Meaning};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use tokio::io::{AsyncRead, AsyncReadExt};

/// A longer line is passed on in pieces.
const MAX_LINE: usize = 64 * 1024;
const MAX_NOTICE: usize = 600;
const NOTICES_A_SECOND: u32 = 200;

#[derive(Clone)]
pub struct Pump {
    pub id: LaunchId,
    /// Whether the script sees this launch's output.
    pub forwarded: bool,
    /// Whether it is a program of ours, whose standard output is for the user.
    pub remarks_on_stdout: bool,
    pub log: Arc<Path>,
    pub logs: Logs,
    pub redactor: Redactor,
    pub progress: Progress,
    pub outbox: Outbox,
    pub last_line: Arc<Mutex<String>>,
}

impl Pump {
    pub async fn run(self, mut pipe: impl AsyncRead + Unpin, is_stderr: bool) {
        let mut pending = Vec::with_capacity(8192);
        let mut budget = (Instant::now(), 0);
        loop {
            pending.reserve(4096);
            let ended = !matches!(pipe.read_buf(&mut pending).await, Ok(1..));
            // Whole lines only, so that no secret is cut in two. A bar's lines end in a return.
            let whole = match pending.iter().rposition(|byte| b"\n\r".contains(byte)) {
                _ if ended => pending.len(),
                Some(end) => end + 1,
                None if pending.len() >= MAX_LINE => pending
                    .iter()
                    .rposition(|byte| *byte == b' ')
                    .map_or(pending.len(), |end| end + 1),
                None => 0,
            };
            if whole > 0 {
                self.pass_on(
                    self.redactor.text(text::from_bytes(&pending[..whole])),
                    is_stderr,
                    &mut budget,
                );
                pending.drain(..whole);
            }
            if ended {
                return;
            }
        }
    }

    fn pass_on(&self, lines: String, is_stderr: bool, budget: &mut (Instant, u32)) {
        // vLLM logs every request, and our own watch would fill a day's log.
        let is_theirs = |line: &&str| !line.contains(slurm_vllm_gateway::WATCH_MARK);
        let lines: String = lines.split_inclusive('\n').filter(is_theirs).collect();
        if lines.is_empty() {
            return;
        }
        self.logs.write(&self.log, text::to_bytes(&lines));
        if budget.0.elapsed() > Duration::from_secs(1) {
            *budget = (Instant::now(), 0);
        }
        let mut last = None;
        for line in lines.split(['\n', '\r']).filter(|line| !line.trim().is_empty()).map(start_of) {
            let meaning = log::meaning(line);
            if meaning != Some(Meaning::Waiting) {
                last = Some(line);
                self.progress.printed(self.id, line);
            }
            if meaning.is_some_and(|meaning| meaning != Meaning::Waiting)
                && budget.1 < NOTICES_A_SECOND
            {
                budget.1 += 1;
                let _ = self.outbox.send(FromAgent::Notice { id: self.id, line: line.into() });
            }
        }
        if let Some(line) = last {
            *self.last_line.lock().unwrap_or_else(PoisonError::into_inner) = line.into();
        }
        if self.remarks_on_stdout && !is_stderr {
            lines.lines().for_each(|line| drop(self.outbox.send(FromAgent::Remark(line.into()))));
        }
        if self.forwarded {
            let _ = self.outbox.send(FromAgent::Output { id: self.id, is_stderr, text: lines });
        }
    }
}

/// As much of a line as the supervisor is sent. The rest of a long one is a prompt or a setting.
fn start_of(line: &str) -> &str {
    line.char_indices().nth(MAX_NOTICE).map_or(line, |(end, _)| &line[..end])
}
