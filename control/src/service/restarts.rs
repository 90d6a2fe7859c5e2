//! Whether a group that has failed is started again, and how soon.

use std::time::Duration;

/// The wait grows with each restart that has not been earned back, so that a passing fault does
/// not use them all.
const WAITS: [u64; 5] = [2, 8, 30, 120, 300];
/// Serving for this long earns one restart back.
const REFILL: Duration = Duration::from_secs(600);
/// How often in a row a start may lose a race for a port. These cost no restart.
pub const PORT_TRIES: u32 = 3;
/// Whoever won that race may be about to let go of the port.
pub const PORT_WAIT: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct Restarts {
    /// All that there have been.
    pub count: u32,
    /// Those that have not been earned back.
    pub used: u32,
    pub port_tries: u32,
    serving_since: Option<Duration>,
    /// Time served that has not yet earned a restart.
    credit: Duration,
}

impl Restarts {
    pub fn began_serving(&mut self, now: Duration) {
        (self.serving_since, self.port_tries) = (Some(now), 0);
    }

    pub fn stopped_serving(&mut self, now: Duration) {
        self.credit += self.serving_since.take().map_or(Duration::ZERO, |since| now - since);
        while self.used > 0 && self.credit >= REFILL {
            (self.used, self.credit) = (self.used - 1, self.credit - REFILL);
        }
        if self.used == 0 {
            self.credit = Duration::ZERO;
        }
    }

    /// The wait before the next restart, if one of `budget` is left.
    pub fn take(&mut self, budget: u32) -> Option<Duration> {
        if self.used >= budget {
            return None;
        }
        let wait = WAITS[(self.used as usize).min(WAITS.len() - 1)];
        (self.used, self.count) = (self.used + 1, self.count + 1);
        Some(Duration::from_secs(wait))
    }

    /// Whether a start that has lost a race for a port gets another try.
    pub fn take_port_try(&mut self) -> bool {
        let is_left = self.port_tries < PORT_TRIES;
        self.port_tries += u32::from(is_left);
        is_left
    }
}
