//! How far a batch has come.

use serde::{Deserialize, Serialize};
use slurm_vllm_plan::text::count;
use slurm_vllm_plan::values::show_duration;
use std::collections::VecDeque;
use std::time::Duration;

/// Rates are those of this much of the past, so they follow instances that come and go.
const WINDOW: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub rows: u64,
    /// With the rows that have failed, and those of earlier runs.
    pub done: u64,
    pub failed: u64,
    pub tokens_per_second: f64,
    pub seconds_left: Option<u64>,
}

impl std::fmt::Display for Progress {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} of {} done", self.done, count(self.rows, "row"))?;
        if self.failed > 0 {
            write!(f, ", {} failed", self.failed)?;
        }
        let Some(left) = self.seconds_left.map(Duration::from_secs) else { return Ok(()) };
        write!(f, ", {:.0} tokens/s, about {} left", self.tokens_per_second, show_duration(left))
    }
}

/// Recent samples of the time, the rows done and the tokens.
#[derive(Default)]
pub struct Pace(VecDeque<(Duration, u64, u64)>);

impl Pace {
    pub fn update(&mut self, now: Duration, tokens: u64, progress: &mut Progress) {
        self.0.push_back((now, progress.done, tokens));
        // Rows may take longer than the window, which then reaches back to the last but one.
        while self
            .0
            .get(1)
            .is_some_and(|(at, done, _)| now - *at >= WINDOW && *done < progress.done)
        {
            self.0.pop_front();
        }
        let (since, done, made) = self.0[0];
        let (seconds, rows) = ((now - since).as_secs_f64(), (progress.done - done) as f64);
        if seconds > 0.0 {
            progress.tokens_per_second = (tokens.saturating_sub(made) as f64 / seconds).round();
        }
        let left = (progress.rows - progress.done) as f64;
        progress.seconds_left = (rows > 0.0).then(|| (left * seconds / rows).ceil() as u64);
    }
}
