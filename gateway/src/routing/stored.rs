//! Which replica holds each stored response of `/v1/responses`.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};

use crate::sync::lock;

/// Between this many and twice as many are remembered. Older ones are found by asking around.
const GENERATION: usize = 100_000;
/// vLLM puts the id first, in a whole answer and in the first event of a stream.
const SEARCHED_BYTES: usize = 2048;

#[derive(Default)]
pub struct Owners {
    hasher: RandomState,
    generations: Mutex<[HashMap<u64, u32>; 2]>,
}

impl Owners {
    pub fn get(&self, id: &[u8]) -> Option<u32> {
        let key = self.hasher.hash_one(id);
        lock(&self.generations).iter().find_map(|owners| owners.get(&key).copied())
    }

    fn insert(&self, id: &[u8], serial: u32) {
        let [new, old] = &mut *lock(&self.generations);
        if new.len() >= GENERATION {
            *old = std::mem::take(new);
        }
        new.insert(self.hasher.hash_one(id), serial);
    }
}

/// The id in `/v1/responses/ID` and `/v1/responses/ID/cancel`.
pub fn id_in_path(path: &str) -> Option<&str> {
    let id = path.strip_prefix("/v1/responses/")?.split('/').next()?;
    (!id.is_empty() && id != "render").then_some(id)
}

/// Watches the start of an answer for the new response's id.
pub struct IdWatch {
    owners: Arc<Owners>,
    serial: u32,
    seen: Vec<u8>,
}

impl IdWatch {
    pub fn new(owners: Arc<Owners>, serial: u32) -> IdWatch {
        IdWatch { owners, serial, seen: Vec::new() }
    }

    /// Returns whether it needs no more.
    pub fn feed(&mut self, piece: &[u8]) -> bool {
        self.seen.extend_from_slice(&piece[..piece.len().min(SEARCHED_BYTES - self.seen.len())]);
        let id = first_id(&self.seen).inspect(|id| self.owners.insert(id, self.serial));
        id.is_some() || self.seen.len() == SEARCHED_BYTES
    }
}

fn first_id(text: &[u8]) -> Option<&[u8]> {
    let after_key = &text[memchr::memmem::find(text, b"\"id\":")? + 5..];
    let value = after_key.trim_ascii_start().strip_prefix(b"\"")?;
    Some(&value[..memchr::memchr(b'"', value)?])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded::config())]

        #[test]
        fn the_first_id_is_found_however_the_answer_is_split(
            id in "[a-z_0-9]{1,40}", gap in " ?", piece in 1..30usize,
        ) {
            let answer =
                format!(r#"data: {{"response":{{"id":{gap}"{id}","output":[{{"id":"msg-1"}}]}}}}"#);
            let owners = Arc::new(Owners::default());
            let mut watch = IdWatch::new(owners.clone(), 7);
            prop_assert!(answer.as_bytes().chunks(piece).any(|piece| watch.feed(piece)));
            prop_assert_eq!((owners.get(id.as_bytes()), owners.get(b"msg-1")), (Some(7), None));
        }
    }

    #[test]
    fn only_the_oldest_are_forgotten() {
        let owners = Owners::default();
        (0..=2 * GENERATION).for_each(|id| owners.insert(&id.to_le_bytes(), 1));
        assert_eq!(owners.get(&0usize.to_le_bytes()), None);
        assert_eq!(owners.get(&GENERATION.to_le_bytes()), Some(1));
    }
}
