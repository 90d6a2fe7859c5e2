//! Requests to a service that starts replicas on demand, while none takes any.
//!
//! A request that waits in the queue has GPUs started for it. So a monitor's does not wait, nor
//! does that of a caller who lacks the key.

use std::sync::Mutex;

use bytes::Bytes;
use hyper::header::{HeaderValue, RETRY_AFTER, UPGRADE};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};
use serde_json::json;

use crate::answer::{self, Answer};
use crate::fleet::Needs;
use crate::fleet::replica::Replica;
use crate::journal::change::Effect;
use crate::monitor::probe::Target;
use crate::proxy::Proxy;
use crate::request::{Kind, decoded};
use crate::sync::lock;

const RETRY_SECONDS: HeaderValue = HeaderValue::from_static("10");

pub struct Standby {
    /// What a replica last answered to `/v1/models`; before that, the names that it will have.
    models: Mutex<Bytes>,
    /// The servers' own.
    key: Option<String>,
}

pub fn not_in_time() -> Answer {
    unavailable("no replica has started yet; try again, and see why with `slurm-vllm status`")
}

fn unavailable(why: &str) -> Answer {
    let mut answer = answer::error(StatusCode::SERVICE_UNAVAILABLE, why);
    answer.headers_mut().insert(RETRY_AFTER, RETRY_SECONDS);
    answer
}

impl Standby {
    pub fn new(names: &[String], key: Option<String>) -> Standby {
        let model = |id| json!({"id": id, "object": "model", "created": 0, "owned_by": "vllm"});
        let list = json!({"object": "list", "data": Vec::from_iter(names.iter().map(model))});
        Standby { models: Mutex::new(list.to_string().into()), key }
    }

    pub async fn learn_models(&self, replica: &Replica) {
        let target = Target { upstream: replica.server.upstream.clone(), key: self.key.clone() };
        if let Some(Some(models)) = replica.gone.run_until_cancelled(target.models()).await {
            *lock(&self.models) = models;
        }
    }

    /// `None` for a request that goes on to the replicas.
    pub async fn answer(&self, proxy: &Proxy, head: &Parts) -> Option<Answer> {
        let path = decoded(head.uri.path());
        let is_a_read = head.method != Method::POST && !head.headers.contains_key(UPGRADE);
        let whole = |kind, body: Bytes| Some(answer::new(StatusCode::OK, kind, body));
        match path.trim_end_matches('/') {
            "/health" | "/ping" => return whole("text/plain", Bytes::new()),
            "/metrics" if is_a_read => return whole("text/plain", Bytes::new()),
            "/v1/models" if is_a_read => {
                return whole("application/json", lock(&self.models).clone());
            }
            _ => {}
        }
        if is_a_read || !proxy.keys.are_known_to(&head.headers) {
            return Some(unavailable(
                "no replica runs at the moment; a request for output starts one",
            ));
        }
        // A change of state is made on the replicas that serve, so it first waits for one.
        Effect::of(&head.method, &path)?;
        let (kind, prefix, tried) = (Kind::Monitoring, Default::default(), Vec::new());
        let needs = Needs { kind, prefix, owner: None, tried, waits_for_start: true };
        let turn = proxy.fleet.assign(proxy.fleet.ticket(), &needs, proxy.limits.outage_time).await;
        turn.is_none().then(not_in_time)
    }
}
