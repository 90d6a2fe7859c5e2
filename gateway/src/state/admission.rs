//! Bringing a started or resumed server to the state of the others, before it gets a request.

use std::sync::Arc;

use tokio::sync::MutexGuard;
use tracing::debug;

use crate::answer::summary;
use crate::error::Error;
use crate::fleet::replica::{Notice, Replica};
use crate::journal::Journal;
use crate::journal::missed::MissedCall;
use crate::request::Call;
use crate::state::SharedState;
use crate::sync::lock;

pub async fn admit(state: &SharedState, replica: &Arc<Replica>) -> Result<(), Error> {
    let (files, mut has_told) = (&*state.files, false);
    loop {
        let mut journal = state.journal.lock().await;
        journal.calls()?;
        // Whatever the first one has loaded is what is served.
        let is_first = !std::mem::replace(&mut journal.has_admitted, true);
        if is_first && journal.weights.version.is_none() {
            // The model was not on disk until this server downloaded it.
            journal.weights.version = files.version(None).await;
        }
        let changed = if is_first { None } else { journal.changed_source(files).await };
        let Some(what) = changed else {
            replay(state, &journal, replica).await?;
            return state.fleet.start_serving(replica);
        };
        hold(state, journal, replica, what, &mut has_told).await?;
    }
}

pub async fn resume(state: &SharedState, replica: &Arc<Replica>) -> Result<(), Error> {
    let mut has_told = false;
    loop {
        let journal = state.journal.lock().await;
        let missed = lock(&replica.missed).calls()?;
        let Some(what) = changed_source(state, &missed).await else {
            for missed in &missed {
                catch_up(state, replica, missed).await?;
            }
            return state.fleet.start_serving(replica);
        };
        hold(state, journal, replica, what, &mut has_told).await?;
    }
}

/// Waits for the next state change, since a trainer writes its files before it asks for the reload.
async fn hold(
    state: &SharedState,
    journal: MutexGuard<'_, Journal>,
    replica: &Replica,
    what: String,
    has_told: &mut bool,
) -> Result<(), Error> {
    if state.fleet.serving().is_empty() {
        return Err(Error::Changed { what });
    }
    debug!(replica = replica.number, files = ?what, "holding a replica, since files have changed");
    state.fleet.hold(replica);
    drop(journal);
    if !std::mem::replace(has_told, true) {
        (replica.server.tell)(Notice::Held(what));
    }
    state.fleet.until_released(replica.number).await;
    Ok(())
}

async fn replay(state: &SharedState, journal: &Journal, replica: &Replica) -> Result<(), Error> {
    let calls = journal.calls()?;
    for call in &calls {
        repeat(replica, call).await?;
    }
    let Some(first) = calls.first() else { return Ok(()) };
    let changed = journal.changed_source(&*state.files).await;
    changed.map_or(Ok(()), |what| Err(failed(first, format!("{what} changed meanwhile"))))
}

async fn catch_up(
    state: &SharedState,
    replica: &Replica,
    missed: &MissedCall,
) -> Result<(), Error> {
    let MissedCall { call, source, .. } = missed;
    if let Some(source) = source {
        // Its node was out of reach when the others were given these files.
        state.files.share(source.path.as_deref()).await.map_err(|why| failed(call, why))?;
    }
    lock(&replica.missed).note_sent(call);
    repeat(replica, call).await?;
    if let Some(what) = changed_source(state, std::slice::from_ref(missed)).await {
        return Err(failed(call, format!("{what} changed meanwhile")));
    }
    lock(&replica.missed).note_made();
    Ok(())
}

async fn changed_source(state: &SharedState, missed: &[MissedCall]) -> Option<String> {
    for missed in missed {
        if let Some(source) = &missed.source
            && source.has_changed(&*state.files).await
        {
            return Some(source.name().into());
        }
    }
    None
}

async fn repeat(replica: &Replica, call: &Call) -> Result<(), Error> {
    debug!(replica = replica.number, route = ?call.path(), "repeating a state change");
    match replica.fetch(call).await {
        Ok(reply) if reply.status().is_success() => Ok(()),
        Ok(reply) => Err(failed(call, format!("it answered {}", summary(&reply)))),
        Err(_) if replica.gone.is_cancelled() => Err(Error::Removed),
        Err(failure) => Err(failed(call, failure.to_string())),
    }
}

fn failed(call: &Call, reason: String) -> Error {
    Error::Replay { call: call.path().into(), reason }
}
