//! The choice of a replica for one request, and what is read and remembered to make it.

pub mod prefix;
pub mod scan;
pub mod stored;

use crate::routing::prefix::{Prefix, PrefixTable};

pub struct Candidate {
    /// Differs for each start of a replica, as a restart empties its cache.
    pub serial: u32,
    pub in_flight: u64,
    pub doubtful: bool,
    pub has_room: bool,
}

#[derive(Default)]
pub struct Router {
    prefixes: PrefixTable,
    last_chosen: u32,
}

/// A cached prefix is not worth a queue longer than this. The slack is small while a replica is
/// idle, and grows once all are busy, when a move gains little and evicts other prompts.
fn tolerable_load(least: u64) -> u64 {
    (3 * least + 4).min(least + least / 4 + 10)
}

impl Router {
    /// Returns the serial of the chosen candidate, or nothing while none has room. Once one has,
    /// a prompt may still go to a full replica that has it cached.
    pub fn choose(&mut self, mut candidates: Vec<Candidate>, prefix: &Prefix) -> Option<u32> {
        if candidates.iter().any(|candidate| !candidate.doubtful) {
            candidates.retain(|candidate| !candidate.doubtful);
        }
        let with_room = candidates.iter().filter(|candidate| candidate.has_room);
        let least = with_room.map(|candidate| candidate.in_flight).min()?;
        candidates.retain(|candidate| candidate.in_flight <= tolerable_load(least));
        let holders = self.prefixes.holders(prefix, |serial| {
            candidates.iter().any(|candidate| candidate.serial == serial)
        });
        candidates.retain(|candidate| match holders.is_empty() {
            true => candidate.has_room,
            false => holders.contains(&candidate.serial),
        });
        let turn = |serial: u32| serial.wrapping_sub(self.last_chosen).wrapping_sub(1);
        let chosen = candidates
            .iter()
            .min_by_key(|it| (!it.has_room, it.in_flight, turn(it.serial)))?
            .serial;
        // Cache hits do not advance the rotation, or every new conversation could land on one replica.
        if holders.len() != 1 {
            self.last_chosen = chosen;
        }
        self.prefixes.record(prefix, chosen);
        Some(chosen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::routing::prefix::Fingerprinter;

    fn choose(router: &mut Router, loads: &[u64], prompt: &str) -> usize {
        let mut prefix = Fingerprinter::default();
        prefix.feed(prompt.as_bytes());
        let candidates = (1..).zip(loads).map(|(serial, &in_flight)| Candidate {
            serial,
            in_flight,
            doubtful: false,
            has_room: true,
        });
        router.choose(candidates.collect(), &prefix.finish(b"m")).unwrap() as usize - 1
    }

    #[test]
    fn the_longest_match_wins_and_a_trivial_one_does_not_count() {
        let router = &mut Router::default();
        let (system, a, b) = ("s".repeat(500), "a".repeat(500), "b".repeat(500));
        assert_eq!(choose(router, &[0, 0, 0], &format!("{system}{a}")), 0);
        assert_eq!(choose(router, &[9, 0, 9], &format!("{system}{b}")), 1);
        assert_eq!(choose(router, &[0, 2, 0], &format!("{system}{b}{a}")), 1);
        assert_eq!(choose(router, &[2, 1, 0], &format!("{system}{}", "c".repeat(500))), 1);
        assert_eq!(choose(router, &[2, 1, 0], &format!("{system}{}", "d".repeat(50_000))), 2);
    }

    #[test]
    fn a_prefix_is_worth_a_longer_queue_when_all_are_busy() {
        for (least, longest) in [(0, 4), (4, 15), (100, 135)] {
            let (router, prompt) = (&mut Router::default(), "s".repeat(500));
            assert_eq!(choose(router, &[0, 0], &prompt), 0);
            assert_eq!(choose(router, &[longest, least], &prompt), 0);
            assert_eq!(choose(router, &[longest + 1, least], &prompt), 1);
        }
    }

    #[test]
    fn one_shared_prompt_loads_many_replicas_evenly() {
        let router = &mut Router::default();
        let mut loads = [0; 32];
        for _ in 0..32 * 20 {
            loads[choose(router, &loads, &"s".repeat(500))] += 1;
        }
        assert_eq!(loads, [20; 32]);
    }
}
