//! The answer to `/metrics`: every replica's page, and the gateway's own gauges.

use std::fmt::Write;

use futures_util::future::join_all;
use hyper::StatusCode;
use hyper::header::{ACCEPT, ACCEPT_ENCODING};
use hyper::http::request::Parts;

use crate::answer::{self, Answer};
use crate::monitor::prometheus::merge;
use crate::proxy::Proxy;
use crate::request::Call;
use crate::request::upload::Upload;

const UP: &str = "slurm_vllm_replica_up";
const WAITING: &str = "slurm_vllm_requests_waiting";

pub async fn gather(proxy: &Proxy, mut request: Parts, body: Upload) -> Answer {
    // Without these the servers answer in plain text.
    request.headers.remove(ACCEPT);
    request.headers.remove(ACCEPT_ENCODING);
    let call = &Call::new(&request, body);
    let replicas = proxy.fleet.serving();
    let fetches = replicas
        .iter()
        .map(|replica| tokio::time::timeout(proxy.limits.metrics_timeout, replica.fetch(call)));
    let replies = join_all(fetches).await;
    let mut pages = Vec::new();
    let mut refusal = None;
    let mut up =
        format!("# HELP {UP} Whether the replica answered this scrape.\n# TYPE {UP} gauge\n");
    for (replica, reply) in replicas.iter().zip(replies) {
        let before = pages.len();
        match reply {
            Ok(Ok(reply)) if reply.status().is_success() => {
                pages.push((replica.number, String::from_utf8_lossy(reply.body()).into_owned()));
            }
            Ok(Ok(reply)) => refusal = Some(reply),
            _ => {}
        }
        let _ = writeln!(up, "{UP}{{replica=\"{}\"}} {}", replica.number, pages.len() - before);
    }
    if pages.is_empty() {
        return refusal.map_or_else(answer::no_replica, answer::whole);
    }
    let merged = merge(pages.iter().map(|(replica, page)| (*replica, page.as_str())));
    let _ = writeln!(
        up,
        "# HELP {WAITING} Requests that wait in the gateway.\n# TYPE {WAITING} gauge\n{WAITING} {}",
        proxy.fleet.waiting()
    );
    answer::new(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", merged + &up)
}
