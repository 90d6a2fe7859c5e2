//! Watching a serving group for the failures that do not end its processes.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use tokio::time::{MissedTickBehavior, interval, timeout};
use tracing::debug;

use crate::monitor::Load;
use crate::monitor::probe::{self, Engine, Rest, Target, Test};
use crate::monitor::stall::{Condition, Watch};

pub use crate::monitor::stall::Stall;

#[derive(Clone, Debug, PartialEq)]
pub enum Observation {
    Counters(Vec<probe::Counters>),
    Suspect,
    Recovered,
    /// It was put to sleep or paused, or no longer is.
    Sleeping(bool),
}

enum Event {
    Sampled(Option<Result<Vec<Engine>, probe::Error>>),
    Resting(Rest, Option<bool>),
    Probed { rank: Option<u32>, answered: bool },
}

/// Returns the reason once the server has had work but made no token for `limit`, or has not
/// answered for that long. A busy, idle, sleeping or paused server is left alone.
///
/// `load` is what a gateway knows of its requests. A test request is sent only to a rank that has
/// work and shows no progress.
pub async fn until_stalled(
    target: Target,
    test: Test,
    limit: Duration,
    load: impl Fn() -> Load + Send,
    mut report: impl FnMut(Observation) + Send,
) -> Stall {
    let target = &target;
    let mut watch = Watch::new(limit);
    let mut ticks = interval(watch.period());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let patience = watch.suspect_after();
    let mut pending: FuturesUnordered<BoxFuture<'_, Event>> = FuturesUnordered::new();
    let (mut sampling, mut sleeping, mut suspect) = (false, false, false);
    // `None` while the server is being asked whether it rests.
    let mut rest = Some(Rest::default());
    loop {
        tokio::select! {
            _ = ticks.tick() => {
                watch.tick();
                if !std::mem::replace(&mut sampling, true) {
                    pending.push(Box::pin(sample(target, limit)));
                }
            }
            Some(event) = pending.next() => match event {
                Event::Sampled(sample) => {
                    sampling = false;
                    match sample {
                        Some(Ok(engines)) => {
                            watch.sampled(&engines, load());
                            let counters = engines.iter().map(|engine| engine.counters);
                            report(Observation::Counters(counters.collect()));
                        }
                        Some(Err(probe::Error::NotListening(_))) | None => {}
                        Some(Err(_)) => watch.sampled(&[], load()),
                    }
                    if let Some(rest) = rest.take() {
                        pending.push(Box::pin(ask_if_resting(rest, target, patience)));
                    }
                }
                Event::Resting(asked, answer) => {
                    rest = Some(asked);
                    if answer == Some(!sleeping) {
                        sleeping = !sleeping;
                        report(Observation::Sleeping(sleeping));
                    }
                    if sleeping {
                        watch.resting();
                    } else {
                        // Only now, because a request can crash a sleeping vLLM.
                        for rank in watch.awake() {
                            pending.push(Box::pin(ask_if_working(target, test, rank)));
                        }
                    }
                }
                Event::Probed { rank, answered } => watch.probed(rank, answered),
            }
        }
        match watch.condition() {
            Condition::Stalled(stall) => {
                debug!(server = ?target.upstream, stall.rank, stall.reason, "a server has stalled");
                return stall;
            }
            condition if (condition == Condition::Suspect) != suspect => {
                suspect = !suspect;
                debug!(server = ?target.upstream, suspect, "a server's progress has changed");
                report(if suspect { Observation::Suspect } else { Observation::Recovered });
            }
            _ => {}
        }
    }
}

async fn sample(target: &Target, patience: Duration) -> Event {
    Event::Sampled(timeout(patience, target.engines()).await.ok())
}

async fn ask_if_resting(mut rest: Rest, target: &Target, patience: Duration) -> Event {
    let answer = timeout(patience, rest.ask(target)).await.ok().flatten();
    Event::Resting(rest, answer)
}

async fn ask_if_working(target: &Target, test: Test, rank: Option<u32>) -> Event {
    let result = match test {
        Test::Token => async { target.generate(&target.model().await?, rank).await }.await,
        Test::Health => probe::healthy(target).await,
    };
    let answered = matches!(result, Ok(()) | Err(probe::Error::Unverifiable(_)));
    debug!(server = ?target.upstream, rank, answered, "sent a test request to a quiet server");
    Event::Probed { rank, answered }
}
