//! Sending a state change to every replica, so that those which serve never differ.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use futures_util::future::join_all;
use hyper::{Response, StatusCode};
use serde_json::Value;
use tokio_util::sync::CancellationToken;
use tracing::debug;

use crate::answer::{self, Answer, names_dead_engine, summary};
use crate::fleet::Fleet;
use crate::fleet::replica::{Notice, Replica};
use crate::journal::Journal;
use crate::journal::change::{Change, Effect};
use crate::journal::files::Source;
use crate::request::Call;
use crate::state::SharedState;
use crate::state::transfer;
use crate::sync::lock;
use crate::transport::Slot;
use crate::upstream::Failure;

type Reply = (Arc<Replica>, Response<Bytes>);

#[derive(Default)]
struct Replies {
    done: Vec<Reply>,
    refused: Vec<Reply>,
    lost: Vec<(Arc<Replica>, String)>,
}

pub async fn apply(state: Arc<SharedState>, call: Call, effect: Effect, slot: Arc<Slot>) -> Answer {
    // A task of its own, so that a client's hang-up cannot leave the change half made.
    let change = tokio::spawn(async move {
        let change = Change::read(effect, call).await;
        let answer = slot.cut.run_until_cancelled(carry_out(&state, change)).await;
        answer.unwrap_or_else(answer::no_replica)
    });
    change.await.unwrap_or_else(|error| {
        answer::error(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string())
    })
}

async fn carry_out(state: &SharedState, mut change: Change) -> Answer {
    let fleet = &state.fleet;
    if matches!(&*change.call.path(), "/abort_requests" | "/pause" | "/sleep") {
        fleet.flush().await;
    }
    // `/abort_requests` must be able to overtake a `/pause` that waits for those requests.
    if change.effect == Effect::Passing {
        let replicas = fleet.serving();
        let calls = vec![change.call.clone(); replicas.len()];
        return conclude(fleet, &change, broadcast(fleet, &change, replicas, calls).await);
    }
    let mut journal = state.turn(change.effect).await;
    if let Err(reason) = share_files(state, &journal, &mut change).await {
        return answer::error(StatusCode::BAD_GATEWAY, &format!("{reason}; nothing was changed"));
    }
    if change.effect != Effect::ResetCache {
        for behind in fleet.serving().iter().filter(|replica| replica.is_changing.load(SeqCst)) {
            fleet.remove_stale(behind, "it has hung through two changes of the others".into());
        }
    }
    let replicas = fleet.serving();
    let calls = match transfer::calls(&journal, &change, &replicas).await {
        Ok(calls) => calls,
        Err(refusal) => return *refusal,
    };
    let mut replies = broadcast(fleet, &change, replicas.clone(), calls).await;
    if replies.done.is_empty() {
        return conclude(fleet, &change, replies);
    }
    if !replies.refused.is_empty() && is_new_adapter(&journal, &change) {
        // An adapter that only some can load would fail at random, and fail every admission.
        let unloading = change.unloading();
        let undo = async |replica: &Arc<Replica>| {
            let is_in = |replies: &[Reply]| replies.iter().any(|(it, _)| Arc::ptr_eq(it, replica));
            let is_without = is_in(&replies.refused)
                || (is_in(&replies.done) && is_success(&replica.fetch(&unloading).await));
            if !is_without {
                fleet.remove_stale(replica, "it may have an adapter that others refused".into());
            }
        };
        let undone: Vec<_> = replicas.iter().map(undo).collect();
        join_all(undone).await;
        let refusal = disagreement(&replies.refused, "the others have unloaded the adapter again");
        replies.done.clear();
        conclude(fleet, &change, replies);
        return refusal;
    }
    let mut answer = None;
    if let Some(source) = change.source.as_ref().filter(|_| replicas.len() > 1)
        && source.has_changed(&*state.files).await
    {
        let reason = format!("{} changed while the replicas read it", source.name());
        replies.done.drain(1..).for_each(|(other, _)| fleet.remove_stale(&other, reason.clone()));
        let message = format!("{reason}, so only one serves on; repeat the call");
        answer = Some(answer::error(StatusCode::CONFLICT, &message));
    }
    if change.call.path() == transfer::INIT {
        let members = replicas.iter().filter(|_| transfer::rank_offset(&change).is_some());
        journal.transfer_group = members.map(|replica| replica.serial).collect();
    }
    let concluded = conclude(fleet, &change, replies);
    for suspended in fleet.resumable() {
        // One that was suspended during the change has been sent it.
        if !replicas.iter().any(|replica| replica.serial == suspended.serial) {
            lock(&suspended.missed).add(&change, is_new_adapter(&journal, &change));
        }
    }
    journal.record(change);
    fleet.release_held();
    answer.unwrap_or(concluded)
}

/// Has every node see the files that the call reads, and notes how they are.
async fn share_files(
    state: &SharedState,
    journal: &Journal,
    change: &mut Change,
) -> Result<(), String> {
    let given = change.body.clone();
    // A reload without a path reads that of the last one. Naming it lets it be shared and repeated.
    if let (Effect::Reload, None, Some(kept)) =
        (change.effect, change.path().map(drop), &journal.weights.path)
    {
        change.set_weights_path(kept);
    }
    let path = change.path().and_then(|path| path.as_str().map(String::from));
    if path.is_none() && change.effect != Effect::Reload {
        return Ok(());
    }
    let source = change.source.insert(Source::now(&*state.files, path).await);
    let shared = state.files.share(source.path.as_deref()).await?;
    if let Some((path, shared)) = change.path().zip(shared) {
        *path = shared.into();
    }
    if let Some(body) = change.body.as_ref().filter(|_| change.body != given) {
        change.call = change.call.with_body(body.to_string());
    }
    Ok(())
}

fn is_new_adapter(journal: &Journal, change: &Change) -> bool {
    change.effect == Effect::LoadAdapter
        && change.adapter().is_some_and(|name| !journal.has_adapter(&name))
}

/// Sends each replica its call. During a change of weights, it gets no requests until it is done.
async fn broadcast(
    fleet: &Arc<Fleet>,
    change: &Change,
    replicas: Vec<Arc<Replica>>,
    calls: Vec<Call>,
) -> Replies {
    if change.effect.changes_weights() {
        replicas.iter().for_each(|replica| replica.is_changing.store(true, SeqCst));
    }
    if change.effect != Effect::Passing {
        replicas.iter().for_each(|replica| lock(&replica.missed).note_sent(&change.call));
    }
    let one_is_done = CancellationToken::new();
    let asked: Vec<_> = (replicas.iter().zip(calls))
        .map(|(replica, call)| ask(fleet, change.effect, replica, call, &one_is_done))
        .collect();
    let (results, mut replies) = (join_all(asked).await, Replies::default());
    for (replica, result) in replicas.into_iter().zip(results) {
        if matches!(result, Some(Ok(_) | Err(Failure::Connect(_)))) {
            lock(&replica.missed).note_answered(&change.call.path());
        }
        match result {
            None => {}
            Some(Ok(reply)) if reply.status().is_success() => replies.done.push((replica, reply)),
            Some(Ok(reply))
                if reply.status().is_server_error() && names_dead_engine(reply.body()) =>
            {
                replies.lost.push((replica, summary(&reply)));
            }
            Some(Ok(reply)) => replies.refused.push((replica, reply)),
            Some(Err(failure)) => replies.lost.push((replica, failure.to_string())),
        }
    }
    let (done, refused, lost) = (replies.done.len(), replies.refused.len(), replies.lost.len());
    debug!(effect = ?change.effect, done, refused, lost, "sent a state change to the replicas");
    replies
}

/// Returns `None` if the replica makes no progress and is left to catch up by itself.
async fn ask(
    fleet: &Arc<Fleet>,
    effect: Effect,
    replica: &Arc<Replica>,
    call: Call,
    one_is_done: &CancellationToken,
) -> Option<Result<Response<Bytes>, Failure>> {
    let (path, asked, woken) = (call.path().into_owned(), replica.clone(), fleet.clone());
    let mut exchange = tokio::spawn(async move {
        // Counted as work, so that the watch finds an engine that hangs with nothing else to do.
        let is_brief = matches!(effect, Effect::LoadAdapter | Effect::UnloadAdapter);
        is_brief.then(|| asked.enter());
        let result = asked.fetch(&call).await;
        is_brief.then(|| asked.leave());
        if effect.changes_weights() && is_success(&result) {
            asked.is_changing.store(false, SeqCst);
        }
        woken.dispatch();
        result
    });
    // A sleep or a pause holds only once all have made it, and a transfer needs every rank.
    let may_lag = matches!(
        effect,
        Effect::LoadAdapter
            | Effect::UnloadAdapter
            | Effect::Reload
            | Effect::ResetCache
            | Effect::Passing
    );
    let lags = async {
        one_is_done.cancelled().await;
        let _ = replica.suspect.subscribe().wait_for(|suspect| *suspect).await;
    };
    tokio::select! {
        biased;
        result = &mut exchange => {
            let result = result.unwrap_or(Err(Failure::Removed));
            is_success(&result).then(|| one_is_done.cancel());
            return Some(result);
        }
        () = lags, if may_lag => {}
    }
    debug!(replica = replica.number, ?effect, "a state change goes on without a suspect");
    (replica.server.tell)(Notice::Behind(path.clone()));
    let (fleet, replica) = (fleet.clone(), replica.clone());
    tokio::spawn(async move {
        if exchange.await.is_ok_and(|result| is_success(&result)) {
            lock(&replica.missed).note_answered(&path);
        } else {
            fleet.remove_stale(&replica, format!("it missed a call to {path}"));
        }
    });
    None
}

fn is_success(result: &Result<Response<Bytes>, Failure>) -> bool {
    result.as_ref().is_ok_and(|reply| reply.status().is_success())
}

/// Takes out the replicas that now differ from the others, and returns the caller's answer.
fn conclude(fleet: &Arc<Fleet>, change: &Change, replies: Replies) -> Answer {
    let Replies { mut done, mut refused, lost } = replies;
    let (path, changes_weights) = (change.call.path(), change.effect.changes_weights());
    // One that gave no answer may have made the change or not.
    for (replica, reason) in lost.iter().filter(|_| changes_weights || !done.is_empty()) {
        fleet.remove_stale(replica, format!("it missed a call to {path}: {reason}"));
    }
    for (replica, reply) in refused.iter().filter(|_| changes_weights) {
        match done.is_empty() {
            true => replica.is_changing.store(false, SeqCst),
            false => {
                fleet.remove_stale(replica, format!("it answered {path} with {}", summary(reply)))
            }
        }
    }
    fleet.dispatch();
    if done.is_empty() {
        return refused.pop().map_or_else(answer::no_replica, |(_, reply)| answer::whole(reply));
    }
    if !refused.is_empty() {
        return disagreement(
            &refused,
            match changes_weights {
                true => "the others carried it out, and only they serve on",
                false => "the others carried it out, so repeat or undo it",
            },
        );
    }
    // A cache reset that found blocks in use says so with a 200, and the caller must hear of it.
    let unsuccessful = done.iter().position(|(_, reply)| {
        serde_json::from_slice::<Value>(reply.body()).is_ok_and(|reply| reply["success"] == false)
    });
    answer::whole(done.swap_remove(unsuccessful.unwrap_or(0)).1)
}

fn disagreement(refused: &[Reply], outcome: &str) -> Answer {
    let refusals: Vec<_> = refused
        .iter()
        .map(|(replica, reply)| format!("replica {} answered {}", replica.number, summary(reply)))
        .collect();
    answer::error(StatusCode::BAD_GATEWAY, &format!("{}; {outcome}", refusals.join("; ")))
}
