//! Bringing a started or resumed server to the state of the others, before it gets a request.

use std::sync::Arc;

use tokio::sync::MutexGuard;

use crate::answer::summary;
use crate::journal::Journal;
use crate::missed::MissedCall;
use crate::replica::{Notice, Replica};
use crate::request::Call;
use crate::service::Service;
use crate::{Error, lock};

pub async fn admit(service: &Service, replica: &Arc<Replica>) -> Result<(), Error> {
    let (files, mut has_told) = (&*service.files, false);
    loop {
        let mut journal = service.journal.lock().await;
        journal.calls()?;
        // Whatever the first one has loaded is what is served.
        let is_first = !std::mem::replace(&mut journal.has_admitted, true);
        if is_first && journal.weights.version.is_none() {
            // It has downloaded the model itself.
            journal.weights.version = files.version(None).await;
        }
        let changed = if is_first { None } else { journal.changed_source(files).await };
        let Some(what) = changed else {
            replay(service, &journal, replica).await?;
            return service.fleet.start_serving(replica);
        };
        hold(service, journal, replica, what, &mut has_told).await?;
    }
}

pub async fn resume(service: &Service, replica: &Arc<Replica>) -> Result<(), Error> {
    let mut has_told = false;
    loop {
        let journal = service.journal.lock().await;
        let missed = lock(&replica.missed).calls()?;
        let Some(what) = changed_source(service, &missed).await else {
            for missed in &missed {
                catch_up(service, replica, missed).await?;
            }
            return service.fleet.start_serving(replica);
        };
        hold(service, journal, replica, what, &mut has_told).await?;
    }
}

/// Waits for the next state change, since a trainer writes its files before it asks for the reload.
async fn hold(
    service: &Service,
    journal: MutexGuard<'_, Journal>,
    replica: &Replica,
    what: String,
    has_told: &mut bool,
) -> Result<(), Error> {
    if service.fleet.serving().is_empty() {
        return Err(Error::Changed { what });
    }
    service.fleet.hold(replica);
    drop(journal);
    if !std::mem::replace(has_told, true) {
        (replica.server.tell)(Notice::Held(what));
    }
    service.fleet.until_released(replica.number).await;
    Ok(())
}

async fn replay(service: &Service, journal: &Journal, replica: &Replica) -> Result<(), Error> {
    let calls = journal.calls()?;
    for call in &calls {
        repeat(replica, call).await?;
    }
    let Some(first) = calls.first() else { return Ok(()) };
    let changed = journal.changed_source(&*service.files).await;
    changed.map_or(Ok(()), |what| Err(failed(first, format!("{what} changed meanwhile"))))
}

async fn catch_up(service: &Service, replica: &Replica, missed: &MissedCall) -> Result<(), Error> {
    let MissedCall { call, source, .. } = missed;
    if let Some(source) = source {
        // Its node was out of reach when the others were given these files.
        service.files.share(source.path.as_deref()).await.map_err(|why| failed(call, why))?;
    }
    lock(&replica.missed).note_sent(call);
    repeat(replica, call).await?;
    if let Some(what) = changed_source(service, std::slice::from_ref(missed)).await {
        return Err(failed(call, format!("{what} changed meanwhile")));
    }
    lock(&replica.missed).note_made();
    Ok(())
}

async fn changed_source(service: &Service, missed: &[MissedCall]) -> Option<String> {
    for missed in missed {
        if let Some(source) = &missed.source
            && source.has_changed(&*service.files).await
        {
            return Some(source.name().into());
        }
    }
    None
}

async fn repeat(replica: &Replica, call: &Call) -> Result<(), Error> {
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
