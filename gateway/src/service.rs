//! What is done with each request: check it, read it, and send it to one replica or to all.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::header::EXPECT;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, StatusCode};

use crate::answer::{self, Answer};
use crate::connection::Seat;
use crate::fleet::Fleet;
use crate::forward::{Upgrade, forward};
use crate::journal::{Effect, Journal};
use crate::request::{Call, decoded_path};
use crate::scan::Scanner;
use crate::stored::Owners;
use crate::upload::Uploads;
use crate::{Keys, Limits, metrics, state_change};

const DISCARD_TIME: Duration = Duration::from_secs(5);

pub struct Service {
    pub fleet: Fleet,
    /// Held throughout a state change or an admission, so that every replica sees one order.
    pub journal: tokio::sync::Mutex<Journal>,
    pub owners: Arc<Owners>,
    pub limits: Limits,
    keys: Keys,
    uploads: Uploads,
}

impl Service {
    pub fn new(keys: Keys, limits: Limits) -> Service {
        Service {
            fleet: Fleet::default(),
            journal: Default::default(),
            owners: Arc::default(),
            uploads: Uploads::new(&limits),
            limits,
            keys,
        }
    }

    pub async fn handle(self: Arc<Self>, request: Request<Incoming>, seat: Arc<Seat>) -> Answer {
        let (mut head, mut body) = request.into_parts();
        let uri = head.uri.clone();
        let path = decoded_path(&uri);
        let mut scanner = Scanner::default();
        let upload = if !self.keys.allow(&head.method, &path, &head.headers) {
            Err(answer::unauthorized())
        } else if head.method == Method::CONNECT {
            Err(answer::error(StatusCode::METHOD_NOT_ALLOWED, "this is not a proxy"))
        } else {
            let upload = self.uploads.receive(&mut body, |piece| scanner.feed(piece)).await;
            upload.map_err(|refusal| answer::error(refusal.status(), &refusal.to_string()))
        };
        let upload = match upload {
            Ok(upload) => upload,
            Err(refusal) => {
                if !body.is_end_stream() && !head.headers.contains_key(EXPECT) {
                    tokio::spawn(tokio::time::timeout(DISCARD_TIME, discard(body)));
                }
                return refusal;
            }
        };
        let upgrade = head.extensions.remove::<OnUpgrade>();
        let mut call = Call::new(head, upload);
        // The rarer paths are boxed to keep the common one's future small.
        if let Some(effect) = Effect::of(&call.method, &path) {
            Box::pin(state_change::apply(self, call, effect, seat)).await
        } else if call.method == Method::GET && matches!(&*path, "/metrics" | "/metrics/") {
            Box::pin(metrics::gather(&self, &mut call)).await
        } else {
            let upgrade = upgrade.map(|client| Upgrade { client, seat });
            forward(&self, &call, &path, &scanner.finish(), upgrade).await
        }
    }
}

/// Most clients send their whole body before they read, and would miss a refusal if we closed.
async fn discard(mut body: Incoming) {
    while let Some(Ok(_)) = body.frame().await {}
}
