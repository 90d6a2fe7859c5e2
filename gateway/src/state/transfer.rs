//! A trainer's group for weights, in which the replicas stand one after the other as one server.

use std::sync::Arc;

use futures_util::future::try_join_all;
use hyper::{Method, StatusCode};
use serde_json::{Value, json};

use crate::answer::{self, Answer};
use crate::fleet::replica::Replica;
use crate::journal::Journal;
use crate::journal::change::{Change, Effect};
use crate::request::Call;
use crate::state::SharedState;

pub const INIT: &str = "/init_weight_transfer_engine";
const WORLD_SIZE: &str = "/get_world_size";

/// Without data parallel, the size is that of one instance, which any replica can give.
pub fn asks_world_size(call: &Call) -> bool {
    let is_false = |value: &str| {
        ["false", "0", "no", "off", "f", "n"].iter().any(|no| value.eq_ignore_ascii_case(no))
    };
    call.method == Method::GET
        && call.path() == WORLD_SIZE
        && !call.query().split('&').filter_map(|it| it.strip_prefix("include_dp=")).any(is_false)
}

pub async fn world_size(state: &SharedState, call: &Call) -> Answer {
    // A server without the route says so at once, with no wait for the others.
    if let Err(refusal) = sizes(&state.fleet.serving(), call).await {
        return *refusal;
    }
    let _journal = state.turn(Effect::Weights).await;
    match sizes(&state.fleet.serving(), call).await {
        Ok(sizes) if sizes.is_empty() => answer::no_replica(),
        Ok(sizes) => {
            let sum = json!({"world_size": sizes.iter().sum::<u64>()});
            answer::new(StatusCode::OK, "application/json", sum.to_string())
        }
        Err(refusal) => *refusal,
    }
}

async fn sizes(replicas: &[Arc<Replica>], like: &Call) -> Result<Vec<u64>, Box<Answer>> {
    let question = &like.redirected(Method::GET, WORLD_SIZE, "");
    let size = async |replica: &Arc<Replica>| {
        let reply = replica.fetch(question).await.map_err(|failure| {
            let message = format!("replica {} failed ({failure}); try again", replica.number);
            answer::error(StatusCode::SERVICE_UNAVAILABLE, &message)
        })?;
        let body = serde_json::from_slice(reply.body()).unwrap_or(Value::Null);
        body["world_size"].as_u64().ok_or_else(|| Box::new(answer::whole(reply)))
    };
    let asked: Vec<_> = replicas.iter().map(size).collect();
    try_join_all(asked).await
}

/// The call for each replica, which differs only where it starts a group of ranks.
pub async fn calls(
    journal: &Journal,
    change: &Change,
    replicas: &[Arc<Replica>],
) -> Result<Vec<Call>, Box<Answer>> {
    let conflict = |message: &str| Err(Box::new(answer::error(StatusCode::CONFLICT, message)));
    let is_serving = |serial: &u32| replicas.iter().any(|replica| replica.serial == *serial);
    let path = change.call.path();
    // The other ranks would wait for ever for a member that has ended.
    if path != INIT
        && change.effect == Effect::Weights
        && path.contains("update")
        && !journal.transfer_group.iter().all(is_serving)
    {
        return conflict(&format!(
            "a replica of the trainer's group has ended; ask {WORLD_SIZE} and call {INIT} again"
        ));
    }
    let Some((body, mut offset)) = change.body.as_ref().zip(rank_offset(change)) else {
        return Ok(vec![change.call.clone(); replicas.len()]);
    };
    let sizes = sizes(replicas, &change.call).await?;
    let needed = offset.saturating_add(sizes.iter().sum());
    if let Some(given) = body["init_info"]["world_size"].as_u64().filter(|given| *given < needed) {
        return conflict(&format!(
            "world_size is {given}, but the replicas take the ranks up to {needed}; add what {WORLD_SIZE} answers to rank_offset"
        ));
    }
    let with_offset = |size: u64| {
        let mut body = body.clone();
        body["init_info"]["rank_offset"] = offset.into();
        offset = offset.saturating_add(size);
        change.call.with_body(body.to_string())
    };
    Ok(sizes.into_iter().map(with_offset).collect())
}

pub fn rank_offset(change: &Change) -> Option<u64> {
    change.body.as_ref()?["init_info"]["rank_offset"]
        .as_u64()
        .filter(|_| change.call.path() == INIT)
}
