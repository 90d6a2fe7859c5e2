//! Remembers the requests under which servers died, so that no client's retries can end them all.

use std::collections::{BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hasher};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::lock;
use crate::request::Call;

/// One death may be chance, and every request beside the guilty one sees it too.
const DEATHS: usize = 2;
pub const MEMORY: Duration = Duration::from_secs(600);

/// By a request's hash: the serials of the replicas that died, and when the last one did.
#[derive(Default)]
pub struct Poison(Mutex<HashMap<u64, (BTreeSet<u32>, Instant)>>);

pub async fn hash(call: &Call) -> u64 {
    let (mut hasher, mut offset) = (DefaultHasher::new(), 0);
    hasher.write(call.path().as_bytes());
    while offset < call.body.len()
        && let Ok(piece) = call.body.piece(offset).await
    {
        hasher.write(&piece);
        offset += piece.len() as u64;
    }
    hasher.finish()
}

impl Poison {
    /// While it is, no request need be hashed.
    pub fn is_empty(&self) -> bool {
        let mut known = lock(&self.0);
        if known.values().next().is_some_and(|(_, at)| at.elapsed() > MEMORY) {
            known.retain(|_, (_, at)| at.elapsed() <= MEMORY);
        }
        known.is_empty()
    }

    pub fn note_death(&self, request: u64, serial: u32) {
        let mut known = lock(&self.0);
        let (dead, at) = known.entry(request).or_insert((BTreeSet::new(), Instant::now()));
        dead.insert(serial);
        *at = Instant::now();
    }

    pub fn acquit(&self, request: u64) {
        lock(&self.0).remove(&request);
    }

    pub fn is_guilty(&self, request: u64) -> bool {
        let known = lock(&self.0);
        known.get(&request).is_some_and(|(dead, at)| dead.len() >= DEATHS && at.elapsed() <= MEMORY)
    }
}
