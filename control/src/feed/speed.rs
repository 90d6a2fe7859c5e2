//! How long an instance keeps its tasks. The clock is the answers of all instances, so a time can
//! be set against the tasks that are left.

/// With fewer answers, chance decides the mean.
const SURE_AFTER: u64 = 64;
/// An instance is slow if it keeps its tasks this much longer than the fastest.
const SLOW: f64 = 1.5;

#[derive(Default)]
pub struct Speed {
    answers: u64,
    mean: f64,
    longest: u64,
}

impl Speed {
    pub fn note(&mut self, time: u64) {
        self.answers += 1;
        self.mean += (time as f64 - self.mean) / self.answers.min(4 * SURE_AFTER) as f64;
        self.longest = self.longest.max(time);
    }

    pub fn mean(&self) -> Option<f64> {
        (self.answers >= SURE_AFTER).then_some(self.mean)
    }

    /// Whether a long task would end here after it would have on the `fastest`, even behind
    /// the `queued` ones. All would then wait for this instance.
    pub fn is_too_late(&self, fastest: f64, queued: u64) -> bool {
        let slow = self.mean().filter(|mean| *mean > SLOW * fastest);
        slow.is_some_and(|mean| (queued as f64) < self.longest as f64 * (1.0 - fastest / mean))
    }
}
