//! Remembers the requests under which servers died, so that no client's retries can end them all.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use hyper::StatusCode;
use tokio_util::sync::CancellationToken;

use crate::answer::{self, Answer};
use crate::request::Call;
use crate::sync::lock;

/// One death may be chance, and every request beside the guilty one sees it too.
const DEATHS: usize = 2;
const MEMORY: Duration = Duration::from_secs(600);

/// The latest servers that died under a request, each with its excuse, and when the last one did.
type Deaths = (Vec<CancellationToken>, Instant);

/// By a request's hash.
#[derive(Default)]
pub struct Poison(Mutex<HashMap<u64, Deaths>>);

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
    pub fn note_death(&self, request: u64, sent_at: Instant, excuse: CancellationToken) {
        let mut known = lock(&self.0);
        let (deaths, at) = known.entry(request).or_insert((Vec::new(), sent_at));
        if sent_at >= *at {
            deaths.retain(|excuse| !excuse.is_cancelled());
            deaths.push(excuse);
            *at = Instant::now();
        }
    }

    pub fn acquit(&self, request: u64) {
        lock(&self.0).remove(&request);
    }

    /// A job's end is known a moment after its server's, so the last death has `doubt` to be excused.
    pub async fn is_guilty(&self, request: u64, doubt: Duration) -> bool {
        let Some((deaths, at)) = lock(&self.0).get(&request).cloned() else { return false };
        let are_enough = || deaths.iter().filter(|it| !it.is_cancelled()).count() >= DEATHS;
        if let Some(last) = deaths.last().filter(|_| are_enough() && at.elapsed() < doubt) {
            let _ = tokio::time::timeout_at((at + doubt).into(), last.cancelled()).await;
        }
        are_enough() && at.elapsed() <= MEMORY
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_death_after_another_counts_as_the_second() {
        let (poison, together) = (Poison::default(), Instant::now() - Duration::from_secs(1));
        let is_guilty = |request| poison.is_guilty(request, Duration::ZERO);
        (0..8).for_each(|_| poison.note_death(1, together, CancellationToken::new()));
        assert!(!is_guilty(1).await);
        poison.note_death(1, Instant::now(), CancellationToken::new());
        assert!(is_guilty(1).await && !is_guilty(2).await);
    }

    #[tokio::test]
    async fn a_death_that_is_excused_in_time_does_not_count() {
        let (poison, excuse) = (Poison::default(), CancellationToken::new());
        poison.note_death(1, Instant::now(), CancellationToken::new());
        poison.note_death(1, Instant::now(), excuse.clone());
        let (is_guilty, ()) = tokio::join!(poison.is_guilty(1, MEMORY), async { excuse.cancel() });
        assert!(!is_guilty);
    }
}
