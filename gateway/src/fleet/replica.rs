//! One start of one replica: its load, its recent errors and its idle connections.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::Response;
use hyper::body::Incoming;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use crate::fleet::room::{GROWING_TIME, Room};
use crate::journal::missed::Missed;
use crate::monitor::Load;
use crate::request::Call;
use crate::sync::lock;
use crate::upstream::link::Link;
use crate::upstream::{Failure, Upstream};

/// vLLM closes a connection that has been idle for 5 s. Ours are closed after 2 to 4 s.
const IDLE_TIME: Duration = Duration::from_secs(2);
const IDLE_LINKS: usize = 256;
/// A dead replica has nothing in flight, and so would draw every request until it is removed.
const SHUN_TIME: Duration = Duration::from_secs(2);
/// Fewer errors in a row may be the requests' own.
const ERRORS_IN_A_ROW: u32 = 3;

pub struct Server {
    pub upstream: Upstream,
    /// The most sequences that it runs at once. With `None` it gets every request at once, which
    /// suits a server that has no other beside it.
    pub batch: Option<u64>,
    pub tell: Box<dyn Fn(Notice) + Send + Sync>,
}

impl From<Upstream> for Server {
    fn from(upstream: Upstream) -> Server {
        Server { upstream, batch: None, tell: Box::new(drop) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// It is not admitted yet, since these files have changed after the others read them.
    Held(String),
    /// It fails requests that others serve, most lately with this status.
    Failing(u16),
    /// A call to this route went on without it.
    Behind(String),
}

/// What has gone wrong since its last good answer.
#[derive(Default)]
struct Trouble {
    shunned_at: Option<Instant>,
    died_at: Option<Instant>,
    errors: u32,
    /// Since when it has failed requests that others served.
    blamed_at: Option<Instant>,
}

pub struct Replica {
    pub number: usize,
    /// Names the server process, and so its caches and its stored responses.
    pub serial: u32,
    /// Unlike the serial, this changes when the server is resumed.
    pub admission: u32,
    pub server: Arc<Server>,
    /// Passed on when the server is resumed.
    pub missed: Arc<Mutex<Missed>>,
    pub gone: CancellationToken,
    /// Why the gateway itself took it out.
    pub stale: OnceLock<String>,
    pub suspect: watch::Sender<bool>,
    /// It has yet to finish a change of weights, and gets no requests meanwhile.
    pub is_changing: AtomicBool,
    /// It is about to end, so it gets no new requests.
    pub is_draining: AtomicBool,
    /// Set once its end is known to be no request's doing.
    pub excused: CancellationToken,
    /// How many requests it is given at once.
    pub room: AtomicU64,
    /// When its room last leapt, or first filled.
    pub grew_at: Mutex<Option<Instant>>,
    /// Notified when it is nearly full, so that its room is measured again.
    pub filling: Notify,
    in_flight: AtomicU64,
    requests: AtomicU64,
    progress: AtomicU64,
    recall: Mutex<CancellationToken>,
    trouble: Mutex<Trouble>,
    idle: Mutex<VecDeque<(Instant, Link)>>,
}

impl Replica {
    pub fn new(number: usize, serial: u32, server: Arc<Server>, earlier_requests: u64) -> Replica {
        Replica {
            number,
            serial,
            admission: serial,
            missed: Arc::default(),
            gone: CancellationToken::new(),
            stale: OnceLock::new(),
            suspect: watch::Sender::new(false),
            is_changing: AtomicBool::new(false),
            is_draining: AtomicBool::new(false),
            excused: CancellationToken::new(),
            room: server.batch.map_or(u64::MAX, |batch| Room::new(batch).size).into(),
            grew_at: Mutex::default(),
            filling: Notify::new(),
            in_flight: AtomicU64::new(0),
            requests: AtomicU64::new(earlier_requests),
            progress: AtomicU64::new(0),
            recall: Mutex::default(),
            trouble: Mutex::default(),
            idle: Mutex::default(),
            server,
        }
    }

    /// The same server process, back after a suspension.
    pub fn resumed(&self, admission: u32) -> Replica {
        let Load { requests, progress, .. } = self.load();
        let new = Replica::new(self.number, self.serial, self.server.clone(), requests);
        new.is_draining.store(self.is_draining.load(SeqCst), SeqCst);
        Replica { admission, missed: self.missed.clone(), progress: progress.into(), ..new }
    }

    pub fn load(&self) -> Load {
        Load {
            in_flight: self.in_flight.load(SeqCst),
            requests: self.requests.load(Relaxed),
            progress: self.progress.load(Relaxed),
        }
    }

    pub fn enter(&self) {
        self.in_flight.fetch_add(1, SeqCst);
        if self.is_filling() {
            self.filling.notify_one();
        }
    }

    pub fn leave(&self) {
        self.in_flight.fetch_sub(1, SeqCst);
    }

    pub fn count_request(&self) {
        self.requests.fetch_add(1, Relaxed);
    }

    pub fn has_room(&self) -> bool {
        self.in_flight.load(SeqCst) < self.room.load(SeqCst)
    }

    pub fn is_growing(&self) -> bool {
        lock(&self.grew_at).is_some_and(|at| at.elapsed() < GROWING_TIME)
    }

    pub fn is_filling(&self) -> bool {
        Room::is_worth_a_look(self.room.load(SeqCst), self.in_flight.load(SeqCst))
    }

    pub fn note_progress(&self) {
        self.progress.fetch_add(1, Relaxed);
    }

    pub fn note_success(&self) {
        *lock(&self.trouble) = Trouble::default();
    }

    pub fn note_error(&self) {
        let mut trouble = lock(&self.trouble);
        trouble.errors += 1;
        if trouble.errors >= ERRORS_IN_A_ROW {
            trouble.shunned_at = Some(Instant::now());
        }
    }

    /// Another replica has served a request that this one failed with `status`. Returns for how
    /// long it has failed every request.
    pub fn blame(&self, status: u16) -> Option<Duration> {
        let mut trouble = lock(&self.trouble);
        (trouble.errors >= ERRORS_IN_A_ROW).then(|| {
            let since = trouble.blamed_at.get_or_insert_with(|| {
                (self.server.tell)(Notice::Failing(status));
                Instant::now()
            });
            since.elapsed()
        })
    }

    /// Returns when it was first seen to be dead. A request sent after that did not kill it.
    pub fn note_death(&self) -> Instant {
        let mut trouble = lock(&self.trouble);
        trouble.shunned_at = Some(Instant::now());
        *trouble.died_at.get_or_insert_with(Instant::now)
    }

    pub fn is_doubtful(&self) -> bool {
        *self.suspect.borrow()
            || lock(&self.trouble).shunned_at.is_some_and(|at| at.elapsed() < SHUN_TIME)
    }

    /// Cancelled when the requests that it has not begun to answer should go elsewhere.
    pub fn next_recall(&self) -> CancellationToken {
        if self.gone.is_cancelled() { self.gone.clone() } else { lock(&self.recall).clone() }
    }

    pub fn recall(&self) {
        std::mem::take(&mut *lock(&self.recall)).cancel();
    }

    pub fn end(&self) {
        self.gone.cancel();
        lock(&self.recall).cancel();
        lock(&self.idle).clear();
    }

    /// Returns the start of the answer, and the link that must be kept while its body is read.
    pub async fn send(&self, call: &Call) -> Result<(Response<Incoming>, Link), Failure> {
        let mut first_failure = None;
        // A failure here may only mean that the server closed the idle connection just now.
        if let Some(mut link) = self.take_idle() {
            match link.send(call).await {
                Ok(response) => return Ok((response, link)),
                Err(error) => first_failure = Some(error.into()),
            }
        }
        let link = Box::pin(self.server.upstream.connect()).await;
        let mut link = link.map_err(|failure| first_failure.unwrap_or(failure))?;
        Ok((link.send(call).await?, link))
    }

    /// Sends the call exactly once and reads the whole answer.
    pub async fn fetch(&self, call: &Call) -> Result<Response<Bytes>, Failure> {
        let exchange = self.server.upstream.fetch(call);
        self.gone.run_until_cancelled(exchange).await.unwrap_or(Err(Failure::Removed))
    }

    fn take_idle(&self) -> Option<Link> {
        std::iter::from_fn(|| lock(&self.idle).pop_back()).map(|(_, link)| link).find(Link::is_idle)
    }

    /// Runs for as long as the replica serves.
    pub async fn close_idle_links(self: Arc<Self>) {
        while tokio::time::timeout(IDLE_TIME, self.gone.cancelled()).await.is_err() {
            lock(&self.idle).retain(|(since, _)| since.elapsed() < IDLE_TIME);
        }
    }

    pub fn keep_idle(&self, link: Link) {
        let mut idle = lock(&self.idle);
        if link.is_idle() && idle.len() < IDLE_LINKS && !self.gone.is_cancelled() {
            idle.push_back((Instant::now(), link));
        }
    }
}
