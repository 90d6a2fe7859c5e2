//! How many requests a replica is given at once. Pure.
//!
//! The aim is a full batch and a short queue behind it: enough that the engine never waits for the
//! gateway, and no more, since a request that waits in one replica cannot go to another.

use std::time::Duration;

use crate::monitor::probe::Engine;

/// vLLM does not publish how much its cache holds, so the room starts small and doubles.
const FIRST_SIZE: u64 = 8;
/// The shortest pause between two readings of the gauges. No event says that they have moved.
const QUICKEST: Duration = Duration::from_millis(10);

/// A room that has doubled this lately may be about to do so again.
pub const GROWING_TIME: Duration = Duration::from_secs(1);

pub struct Room {
    pub size: u64,
    pub pause: Duration,
    /// The most sequences that the engines run at once, by their flags.
    batch: u64,
    last: Engine,
    /// How many ran when some last had to wait. Up to that, an empty queue is only a lull.
    full_at: u64,
    /// The most requests that have lately ended in one step. As many must wait for the next.
    turnover: f64,
}

fn sum(engines: &[Engine]) -> Engine {
    engines.iter().fold(Engine::default(), |mut all, one| {
        all.counters.running += one.counters.running;
        all.counters.waiting += one.counters.waiting;
        all.counters.requests += one.counters.requests;
        all.counters.generated_tokens += one.counters.generated_tokens;
        all.activity += one.activity;
        all
    })
}

impl Room {
    pub const SLOWEST: Duration = Duration::from_millis(320);

    pub fn new(batch: u64) -> Room {
        let size = FIRST_SIZE.min(batch + 1);
        Room { size, pause: QUICKEST, batch, last: Engine::default(), full_at: 0, turnover: 0.0 }
    }

    /// It is measured before it is full, so that a prompt finds room where it is cached.
    pub fn is_worth_a_look(size: u64, in_flight: u64) -> bool {
        in_flight >= size - size / 4
    }

    /// `engines` is empty if the server publishes no gauges.
    pub fn measure(&mut self, engines: &[Engine], in_flight: u64) {
        let before = self.size;
        self.size = match engines.is_empty() {
            true => self.batch + self.batch / 4 + 1,
            false => self.next_size(sum(engines), in_flight),
        };
        let is_growing = Self::is_a_leap(before, self.size);
        self.pause = if is_growing { QUICKEST } else { (self.pause * 2).min(Self::SLOWEST) };
    }

    /// Whether a change of size is a guess at more, and does not just follow the load.
    pub fn is_a_leap(before: u64, after: u64) -> bool {
        after > before + before / 4
    }

    /// The room to give a replica that has `given`, beside the sizes of others that still grow.
    /// The last doubling overshoots, so a replica that ran ahead would hold requests that a slower
    /// one was about to find room for.
    pub fn keep_in_step(&mut self, given: u64, growing: impl Iterator<Item = u64>) -> u64 {
        let ceiling = growing.min().map_or(u64::MAX, |least| least.saturating_mul(2).max(given));
        if ceiling < self.size {
            self.pause = QUICKEST;
        }
        self.size.min(ceiling)
    }

    fn next_size(&mut self, now: Engine, in_flight: u64) -> u64 {
        let last = std::mem::replace(&mut self.last, now);
        // The gauges stand still during a step, and say nothing of what was sent since.
        if now == last {
            return self.size;
        }
        let (running, waiting) = (now.counters.running, now.counters.waiting);
        let ended = now.counters.requests.saturating_sub(last.counters.requests);
        let steps = (now.activity - last.activity).round().max(1.0);
        self.turnover = (ended as f64 / steps).max(self.turnover * 0.75);
        let queue = (running / 8 + 1).max((2.0 * self.turnover).round() as u64);
        // The gauges count sequences, of which one request may have many.
        let queued = waiting.min(waiting * in_flight / (running + waiting).max(1));
        let steady = in_flight - queued + queue;
        if waiting > 0 {
            self.full_at = running;
        }
        let may_fit_more = (self.full_at + 1..self.batch).contains(&running);
        let size = match waiting {
            0 if may_fit_more && 2 * (running + ended) >= in_flight => {
                steady.max(self.size).max((2 * in_flight).min(self.batch + queue))
            }
            0 => steady.max(self.size),
            _ => steady,
        };
        size.min(2 * self.batch + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::monitor::probe::Counters;

    /// An engine that fits `fits` requests of `length` steps, fed from an endless backlog. Returns
    /// what it ran and what waited in it, at each step.
    fn simulate(batch: u64, fits: usize, length: u64, steps: u64) -> Vec<(usize, u64)> {
        let (mut room, mut running, mut waiting) = (Room::new(batch), Vec::new(), 0);
        let (mut requests, mut seen) = (0, Vec::new());
        for step in 1..=steps {
            let started = waiting.min((fits - running.len()) as u64);
            running.extend((0..started).map(|_| step + length));
            waiting -= started;
            // What is sent now arrives during the step.
            waiting += room.size.saturating_sub(running.len() as u64 + waiting);
            seen.push((running.len(), waiting));
            let in_flight = running.len() as u64 + waiting;
            requests += running.extract_if(.., |end| *end == step + 1).count() as u64;
            let left = running.len() as u64;
            let still_waiting = waiting.saturating_sub((fits - running.len()) as u64);
            let counters = Counters {
                running: left + waiting - still_waiting,
                waiting: still_waiting,
                requests,
                ..Counters::default()
            };
            room.measure(&[Engine { counters, activity: step as f64 }], in_flight);
        }
        seen
    }

    #[test]
    fn a_batch_fills_within_a_few_steps_and_little_waits_behind_it() {
        for (batch, fits) in [(1024, 4), (1024, 200), (1024, 1024), (8, 8), (1, 1)] {
            let seen = simulate(batch, fits, 1000, 100);
            assert!(seen[20..].iter().all(|(running, _)| *running == fits), "{seen:?}");
            assert!(seen.iter().all(|(_, waiting)| *waiting <= 2 * fits as u64), "{seen:?}");
            assert!(seen[99].1 <= (fits as u64).max(4), "{seen:?}");
        }
    }

    #[test]
    fn requests_of_one_step_fill_the_batch_too() {
        for (batch, fits) in [(1024, 256), (64, 64)] {
            let seen = simulate(batch, fits, 1, 60);
            assert!(seen[30..].iter().all(|(running, _)| *running == fits), "{seen:?}");
        }
    }

    fn gauges(running: u64, waiting: u64, activity: f64) -> [Engine; 1] {
        [Engine { counters: Counters { running, waiting, ..Counters::default() }, activity }]
    }

    #[test]
    fn gauges_that_stand_still_make_no_room() {
        let mut room = Room::new(1024);
        (0..100).for_each(|_| room.measure(&gauges(0, 0, 0.0), 8));
        assert_eq!((room.size, room.pause), (FIRST_SIZE, Room::SLOWEST));
    }

    #[test]
    fn a_lull_in_a_full_replicas_queue_does_not_double_its_room() {
        let mut room = Room::new(1024);
        room.measure(&gauges(8, 2, 1.0), 10);
        room.measure(&gauges(8, 0, 2.0), 8);
        assert_eq!(room.size, 10);
        room.measure(&gauges(10, 0, 3.0), 10);
        assert_eq!(room.size, 20);
    }

    #[test]
    fn requests_of_many_sequences_count_as_what_they_take() {
        let mut room = Room::new(1024);
        room.measure(&gauges(16, 112, 1.0), 8);
        assert_eq!(room.size, 4);
    }

    #[test]
    fn a_room_runs_at_most_one_doubling_ahead_of_others_that_still_grow() {
        let mut room = Room::new(1024);
        room.measure(&gauges(256, 0, 1.0), 256);
        for (others, expected) in [(&[8, 512][..], 256), (&[200], 400), (&[256], 512), (&[], 512)] {
            assert_eq!(room.keep_in_step(256, others.iter().copied()), expected, "{others:?}");
        }
    }

    #[test]
    fn without_gauges_the_flag_decides() {
        let mut room = Room::new(256);
        room.measure(&[], 8);
        assert_eq!(room.size, 321);
    }
}
