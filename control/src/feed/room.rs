//! How many tasks an instance holds at once: a full batch and a short queue behind it. The engine
//! must never wait for us, and a task that waits in one engine cannot go to another.

/// Nothing says how many sequences the cache holds, so the room starts small and grows.
const FIRST_SIZE: f64 = 8.0;
/// The steps between a free place and the first token of the task that is sent for it.
const LEAD: f64 = 3.0;
/// What is left of a rate after each step.
const MEMORY: f64 = 0.75;

/// What an engine says of itself after a step. A task may have several sequences.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Gauges {
    /// The sequences that have had a token, and those that have not.
    pub running: u64,
    pub waiting: u64,
    pub prompt_tokens: u64,
    pub generated_tokens: u64,
}

pub struct Room {
    /// In tasks. The rest count sequences.
    pub size: u64,
    batch: f64,
    running: f64,
    peak: f64,
    /// The most that have lately started, and ended, in one step.
    starts: f64,
    ends: f64,
    /// The tasks that have ended since the last step.
    answers: f64,
    per_task: f64,
}

impl Room {
    pub fn new(batch: u64) -> Self {
        let batch = batch.max(1) as f64;
        let size = (FIRST_SIZE.min(batch) + 1.0) as u64;
        let (running, peak, starts, ends, answers) = Default::default();
        Self { size, batch, running, peak, starts, ends, answers, per_task: 1.0 }
    }

    pub fn count_answer(&mut self) {
        self.answers += 1.0;
    }

    pub fn measure(&mut self, gauges: Gauges, held: u64) {
        let (running, all) = (gauges.running as f64, (gauges.running + gauges.waiting) as f64);
        if all > 0.0 {
            self.per_task = (all / held.max(1) as f64).max(1.0);
        }
        let ended = std::mem::take(&mut self.answers) * self.per_task;
        self.starts = (running - self.running + ended).max(self.starts * MEMORY);
        self.ends = ended.max(self.ends * MEMORY);
        (self.running, self.peak) = (running, self.peak.max(running));
        // An engine that has run dry need not feel its way up again for the script's next call.
        let known = if all == 0.0 { self.peak } else { 0.0 };
        let growth = (LEAD * self.starts).max(FIRST_SIZE).max(known);
        let to_fill = (running + growth).min(self.batch) + running / 8.0 + 1.0;
        let to_replace = (running + LEAD * self.ends).min(2.0 * self.batch + 1.0);
        let sequences = to_fill.max(to_replace);
        self.size = ((sequences / self.per_task) as u64).max(2);
    }
}
