//! Sending a state change to every replica, now and when one is admitted later.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use hyper::{Response, StatusCode};
use serde_json::{Value, json};

use crate::Error;
use crate::answer::{self, Answer, names_dead_engine, summary};
use crate::connection::Seat;
use crate::journal::{Effect, Journal, adapter_name};
use crate::replica::Replica;
use crate::request::Call;
use crate::service::Service;
use crate::upload::Upload;

type Reply = (Arc<Replica>, Response<Bytes>);

pub async fn apply(service: Arc<Service>, call: Call, effect: Effect, seat: Arc<Seat>) -> Answer {
    // A task of its own, so that a client's hang-up cannot leave the change half made.
    let change = tokio::spawn(async move {
        let answer = seat.cut.unless_set(broadcast(&service, &call, effect)).await;
        answer.unwrap_or_else(answer::no_replica)
    });
    change.await.unwrap_or_else(|error| {
        answer::error(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string())
    })
}

async fn broadcast(service: &Service, call: &Call, effect: Effect) -> Answer {
    // `/abort_requests` must be able to overtake a `/pause` that waits for those requests.
    let mut journal = match effect {
        Effect::Passing => None,
        _ => Some(service.journal.lock().await),
    };
    let replicas = service.fleet.serving();
    let results = join_all(replicas.iter().map(|replica| replica.fetch(call))).await;
    let (mut done, mut refused, mut lost) = (Vec::new(), Vec::new(), Vec::new());
    for (replica, result) in replicas.into_iter().zip(results) {
        match result {
            Ok(reply) if reply.status().is_success() => done.push((replica, reply)),
            Ok(reply) if reply.status().is_server_error() && names_dead_engine(reply.body()) => {
                lost.push((replica, summary(&reply)));
            }
            Ok(reply) => refused.push((replica, reply)),
            Err(failure) => lost.push((replica, failure.to_string())),
        }
    }
    if done.is_empty() {
        return refused.pop().map_or_else(answer::no_replica, |(_, reply)| answer::whole(reply));
    }
    let body = call.body.small_copy().await;
    if let Some(journal) = &mut journal {
        if !refused.is_empty() && undo_new_adapter(journal, call, body.as_ref(), &done).await {
            return disagreement(&refused, "the others have unloaded the adapter again");
        }
        journal.record(effect, call, body);
    }
    for (replica, reason) in lost {
        service
            .fleet
            .remove_stale(&replica, format!("it missed a call to {}: {reason}", call.path()));
    }
    if !refused.is_empty() {
        return disagreement(&refused, "the others carried it out, so repeat or undo it");
    }
    // A cache reset that found blocks in use says so with a 200, and the caller must hear of it.
    let unsuccessful = done.iter().position(|(_, reply)| {
        serde_json::from_slice::<Value>(reply.body()).is_ok_and(|reply| reply["success"] == false)
    });
    answer::whole(done.swap_remove(unsuccessful.unwrap_or(0)).1)
}

/// An adapter on a path that only some nodes see would fail at random, and fail every admission.
async fn undo_new_adapter(
    journal: &Journal,
    load: &Call,
    body: Option<&Bytes>,
    done: &[Reply],
) -> bool {
    let body = body.and_then(|body| serde_json::from_slice(body).ok()).unwrap_or(Value::Null);
    let name = adapter_name(&body).filter(|name| !journal.has_adapter(name));
    let Some(name) = name.filter(|_| load.path() == "/v1/load_lora_adapter") else {
        return false;
    };
    let body = Upload::Memory(json!({"lora_name": name}).to_string().into());
    let unload = load.redirected("/v1/unload_lora_adapter", body);
    join_all(done.iter().map(|(replica, _)| replica.fetch(&unload))).await;
    true
}

fn disagreement(refused: &[Reply], outcome: &str) -> Answer {
    let refusals: Vec<_> = refused
        .iter()
        .map(|(replica, reply)| format!("replica {} answered {}", replica.number, summary(reply)))
        .collect();
    answer::error(StatusCode::BAD_GATEWAY, &format!("{}; {outcome}", refusals.join("; ")))
}

pub async fn replay(journal: &Journal, replica: &Replica) -> Result<(), Error> {
    for call in journal.calls()? {
        let reason = match replica.fetch(call).await {
            Ok(reply) if reply.status().is_success() => continue,
            Ok(reply) => format!("it answered {}", summary(&reply)),
            Err(_) if replica.gone.is_set() => return Err(Error::Removed),
            Err(failure) => failure.to_string(),
        };
        return Err(Error::Replay { call: call.path().into(), reason });
    }
    Ok(())
}
