//! The choice of a replica for one request. Pure.

use crate::prefix::{Prefix, PrefixTable};

pub struct Candidate {
    /// Differs for each start of a replica, as a restart empties its cache.
    pub serial: u32,
    pub in_flight: u64,
    pub doubtful: bool,
}

#[derive(Default)]
pub struct Router {
    prefixes: PrefixTable,
    last_chosen: u32,
}

/// A cached prefix is not worth a queue longer than this.
fn tolerable_load(least: u64) -> u64 {
    least + least / 4 + 4
}

impl Router {
    /// Returns the serial of the chosen candidate.
    pub fn choose(&mut self, mut candidates: Vec<Candidate>, prefix: &Prefix) -> Option<u32> {
        if candidates.iter().any(|candidate| !candidate.doubtful) {
            candidates.retain(|candidate| !candidate.doubtful);
        }
        let least = candidates
            .iter()
            .map(|candidate| candidate.in_flight)
            .min()?;
        candidates.retain(|candidate| candidate.in_flight <= tolerable_load(least));
        let holders = self.prefixes.holders(prefix, |serial| {
            candidates
                .iter()
                .any(|candidate| candidate.serial == serial)
        });
        if !holders.is_empty() {
            candidates.retain(|candidate| holders.contains(&candidate.serial));
        }
        let turn = |serial: u32| serial.wrapping_sub(self.last_chosen).wrapping_sub(1);
        let chosen = candidates
            .iter()
            .min_by_key(|candidate| (candidate.in_flight, turn(candidate.serial)))?
            .serial;
        // Were it moved by cache hits too, every new conversation could land on the same replica.
        if holders.len() != 1 {
            self.last_chosen = chosen;
        }
        self.prefixes.record(prefix, chosen);
        Some(chosen)
    }
}
