//! Sending a request to one replica, and to another if that one fails before it has answered.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::http::response::Parts;
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use memchr::memmem;
use tracing::debug;

use crate::answer::{self, Answer, names_dead_engine};
use crate::fleet::replica::Replica;
use crate::fleet::{Assignment, Needs};
use crate::proxy::relay::Relay;
use crate::proxy::{Proxy, poison, standby};
use crate::request::{Call, Kind, strip_hop_headers};
use crate::routing::scan::Hints;
use crate::routing::stored::{IdWatch, id_in_path};
use crate::transport::Slot;
use crate::upstream::Failure;
use crate::upstream::link::Link;

/// The replicas of a lost node are removed one after the other, and a request may move between two.
/// So one that is removed this soon after a request was sent did not die of that request.
const ALREADY_LOST: Duration = Duration::from_millis(200);
/// The supervisor may need this long to learn that a dead server's job was taken from it.
const EXCUSE_TIME: Duration = Duration::from_secs(8);

/// The client's side of a WebSocket that it has asked for.
pub struct Upgrade {
    pub client: OnUpgrade,
    pub slot: Arc<Slot>,
}

enum Start {
    /// vLLM sends a stream's headers long before its first token, so they do not count as an
    /// answer: `first` is the first piece of the body, or `None` if it is empty.
    Body {
        head: Parts,
        first: Option<Bytes>,
        rest: Incoming,
        link: Link,
    },
    Upgraded(Parts, Upgraded),
}

/// What one attempt says of its replica.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Answered,
    /// With a status of 500 or more, which may be the request's fault or the replica's.
    Error(u16),
    Died,
    /// It had died before the request was sent.
    WasDead,
    /// It does not have the stored response that the request names.
    Unknown,
}

/// One request's attempts.
struct Attempts<'a> {
    proxy: &'a Proxy,
    call: &'a Call,
    needs: Needs,
    /// Only computed for a stream, or while some request is suspected of killing servers.
    hash: Option<u64>,
    errors: Vec<(Arc<Replica>, u16)>,
}

pub async fn forward(proxy: &Proxy, call: &Call, hints: Hints, upgrade: Option<Upgrade>) -> Answer {
    let path = &*call.path();
    let creates_response = path == "/v1/responses";
    let stored_id = (id_in_path(path).map(str::as_bytes))
        .or(hints.previous_response.as_deref().filter(|_| creates_response));
    let (kind, owner) =
        (Kind::of(&call.method, path), stored_id.and_then(|id| proxy.owners.get(id)));
    let waits_for_start = kind != Kind::Monitoring;
    let needs = Needs { kind, prefix: hints.prefix, owner, tried: Vec::new(), waits_for_start };
    let mut attempts = Attempts { proxy, call, needs, hash: None, errors: Vec::new() };
    let (ticket, mut last_answer) = (proxy.fleet.ticket(), None);
    // A request leaves a suspect only once, or one that is slow everywhere would move for ever.
    let mut may_move = owner.is_none();
    while attempts.errors.len() < proxy.limits.attempts.max(1) {
        if kind == Kind::Work && !proxy.poison.is_empty() && Box::pin(attempts.is_poison()).await {
            debug!(request = ticket, "refused a request under which servers have died");
            return poison::refusal();
        }
        let assignment =
            proxy.fleet.assign(ticket, &attempts.needs, proxy.limits.outage_time).await;
        let Some(mut assignment) = assignment else {
            if waits_for_start && proxy.fleet.is_on_standby() && attempts.errors.is_empty() {
                return standby::not_in_time();
            }
            break;
        };
        let (replica, sent_at) = (assignment.replica.clone(), Instant::now());
        let recall = if may_move { replica.next_recall() } else { replica.gone.clone() };
        let begun = recall.run_until_cancelled(pin!(begin(&replica, call))).await;
        if begun.is_none() && !replica.gone.is_cancelled() {
            debug!(request = ticket, replica = replica.number, "moving a request off a suspect");
            may_move = false;
            continue;
        }
        let outcome = match begun.unwrap_or(Err(Failure::Removed)) {
            Ok(Start::Upgraded(head, server)) => {
                let Some(upgrade) = upgrade else {
                    return answer::error(
                        StatusCode::BAD_GATEWAY,
                        "the replica switched protocols unasked",
                    );
                };
                tokio::spawn(join(upgrade, server, assignment));
                return Response::from_parts(head, answer::content(""));
            }
            Ok(Start::Body { mut head, first, rest, link }) => {
                let (status, events) = (head.status, is_event_stream(&head));
                let outcome = match judge(kind, status, events, first.as_deref().unwrap_or(b"")) {
                    _ if status == StatusCode::NOT_FOUND
                        && stored_id.is_some()
                        && owner.is_none() =>
                    {
                        Outcome::Unknown
                    }
                    outcome => outcome,
                };
                if outcome == Outcome::Answered {
                    attempts.answered(&replica, status);
                } else {
                    // The failure is noted before the place is freed, so that the queue avoids it.
                    attempts.failed(&replica, outcome, sent_at);
                    // The answer is kept in case no better one comes, but no longer counts as load.
                    assignment.leave();
                }
                strip_hop_headers(&mut head.headers);
                let mut relay = Relay::new(first, rest, link, assignment, events);
                match (outcome, kind, attempts.hash) {
                    // A stream can still kill its server after its first token.
                    (Outcome::Answered, Kind::Work, _) if events => {
                        let hash = Box::pin(attempts.hash()).await;
                        relay.watch_death(proxy.poison.clone(), hash, sent_at);
                    }
                    (Outcome::Answered, _, Some(hash)) => proxy.poison.acquit(hash),
                    _ => {}
                }
                if creates_response && status.is_success() {
                    relay.watch_id(|serial| IdWatch::new(proxy.owners.clone(), serial));
                }
                let answer = Response::from_parts(head, relay.boxed_unsync());
                if outcome == Outcome::Answered {
                    return answer;
                }
                last_answer = Some(Box::new(answer));
                outcome
            }
            // The server is sound, and any other would answer the same.
            Err(Failure::Exchange(error)) if error.is_parse_too_large() => {
                return answer::error(StatusCode::BAD_GATEWAY, "the answer's headers are too long");
            }
            Err(failure) => {
                let outcome = match failure {
                    Failure::Connect(_) => Outcome::WasDead,
                    Failure::Removed if sent_at.elapsed() < ALREADY_LOST => Outcome::WasDead,
                    _ => Outcome::Died,
                };
                attempts.failed(&replica, outcome, sent_at);
                debug!(request = ticket, replica = replica.number, %failure, "got no answer");
                let message = format!(
                    "replica {} failed ({failure}), and no other answered; try again",
                    replica.number
                );
                last_answer =
                    Some(Box::new(answer::error(StatusCode::SERVICE_UNAVAILABLE, &message)));
                outcome
            }
        };
        debug!(request = ticket, replica = replica.number, ?outcome, "an attempt has failed");
        if outcome == Outcome::Died && kind == Kind::Work && sent_at < replica.note_death() {
            let hash = Box::pin(attempts.hash()).await;
            proxy.poison.note_death(hash, sent_at, replica.excused.clone());
        }
    }
    debug!(request = ticket, "no further replica can take a request");
    last_answer.map_or_else(answer::no_replica, |answer| *answer)
}

impl Attempts<'_> {
    async fn hash(&mut self) -> u64 {
        match self.hash {
            Some(hash) => hash,
            None => *self.hash.insert(poison::hash(self.call).await),
        }
    }

    async fn is_poison(&mut self) -> bool {
        let doubt = if self.proxy.standby.get().is_some() { EXCUSE_TIME } else { Duration::ZERO };
        self.proxy.poison.is_guilty(self.hash().await, doubt).await
    }

    fn answered(&self, replica: &Replica, status: StatusCode) {
        if self.needs.kind != Kind::Work || !status.is_success() {
            return;
        }
        replica.note_success();
        replica.note_progress();
        // Only now is it sure that their errors were not the request's fault.
        for (other, status) in &self.errors {
            if other.blame(*status).is_some_and(|time| time >= self.proxy.limits.failing_time) {
                let reason = format!("it answers {status} to requests that other replicas serve");
                self.proxy.fleet.remove_stale(other, reason);
            }
        }
    }

    fn failed(&mut self, replica: &Arc<Replica>, outcome: Outcome, sent_at: Instant) {
        self.needs.tried.push(replica.admission);
        // An answer from a live server is as good as one that a later start would give.
        self.needs.waits_for_start &= matches!(outcome, Outcome::Died | Outcome::WasDead);
        match outcome {
            Outcome::Answered | Outcome::Unknown => {}
            Outcome::Error(status) => {
                if self.needs.kind == Kind::Work {
                    replica.note_error();
                }
                self.errors.push((replica.clone(), status));
            }
            Outcome::Died | Outcome::WasDead => {
                let is_cause = sent_at < replica.note_death() && outcome == Outcome::Died;
                // For a request to an engine, `Poison` counts deaths, also across a client's tries.
                if is_cause && self.needs.kind == Kind::Light {
                    self.errors.push((replica.clone(), StatusCode::BAD_GATEWAY.as_u16()));
                }
            }
        }
    }
}

/// A stream has had its 200 by the time its engine fails, so there the error is the first event.
fn judge(kind: Kind, status: StatusCode, is_event_stream: bool, start: &[u8]) -> Outcome {
    let is_error_event = is_event_stream && start.starts_with(answer::ERROR_EVENT);
    let is_own_fault = || {
        [&b"\"code\":5"[..], b"\"code\": 5"].iter().any(|code| memmem::find(start, code).is_some())
    };
    match status {
        StatusCode::SERVICE_UNAVAILABLE if kind == Kind::Monitoring => Outcome::WasDead,
        _ if !status.is_server_error() && !is_error_event => Outcome::Answered,
        _ if names_dead_engine(start) => Outcome::Died,
        StatusCode::NOT_IMPLEMENTED => Outcome::Answered,
        _ if status.is_server_error() => Outcome::Error(status.as_u16()),
        _ if is_own_fault() => Outcome::Error(StatusCode::INTERNAL_SERVER_ERROR.as_u16()),
        _ => Outcome::Answered,
    }
}

async fn begin(replica: &Replica, call: &Call) -> Result<Start, Failure> {
    let (mut response, link) = replica.send(call).await?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let server = hyper::upgrade::on(&mut response).await?;
        return Ok(Start::Upgraded(response.into_parts().0, server));
    }
    let (head, mut rest) = response.into_parts();
    let first = rest.frame().await.transpose()?.and_then(|frame| frame.into_data().ok());
    Ok(Start::Body { head, first, rest, link })
}

fn is_event_stream(head: &Parts) -> bool {
    head.headers
        .get(CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}

/// Carries a WebSocket until either side, the replica or the gateway ends.
async fn join(upgrade: Upgrade, server: Upgraded, assignment: Assignment) {
    let carry = async {
        if let Ok(client) = upgrade.client.await {
            let (mut client, mut server) = (TokioIo::new(client), TokioIo::new(server));
            let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
        }
    };
    tokio::select! {
        () = carry => {}
        () = assignment.replica.gone.cancelled() => {}
        () = upgrade.slot.cut.cancelled() => {}
    }
}
