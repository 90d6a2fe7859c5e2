//! What is done with each request: check it, read it, and send it to one replica or to all.

mod auth;
mod forward;
mod metrics;
mod poison;
mod relay;
pub mod standby;

use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::header::EXPECT;
use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, StatusCode, Uri};
use tracing::{debug, warn};

use crate::answer::{self, Answer};
use crate::config::{Keys, Limits};
use crate::fleet::Fleet;
use crate::journal::Journal;
use crate::journal::change::Effect;
use crate::journal::files::Files;
use crate::proxy::forward::{Upgrade, forward};
use crate::proxy::poison::Poison;
use crate::proxy::standby::Standby;
use crate::request::upload::{Refusal, Upload, Uploads};
use crate::request::{Call, decoded};
use crate::routing::scan::{Hints, Scanner};
use crate::routing::stored::Owners;
use crate::state::{SharedState, broadcast, transfer};
use crate::transport::Slot;

const DISCARD_TIME: Duration = Duration::from_secs(5);

pub struct Proxy {
    pub fleet: Arc<Fleet>,
    pub state: Arc<SharedState>,
    /// Only for a service whose replicas are started on demand.
    pub standby: OnceLock<Standby>,
    poison: Arc<Poison>,
    owners: Arc<Owners>,
    limits: Limits,
    keys: Keys,
    uploads: Uploads,
}

impl Proxy {
    pub fn new(keys: Keys, limits: Limits, files: Arc<dyn Files>, journal: Journal) -> Proxy {
        let fleet = Arc::<Fleet>::default();
        Proxy {
            state: Arc::new(SharedState::new(fleet.clone(), files, journal)),
            fleet,
            standby: OnceLock::new(),
            poison: Arc::default(),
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
        slot: Arc<Slot>,
    ) -> BoxFuture<'static, Result<Answer, Infallible>> {
        let (mut head, mut body) = request.into_parts();
        Box::pin(async move {
            let (upload, hints) = match self.receive(&head, &mut body).await {
                Ok(received) => received,
                Err(refusal) => {
                    debug!(status = refusal.status().as_u16(), "refused a request");
                    if !body.is_end_stream() && !head.headers.contains_key(EXPECT) {
                        tokio::spawn(tokio::time::timeout(DISCARD_TIME, discard(body)));
                    }
                    return Ok(refusal);
                }
            };
            if let Some(standby) = self.standby.get().filter(|_| self.fleet.is_on_standby())
                && let Some(answer) = Box::pin(standby.answer(&self, &head)).await
            {
                return Ok(answer);
            }
            if head.method == Method::GET
                && matches!(&*decoded(head.uri.path()), "/metrics" | "/metrics/")
            {
                return Ok(Box::pin(metrics::gather(&self, head, upload)).await);
            }
            let call = Call::new(&head, upload);
            // These are slices of the connection's buffer, which hyper can reuse once they are gone.
            head.uri = Uri::default();
            head.headers.clear();
            if let Some(effect) = Effect::of(&call.method, &call.path()) {
                return Ok(Box::pin(broadcast::apply(self.state.clone(), call, effect, slot)).await);
            }
            if transfer::asks_world_size(&call) {
                return Ok(Box::pin(transfer::world_size(&self.state, &call)).await);
            }
            let upgrade =
                head.extensions.remove::<OnUpgrade>().map(|client| Upgrade { client, slot });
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
            Err(refusal) => {
                if let Refusal::Storage(error) = &refusal {
                    warn!(%error, "cannot keep a request's body in TMPDIR");
                }
                Err(answer::error(refusal.status(), &refusal.to_string()))
            }
        }
    }
}

/// Most clients send their whole body before they read, and would miss a refusal if we closed.
async fn discard(mut body: Incoming) {
    while let Some(Ok(_)) = body.frame().await {}
}
