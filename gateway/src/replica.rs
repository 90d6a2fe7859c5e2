//! One start of one replica: its load, its standing and its idle connections.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::{HeaderMap, Response};

use crate::latch::Latch;
use crate::link::{Download, Link};
use crate::request::Call;
use crate::upstream::Failure;
use crate::{Load, Upstream, lock};

/// vLLM closes a connection that has been idle for 5 s. Ours go after one to two of these.
const IDLE_TIME: Duration = Duration::from_secs(2);
const IDLE_LINKS: usize = 256;
/// A dead replica has nothing in flight, and so would draw every request until it is removed.
const SHUN_TIME: Duration = Duration::from_secs(2);

pub struct Replica {
    pub number: usize,
    pub serial: u32,
    pub gone: Latch,
    /// Why the gateway itself took it out.
    pub stale: OnceLock<String>,
    upstream: Upstream,
    in_flight: AtomicU64,
    requests: AtomicU64,
    suspect: AtomicBool,
    failed_at: Mutex<Option<Instant>>,
    idle: Mutex<VecDeque<(Instant, Link)>>,
}

impl Replica {
    pub fn new(number: usize, serial: u32, upstream: Upstream, earlier_requests: u64) -> Replica {
        Replica {
            number,
            serial,
            gone: Latch::default(),
            stale: OnceLock::new(),
            upstream,
            in_flight: AtomicU64::new(0),
            requests: AtomicU64::new(earlier_requests),
            suspect: AtomicBool::new(false),
            failed_at: Mutex::default(),
            idle: Mutex::default(),
        }
    }

    pub fn load(&self) -> Load {
        Load { in_flight: self.in_flight.load(Relaxed), requests: self.requests.load(Relaxed) }
    }

    pub fn set_suspect(&self, suspect: bool) {
        self.suspect.store(suspect, Relaxed);
    }

    pub fn shun(&self) {
        *lock(&self.failed_at) = Some(Instant::now());
    }

    pub fn is_doubtful(&self) -> bool {
        self.suspect.load(Relaxed)
            || lock(&self.failed_at).is_some_and(|at| at.elapsed() < SHUN_TIME)
    }

    pub fn end(&self) {
        self.gone.set();
        lock(&self.idle).clear();
    }

    pub async fn send(
        &self,
        call: &Call,
        spare: &mut HeaderMap,
    ) -> Result<Response<Download>, Failure> {
        // A failure here may only mean that the server closed the idle connection just now.
        if let Some(link) = self.take_idle()
            && let Ok(response) = link.send(call, spare).await
        {
            return Ok(response);
        }
        Ok(Box::pin(self.upstream.connect()).await?.send(call, spare).await?)
    }

    /// Sends the call exactly once and reads the whole answer.
    pub async fn fetch(&self, call: &Call) -> Result<Response<Bytes>, Failure> {
        let exchange = self.upstream.fetch(call);
        self.gone.unless_set(exchange).await.unwrap_or(Err(Failure::Removed))
    }

    fn take_idle(&self) -> Option<Link> {
        std::iter::from_fn(|| lock(&self.idle).pop_back())
            .find_map(|(_, mut link)| link.is_usable().then_some(link))
    }

    /// Runs for as long as the replica serves.
    pub async fn close_idle_links(self: Arc<Self>) {
        while tokio::time::timeout(IDLE_TIME, self.gone.wait()).await.is_err() {
            lock(&self.idle).retain(|(since, _)| since.elapsed() < IDLE_TIME);
        }
    }

    pub fn keep_idle(&self, link: Link) {
        let mut idle = lock(&self.idle);
        if idle.len() < IDLE_LINKS && !self.gone.is_set() {
            idle.push_back((Instant::now(), link));
        }
    }
}

/// One request's place on a replica, counted in its load until dropped.
pub struct Visit {
    pub replica: Arc<Replica>,
    weight: u64,
}

impl Visit {
    pub fn new(replica: Arc<Replica>, counted: bool) -> Visit {
        let weight = u64::from(counted);
        replica.in_flight.fetch_add(weight, Relaxed);
        replica.requests.fetch_add(weight, Relaxed);
        Visit { replica, weight }
    }

    pub fn leave(&mut self) {
        self.replica.in_flight.fetch_sub(std::mem::take(&mut self.weight), Relaxed);
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.leave();
    }
}
