//! How many replicas the load needs.
//!
//! The user gives no target. What one replica can take is learned whenever all of them are full.

use std::collections::VecDeque;
use std::time::Duration;

/// The part of the replicas' capacity that a steady load is to use.
const TARGET: f64 = 0.8;
/// A queue that lasts less than this only shows that a replica's room is still growing.
const FULL_AFTER: Duration = Duration::from_secs(1);
/// The tasks that an instance is taken to hold at once, before one has been full.
const ASSUMED_TASKS: f64 = 16.0;
/// A need of less than this part of a replica is noise.
const NOISE: f64 = 0.05;
/// The load is averaged over a quarter of the time that a replica takes to start, within these.
const SMOOTHING: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(60));

/// Requests, or tasks of offline work, at one moment.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Load {
    /// The replicas that take new ones.
    pub open: u32,
    /// Those that their engines work on.
    pub running: u64,
    /// Those that wait inside an engine, and those that wait for a replica with room.
    pub waiting: u64,
    pub queued: u64,
    /// All that have been taken so far.
    pub taken: u64,
}

#[derive(Default)]
pub struct Demand {
    /// What a full replica runs at once, and how many it finishes in a second.
    capacity: Option<f64>,
    pace: f64,
    full_for: Duration,
    taken: u64,
    /// In replicas, averaged.
    need: f64,
    /// A request has found no replica. Its client may have given up since, but will be back.
    is_owed: bool,
    /// When each number of replicas was last needed, the highest first.
    peaks: VecDeque<(Duration, u32)>,
}

fn approach(value: &mut f64, new: f64, weight: f64) {
    *value += (new - *value) * weight;
}

impl Demand {
    /// `step` has passed since the last call, and a replica takes `start` to load.
    pub fn update(
        &mut self,
        (now, step): (Duration, Duration),
        load: Load,
        start: Duration,
        is_offline: bool,
    ) {
        let smoothing = (start / 4).clamp(SMOOTHING.0, SMOOTHING.1);
        let weight = step.div_duration_f64(smoothing + step);
        let new = load.taken.saturating_sub(std::mem::replace(&mut self.taken, load.taken));
        self.learn(load, new, step, weight);

        let (running, backlog) = (load.running as f64, (load.waiting + load.queued) as f64);
        // Further replicas are worth their start only if they find work that lasts as long.
        let to_clear = backlog / (self.pace * start.as_secs_f64()).max(f64::MIN_POSITIVE);
        let need = match (self.capacity, is_offline) {
            (None, false) => 0.0,
            (capacity, true) => {
                let capacity = capacity.unwrap_or(ASSUMED_TASKS);
                let busy = if load.queued > 0 { load.open.into() } else { running / capacity };
                busy + to_clear.min(backlog / capacity)
            }
            // A client with a fixed concurrency keeps its queue short, however much it has to send.
            (Some(capacity), false) => {
                let further = to_clear.max(load.open.max(1).into()).min(backlog / capacity);
                running / capacity / TARGET + further
            }
        };
        approach(&mut self.need, need, if is_offline { 1.0 } else { weight });

        self.is_owed = load.open == 0 && (self.is_owed || load.queued > 0);
        let is_used = self.is_owed || new > 0 || running + backlog > 0.0;
        let replicas = ((self.need - NOISE).ceil() as u32).max(is_used.into());
        self.peaks.retain(|(_, peak)| *peak > replicas);
        self.peaks.push_back((now, replicas));
    }

    fn learn(&mut self, load: Load, new: u64, step: Duration, weight: f64) {
        let is_full = load.open > 0 && load.queued > 0 && load.running > 0;
        self.full_for = if is_full { self.full_for + step } else { Duration::ZERO };
        let each = load.running as f64 / f64::from(load.open.max(1));
        if self.full_for > FULL_AFTER && !step.is_zero() {
            let pace = new as f64 / f64::from(load.open) / step.as_secs_f64();
            approach(&mut self.pace, pace, if self.capacity.is_none() { 1.0 } else { weight });
            approach(self.capacity.get_or_insert(each), each, weight);
        } else if let Some(capacity) = self.capacity.as_mut().filter(|it| each > **it) {
            // These requests are lighter than those that filled a replica.
            *capacity = each;
        }
    }

    /// A start has failed. Only a request that still waits is worth another.
    pub fn forget_wake(&mut self) {
        self.is_owed = false;
    }

    /// The most replicas that have been needed since `since`.
    pub fn peak(&self, since: Duration) -> u32 {
        self.peaks.iter().find(|(at, _)| *at >= since).map_or(0, |(_, replicas)| *replicas)
    }
}
