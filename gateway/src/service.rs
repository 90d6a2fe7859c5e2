//! What is done with each request: check it, read it, and send it to one replica or to all.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::header::EXPECT;
use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, StatusCode, Uri};

use crate::answer::{self, Answer};
use crate::connection::Seat;
use crate::fleet::Fleet;
use crate::forward::{Upgrade, forward};
use crate::journal::{Effect, Journal};
use crate::poison::Poison;
use crate::request::{Call, decoded};
use crate::scan::{Hints, Scanner};
use crate::stored::Owners;
use crate::upload::{Upload, Uploads};
use crate::{Files, Keys, Limits, metrics, state_change, transfer};

const DISCARD_TIME: Duration = Duration::from_secs(5);

pub struct Service {
    pub fleet: Arc<Fleet>,
    pub files: Arc<dyn Files>,
    pub poison: Arc<Poison>,
    /// Held throughout a state change or an admission, so that every replica sees one order.
    pub journal: tokio::sync::Mutex<Journal>,
    pub owners: Arc<Owners>,
    pub limits: Limits,
    keys: Keys,
    uploads: Uploads,
}

impl Service {
    pub fn new(keys: Keys, limits: Limits, files: Arc<dyn Files>, journal: Journal) -> Service {
        Service {
            fleet: Arc::default(),
            files,
            poison: Arc::default(),
            journal: journal.into(),
            owners: Arc::default(),
            uploads: Uploads::new(&limits),
            limits,
            keys,
        }
    }

    /// Boxed, so that its memory is free again while the answer streams. The rarer paths are boxed
    /// once more, to keep the common one's future small.
    pub fn handle(
        self: Arc<Self>,
        request: Request<Incoming>,
        seat: Arc<Seat>,
    ) -> BoxFuture<'static, Result<Answer, Infallible>> {
        let (mut head, mut body) = request.into_parts();
        Box::pin(async move {
            let (upload, hints) = match self.receive(&head, &mut body).await {
                Ok(received) => received,
                Err(refusal) => {
                    if !body.is_end_stream() && !head.headers.contains_key(EXPECT) {
                        tokio::spawn(tokio::time::timeout(DISCARD_TIME, discard(body)));
                    }
                    return Ok(refusal);
                }
            };
            if head.method == Method::GET
                && matches!(&*decoded(head.uri.path()), "/metrics" | "/metrics/")
            {
                return Ok(Box::pin(metrics::gather(&self, head, upload)).await);
            }
            let call = Call::new(&head, upload);
            // These are slices of the connection's buffer.
            head.uri = Uri::default();
            head.headers.clear();
            if let Some(effect) = Effect::of(&call.method, &call.path()) {
                return Ok(Box::pin(state_change::apply(self, call, effect, seat)).await);
            }
            if transfer::asks_world_size(&call) {
                return Ok(Box::pin(transfer::world_size(&self, &call)).await);
            }
            let upgrade =
                head.extensions.remove::<OnUpgrade>().map(|client| Upgrade { client, seat });
            Ok(forward(&self, &call, hints, upgrade).await)
        })
    }

    /// The body, or the answer that refuses the request.
    async fn receive(&self, head: &Parts, body: &mut Incoming) -> Result<(Upload, Hints), Answer> {
        if !self.keys.allow(&head.method, &decoded(head.uri.path()), &head.headers) {
            return Err(answer::unauthorized());
        }
        if head.method == Method::CONNECT {
            return Err(answer::error(StatusCode::METHOD_NOT_ALLOWED, "this is not a proxy"));
        }
        let mut scanner = Scanner::default();
        match self.uploads.receive(body, |piece| scanner.feed(piece)).await {
            Ok(upload) => Ok((upload, scanner.finish())),
            Err(refusal) => Err(answer::error(refusal.status(), &refusal.to_string())),
        }
    }
}

/// Most clients send their whole body before they read, and would miss a refusal if we closed.
async fn discard(mut body: Incoming) {
    while let Some(Ok(_)) = body.frame().await {}
}
