//! The replicas, and the one queue of the requests that none of them can start yet.

mod members;
pub mod replica;
mod room;

pub use members::{Needs, Status};

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::sync::{oneshot, watch};
use tracing::debug;

use crate::error::Error;
use crate::fleet::replica::{Replica, Server};
use crate::fleet::room::Room;
use crate::monitor::probe::{self, Target};
use crate::request::Kind;
use crate::sync::lock;
use members::{Choice, Members};

const FLUSH_TIME: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Fleet {
    inner: Mutex<Inner>,
    /// Lets a request end without taking the lock while no other waits.
    has_backlog: AtomicBool,
    tickets: AtomicU64,
    /// The milliseconds of the longest request that has ended since it was last asked for.
    longest: AtomicU64,
    changes: watch::Sender<()>,
}

#[derive(Default)]
struct Inner {
    members: Members,
    /// By ticket, which a request keeps when it is tried again.
    backlog: BTreeMap<u64, (Needs, oneshot::Sender<Assignment>)>,
}

/// Takes a request out of the backlog when its client hangs up.
struct Waiting<'a>(&'a Fleet, u64);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        lock(&self.0.inner).backlog.remove(&self.1);
    }
}

impl Fleet {
    /// Changes the members, and tells whoever waits for that.
    fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut Members) -> T) -> T {
        let result = change(&mut lock(&self.inner).members);
        self.changes.send_replace(());
        self.dispatch();
        result
    }

    async fn until(&self, holds: impl Fn(&Members) -> bool) {
        let mut changes = self.changes.subscribe();
        while !holds(&lock(&self.inner).members) {
            let _ = changes.changed().await;
        }
    }

    pub fn expect(self: &Arc<Self>, number: usize) {
        self.change(|members| members.statuses.insert(number, Status::Starting));
    }

    pub fn retire(self: &Arc<Self>, number: usize) {
        if lock(&self.inner).members.statuses.contains_key(&number) {
            debug!(replica = number, "retired a replica");
            self.change(|members| members.statuses.remove(&number));
        }
    }

    pub fn set_on_demand(self: &Arc<Self>, is_on: bool) {
        self.change(|members| members.starts_on_demand = is_on);
    }

    /// Whether a new request would have to wait for a replica to be started for it.
    pub fn is_on_standby(&self) -> bool {
        let members = &lock(&self.inner).members;
        members.starts_on_demand && !members.is_open()
    }

    pub fn drain(self: &Arc<Self>, replica: &Replica) {
        debug!(replica = replica.number, "draining a replica");
        self.change(|_| replica.is_draining.store(true, SeqCst));
    }

    pub fn take_longest(&self) -> Duration {
        Duration::from_millis(self.longest.swap(0, Relaxed))
    }

    pub fn enrol(self: &Arc<Self>, number: usize, server: Server) -> Arc<Replica> {
        self.change(|members| members.enrol(number, server))
    }

    pub fn start_serving(self: &Arc<Self>, replica: &Arc<Replica>) -> Result<(), Error> {
        self.change(|members| match replica.gone.is_cancelled() {
            true => Err(Error::Removed),
            false => {
                members.start_serving(replica);
                Ok(())
            }
        })
    }

    pub fn hold(self: &Arc<Self>, replica: &Replica) {
        self.change(|members| {
            if !replica.gone.is_cancelled() {
                members.statuses.insert(replica.number, Status::Held);
            }
        });
    }

    /// Has the held replicas try again, since what the others serve has changed.
    pub fn release_held(self: &Arc<Self>) {
        self.change(|members| {
            let held = members.statuses.values_mut().filter(|it| **it == Status::Held);
            held.for_each(|status| *status = Status::Starting);
        });
    }

    /// Also returns once none is serving, as no change can then release it.
    pub async fn until_released(&self, number: usize) {
        self.until(|it| it.statuses.get(&number) != Some(&Status::Held) || it.serving.is_empty())
            .await;
    }

    pub fn expects_only(&self, number: usize) -> bool {
        lock(&self.inner).members.statuses.keys().all(|other| *other == number)
    }

    pub fn any_is(&self, statuses: &[Status]) -> bool {
        lock(&self.inner).members.any_is(statuses)
    }

    pub async fn until_none_is(&self, statuses: &[Status]) {
        self.until(|members| !members.any_is(statuses)).await;
    }

    pub fn get(&self, number: usize) -> Option<Arc<Replica>> {
        lock(&self.inner).members.latest.get(&number).cloned()
    }

    pub fn serving(&self) -> Vec<Arc<Replica>> {
        lock(&self.inner).members.serving.clone()
    }

    pub fn set_suspect(self: &Arc<Self>, replica: &Replica, suspect: bool) {
        replica.suspect.send_replace(suspect);
        self.change(|members| members.recall_from_suspects());
    }

    pub fn remove(self: &Arc<Self>, number: usize) {
        debug!(replica = number, "removed a replica");
        self.change(|members| members.remove(number));
    }

    pub fn suspend(self: &Arc<Self>, number: usize) {
        debug!(replica = number, "suspended a replica");
        self.change(|members| members.suspend(number));
    }

    pub fn enrol_again(self: &Arc<Self>, number: usize) -> Result<Option<Arc<Replica>>, Error> {
        self.change(|members| members.enrol_again(number))
    }

    /// The replicas that have to make up for a change that is made without them.
    pub fn resumable(&self) -> Vec<Arc<Replica>> {
        let members = &lock(&self.inner).members;
        members.resumable.iter().filter_map(|number| members.latest.get(number).cloned()).collect()
    }

    /// Removes a replica that could not be resumed, unless it has been replaced since.
    pub fn give_up(self: &Arc<Self>, replica: &Replica) {
        self.change(|members| {
            (!replica.gone.is_cancelled()).then(|| members.remove(replica.number))
        });
    }

    /// Follows the latest server of a replica, also through suspensions.
    pub async fn until_stale(&self, number: usize) -> String {
        let mut changes = self.changes.subscribe();
        let serial = self.get(number).map(|replica| replica.serial);
        loop {
            let same = self.get(number).filter(|replica| Some(replica.serial) == serial);
            if let Some(reason) = same.and_then(|replica| replica.stale.get().cloned()) {
                return reason;
            }
            let _ = changes.changed().await;
        }
    }

    /// A suspended replica is not reported now. It is refused when it is resumed.
    pub fn remove_stale(self: &Arc<Self>, replica: &Replica, reason: String) {
        // The reason may quote a server's answer, so it is left to the caller of `until_stale`.
        debug!(replica = replica.number, "a replica is stale");
        self.change(|members| {
            if !replica.gone.is_cancelled() {
                let _ = replica.stale.set(reason);
                members.end(replica);
            } else {
                lock(&replica.missed).note_stale(reason);
            }
        });
    }

    pub fn remove_all(self: &Arc<Self>) {
        self.change(|members| {
            members.serving.clear();
            members.statuses.clear();
            members.resumable.clear();
            members.latest.values().for_each(|replica| replica.end());
        });
    }

    pub fn waiting(&self) -> usize {
        lock(&self.inner).backlog.len()
    }

    pub fn ticket(&self) -> u64 {
        self.tickets.fetch_add(1, Relaxed)
    }

    /// Waits for a replica that can start the request, but only for `outage` while none is serving.
    /// It chooses and counts under one lock, so that a burst of requests spreads evenly.
    pub async fn assign(
        self: &Arc<Self>,
        ticket: u64,
        needs: &Needs,
        outage: Duration,
    ) -> Option<Assignment> {
        let mut turn = {
            let Inner { members, backlog } = &mut *lock(&self.inner);
            if backlog.is_empty() || needs.kind != Kind::Work {
                match members.choose(needs) {
                    Choice::Now(replica) => {
                        return Some(Assignment::new(self, replica, needs.kind));
                    }
                    Choice::Never => return None,
                    Choice::Later => {}
                }
            }
            let (sender, turn) = oneshot::channel();
            backlog.insert(ticket, (needs.clone(), sender));
            self.has_backlog.store(true, SeqCst);
            turn
        };
        debug!(request = ticket, waiting = self.waiting(), "queued a request");
        let _waiting = Waiting(self, ticket);
        self.dispatch();
        loop {
            match Box::pin(tokio::time::timeout(outage, &mut turn)).await {
                Ok(assignment) => return assignment.ok(),
                Err(_) if !lock(&self.inner).members.is_open() => {
                    debug!(request = ticket, "no replica has come back in time for a request");
                    return None;
                }
                Err(_) => {}
            }
        }
    }

    /// Hands out, in order, whatever can be started now.
    pub fn dispatch(self: &Arc<Self>) {
        if !self.has_backlog.load(SeqCst) {
            return;
        }
        let mut turns = Vec::new();
        {
            let Inner { members, backlog } = &mut *lock(&self.inner);
            let mut decided = Vec::new();
            for (ticket, (needs, _)) in &*backlog {
                match members.choose(needs) {
                    Choice::Now(replica) => {
                        decided.push((*ticket, Some(Assignment::new(self, replica, needs.kind))));
                    }
                    Choice::Never => decided.push((*ticket, None)),
                    // Later requests may pass only one that cannot use every replica.
                    Choice::Later if needs.tried.is_empty() && needs.owner.is_none() => break,
                    Choice::Later => {}
                }
            }
            for (ticket, assignment) in decided {
                turns.extend(backlog.remove(&ticket).map(|(_, sender)| sender).zip(assignment));
            }
            self.has_backlog.store(!backlog.is_empty(), SeqCst);
        }
        // Sent outside the lock, because dropping an assignment that nobody takes needs the lock.
        turns.into_iter().for_each(|(sender, assignment)| drop(sender.send(assignment)));
    }

    /// Hands the whole backlog to the replicas, and waits until their engines have it. A call that
    /// aborts or awaits a server's requests then covers these too, as its caller expects.
    pub async fn flush(self: &Arc<Self>) {
        if self.waiting() == 0 {
            return;
        }
        self.change(|members| members.is_flushing = true);
        self.change(|members| members.is_flushing = false);
        let arrivals: Vec<_> = self.serving().into_iter().map(until_engine_has_all).collect();
        if tokio::time::timeout(FLUSH_TIME, join_all(arrivals)).await.is_err() {
            debug!("not every queued request has reached an engine in time");
        }
    }

    /// Keeps a replica's room in step with its gauges.
    pub async fn follow_room(self: Arc<Self>, replica: Arc<Replica>, batch: u64) {
        let target = Target { upstream: replica.server.upstream.clone(), key: None };
        let mut room = Room::new(batch);
        let following = async {
            loop {
                while !replica.is_filling() {
                    replica.filling.notified().await;
                }
                lock(&replica.grew_at).get_or_insert_with(Instant::now);
                tokio::time::sleep(room.pause).await;
                match target.engines().await {
                    Err(probe::Error::NotListening(_)) => room.pause = Room::SLOWEST,
                    sample => room.measure(&sample.unwrap_or_default(), replica.load().in_flight),
                }
                let (given, mut size) = (replica.room.load(SeqCst), room.size);
                if Room::is_a_leap(given, size) {
                    let mut others = self.serving();
                    others.retain(|other| other.number != replica.number && other.is_growing());
                    size = room.keep_in_step(given, others.iter().map(|it| it.room.load(SeqCst)));
                }
                if Room::is_a_leap(given, size) {
                    *lock(&replica.grew_at) = Some(Instant::now());
                }
                replica.room.store(size, SeqCst);
                self.dispatch();
            }
        };
        let _: Option<()> = replica.gone.run_until_cancelled(following).await;
    }
}

/// Polls the gauges, since no event says that a request has reached the engine. For a server
/// without gauges, the caller's timeout ends the wait.
async fn until_engine_has_all(replica: Arc<Replica>) {
    let target = Target { upstream: replica.server.upstream.clone(), key: None };
    let sent = replica.load().in_flight;
    let mut ended_before = None;
    loop {
        let engines = probe::counters(&target).await.unwrap_or_default();
        let held: u64 = engines.iter().map(|it| it.running + it.waiting).sum();
        let ended: u64 = engines.iter().map(|it| it.requests).sum();
        let arrived = held + ended.saturating_sub(*ended_before.get_or_insert(ended));
        if arrived >= sent.min(replica.load().in_flight) {
            return;
        }
        tokio::time::sleep(FLUSH_TIME / 100).await;
    }
}

/// One request's place on a replica, counted in its load until dropped.
pub struct Assignment {
    pub replica: Arc<Replica>,
    pub kind: Kind,
    /// `None` once it no longer counts in the replica's load.
    fleet: Option<Arc<Fleet>>,
    began: Instant,
}

impl Assignment {
    fn new(fleet: &Arc<Fleet>, replica: Arc<Replica>, kind: Kind) -> Assignment {
        let fleet = (kind != Kind::Monitoring).then(|| {
            replica.enter();
            replica.count_request();
            fleet.clone()
        });
        Assignment { replica, kind, fleet, began: Instant::now() }
    }

    pub fn leave(&mut self) {
        if let Some(fleet) = self.fleet.take() {
            fleet.longest.fetch_max(self.began.elapsed().as_millis() as u64, Relaxed);
            self.replica.leave();
            fleet.dispatch();
        }
    }
}

impl Drop for Assignment {
    fn drop(&mut self) {
        self.leave();
    }
}
