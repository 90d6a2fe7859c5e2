//! Sending a request to one replica, and to another if that one fails before it has answered.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::header::CONTENT_TYPE;
use hyper::http::response::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{HeaderMap, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;

use crate::answer::{self, Answer, Content, names_dead_engine};
use crate::connection::Seat;
use crate::fleet::Wish;
use crate::link::{Download, Link};
use crate::relay::Relay;
use crate::replica::{Replica, Visit};
use crate::request::{Call, strip_hop_headers};
use crate::scan::Hints;
use crate::service::Service;
use crate::stored::{IdWatch, id_in_path};
use crate::upstream::Failure;

/// A tunnel to a dead server accepts and then closes. A server that a request crashes takes longer.
const ALREADY_DEAD: Duration = Duration::from_millis(200);

/// The client's side of a WebSocket that it has asked for.
pub struct Upgrade {
    pub client: OnUpgrade,
    pub seat: Arc<Seat>,
}

enum Begun {
    /// vLLM sends a stream's headers long before its first token, so they do not count as an
    /// answer: `first` is the first piece of the body, or `None` if it is empty.
    Body {
        head: Parts,
        first: Option<Bytes>,
        rest: Download,
    },
    Upgraded(Parts, Link),
}

/// `spare` is an empty map for the answer's headers, which hyper then reuses for the next request.
pub async fn forward(
    service: &Service,
    call: &Call,
    hints: &Hints,
    spare: &mut HeaderMap,
    upgrade: Option<Upgrade>,
) -> Answer {
    let path = &*call.path();
    let creates_response = path == "/v1/responses";
    let stored_id = (id_in_path(path).map(str::as_bytes))
        .or(hints.previous_response.as_deref().filter(|_| creates_response));
    let is_monitoring = matches!(path, "/health" | "/ping");
    let wish = Wish {
        prefix: &hints.prefix,
        owner: stored_id.and_then(|id| service.owners.get(id)),
        counted: !is_monitoring,
    };
    let mut tried = Vec::new();
    let mut failures = 0;
    let mut last_answer = None;
    while failures < service.limits.attempts.max(1)
        && let Some(mut visit) = service.fleet.choose(&wish, &tried)
    {
        let replica = visit.replica.clone();
        let sent_at = Instant::now();
        let begun = replica.gone.unless_set(pin!(begin(&replica, call, spare))).await;
        match begun.unwrap_or(Err(Failure::Removed)) {
            Ok(Begun::Upgraded(head, server)) => {
                let Some(upgrade) = upgrade else {
                    return answer::error(
                        StatusCode::BAD_GATEWAY,
                        "the replica switched protocols unasked",
                    );
                };
                tokio::spawn(join(upgrade, server, visit));
                return Response::from_parts(head, Content::Whole(Bytes::new()));
            }
            Ok(Begun::Body { mut head, first, rest }) => {
                let (status, events) = (head.status, is_event_stream(&head));
                let start = first.as_deref().unwrap_or_default();
                let dying = is_dying(status, events, start)
                    || (is_monitoring && status == StatusCode::SERVICE_UNAVAILABLE);
                // Older releases give a dead engine no more than a bare 500, but a bad request too.
                let maybe_dying =
                    status == StatusCode::INTERNAL_SERVER_ERROR && !start.starts_with(b"{");
                let stored_elsewhere =
                    status == StatusCode::NOT_FOUND && stored_id.is_some() && wish.owner.is_none();
                let retry = dying || maybe_dying || stored_elsewhere;
                if retry {
                    // The answer is kept in case no better one comes, but it is no load.
                    visit.leave();
                }
                strip_hop_headers(&mut head.headers);
                let mut relay = Relay::new(first, rest, visit, events);
                if creates_response && status.is_success() {
                    relay.watch_id(|serial| IdWatch::new(service.owners.clone(), serial));
                }
                let answer = Response::from_parts(head, Content::Relayed(Box::new(relay)));
                if !retry {
                    return answer;
                }
                if dying {
                    replica.shun();
                }
                failures += usize::from(!stored_elsewhere && !is_monitoring);
                last_answer = Some(Box::new(answer));
            }
            Err(failure) => {
                replica.shun();
                // A request that never reached the server cannot be what ended it.
                let was_dead =
                    matches!(failure, Failure::Connect(_)) || sent_at.elapsed() < ALREADY_DEAD;
                failures += usize::from(!was_dead);
                let message = format!(
                    "replica {} failed ({failure}), and no other answered; try again",
                    replica.number
                );
                tracing::debug!("replica {} failed: {failure}", replica.number);
                last_answer =
                    Some(Box::new(answer::error(StatusCode::SERVICE_UNAVAILABLE, &message)));
            }
        }
        tried.push(replica.serial);
    }
    last_answer.map_or_else(answer::no_replica, |answer| *answer)
}

async fn begin(replica: &Replica, call: &Call, spare: &mut HeaderMap) -> Result<Begun, Failure> {
    let (head, mut rest) = replica.send(call, spare).await?.into_parts();
    if head.status == StatusCode::SWITCHING_PROTOCOLS
        && let Some(server) = rest.take_link()
    {
        return Ok(Begun::Upgraded(head, server));
    }
    let first = rest.frame().await.transpose()?.and_then(|frame| frame.into_data().ok());
    Ok(Begun::Body { head, first, rest })
}

fn is_event_stream(head: &Parts) -> bool {
    head.headers
        .get(CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}

/// A stream has had its 200 by the time the engine dies, so there the error is the first event.
fn is_dying(status: StatusCode, is_event_stream: bool, start: &[u8]) -> bool {
    let is_error =
        status.is_server_error() || (is_event_stream && start.starts_with(b"data: {\"error\""));
    is_error && names_dead_engine(start)
}

/// Carries a WebSocket until either side, the replica or the gateway ends.
async fn join(upgrade: Upgrade, mut server: Link, visit: Visit) {
    let carry = async {
        if let Ok(client) = upgrade.client.await {
            let mut client = TokioIo::new(client);
            if client.write_all(&server.unread).await.is_ok() && client.flush().await.is_ok() {
                let _ = tokio::io::copy_bidirectional(&mut client, &mut server.io).await;
            }
        }
    };
    tokio::select! {
        () = carry => {}
        () = visit.replica.gone.wait() => {}
        () = upgrade.seat.cut.wait() => {}
    }
}
