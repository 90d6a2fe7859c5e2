//! Remembers the requests under which servers died, so that no client's retries can end them all.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use hyper::StatusCode;

use crate::answer::{self, Answer};
use crate::request::Call;
use crate::sync::lock;

/// One death may be chance, and every request beside the guilty one sees it too.
const DEATHS: usize = 2;
const MEMORY: Duration = Duration::from_secs(600);

/// By a request's hash: how many servers died under it, and when the last one did.
#[derive(Default)]
pub struct Poison(Mutex<HashMap<u64, (usize, Instant)>>);

pub async fn hash(call: &Call) -> u64 {
    let (mut hasher, mut body) = (DefaultHasher::new(), call.body.to_body());
    hasher.write(call.path().as_bytes());
    while let Some(Ok(frame)) = body.frame().await {
        frame.data_ref().inspect(|piece| hasher.write(piece));
    }
    hasher.finish()
}

pub fn refusal() -> Answer {
    let message = format!(
        "two servers have died while serving this request, so it is refused for {} minutes; their logs say why",
        MEMORY.as_secs() / 60
    );
    answer::error(StatusCode::UNPROCESSABLE_ENTITY, &message)
}

impl Poison {
    /// While no request is under suspicion, none needs to be hashed.
    pub fn is_empty(&self) -> bool {
        let mut known = lock(&self.0);
        if known.values().next().is_some_and(|(_, at)| at.elapsed() > MEMORY) {
            known.retain(|_, (_, at)| at.elapsed() <= MEMORY);
        }
        known.is_empty()
    }

    /// Equal requests that were under way together, as on a lost node, have seen one death.
    pub fn note_death(&self, request: u64, sent_at: Instant) {
        let mut known = lock(&self.0);
        let (deaths, at) = known.entry(request).or_insert((0, sent_at));
        if sent_at >= *at {
            (*deaths, *at) = (*deaths + 1, Instant::now());
        }
    }

    pub fn acquit(&self, request: u64) {
        lock(&self.0).remove(&request);
    }

    pub fn is_guilty(&self, request: u64) -> bool {
        let known = lock(&self.0);
        known.get(&request).is_some_and(|(deaths, at)| *deaths >= DEATHS && at.elapsed() <= MEMORY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_death_after_another_counts_as_the_second() {
        let (poison, together) = (Poison::default(), Instant::now() - Duration::from_secs(1));
        (0..8).for_each(|_| poison.note_death(1, together));
        assert!(!poison.is_guilty(1));
        poison.note_death(1, Instant::now());
        assert!(poison.is_guilty(1) && !poison.is_guilty(2));
    }
}
