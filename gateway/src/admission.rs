//! Bringing a started server to the state of the others, before it gets a request.

use std::sync::Arc;

use crate::Error;
use crate::answer::summary;
use crate::journal::Journal;
use crate::replica::{Notice, Replica};
use crate::service::Service;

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
        if service.fleet.serving().is_empty() {
            return Err(Error::Changed { what });
        }
        // A trainer writes its files first and asks for the reload afterwards.
        service.fleet.hold(replica);
        drop(journal);
        if !std::mem::replace(&mut has_told, true) {
            (replica.server.tell)(Notice::Held(what));
        }
        service.fleet.until_released(replica.number).await;
    }
}

async fn replay(service: &Service, journal: &Journal, replica: &Replica) -> Result<(), Error> {
    let calls = journal.calls()?;
    for call in &calls {
        let reason = match replica.fetch(call).await {
            Ok(reply) if reply.status().is_success() => continue,
            Ok(reply) => format!("it answered {}", summary(&reply)),
            Err(_) if replica.gone.is_set() => return Err(Error::Removed),
            Err(failure) => failure.to_string(),
        };
        return Err(Error::Replay { call: call.path().into(), reason });
    }
    let Some(first) = calls.first() else { return Ok(()) };
    journal.changed_source(&*service.files).await.map_or(Ok(()), |what| {
        Err(Error::Replay {
            call: first.path().into(),
            reason: format!("{what} changed meanwhile"),
        })
    })
}
