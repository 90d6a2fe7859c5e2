//! A clock for things that are done now and then.

use std::time::Duration;
use tokio::time::{Instant, Interval, MissedTickBehavior};

/// Ticks that were missed, as in a suspended job, are not made up for.
pub fn ticks(first: Instant, period: Duration) -> Interval {
    let mut ticks = tokio::time::interval_at(first, period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}
