//! The replicas, and which of them are serving.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::prefix::Prefix;
use crate::replica::{Replica, Visit};
use crate::routing::{Candidate, Router};
use crate::{Error, Upstream, lock};

#[derive(Default)]
pub struct Fleet(Mutex<Members>);

#[derive(Default)]
struct Members {
    /// The latest start of each replica, whether it is being admitted, serving or gone.
    latest: BTreeMap<usize, Arc<Replica>>,
    serving: Vec<Arc<Replica>>,
    starts: u32,
    router: Router,
}

/// What bears on the choice of a replica.
pub struct Wish<'a> {
    pub prefix: &'a Prefix,
    /// The serial of the replica that holds a stored response which the request names.
    pub owner: Option<u32>,
    /// Whether the request counts as load.
    pub counted: bool,
}

impl Members {
    fn end(&mut self, replica: &Replica) {
        self.serving.retain(|other| other.serial != replica.serial);
        replica.end();
    }
}

impl Fleet {
    /// Replaces any earlier start. The new one gets no requests yet.
    pub fn enrol(&self, number: usize, upstream: Upstream) -> Arc<Replica> {
        let mut members = lock(&self.0);
        let requests = members.latest.remove(&number).map_or(0, |earlier| {
            members.end(&earlier);
            earlier.load().requests
        });
        members.starts += 1;
        let replica = Arc::new(Replica::new(number, members.starts, upstream, requests));
        members.latest.insert(number, replica.clone());
        replica
    }

    pub fn start_serving(&self, replica: &Arc<Replica>) -> Result<(), Error> {
        let mut members = lock(&self.0);
        if replica.gone.is_set() {
            return Err(Error::Removed);
        }
        members.serving.push(replica.clone());
        members.serving.sort_by_key(|replica| replica.number);
        Ok(())
    }

    pub fn get(&self, number: usize) -> Option<Arc<Replica>> {
        lock(&self.0).latest.get(&number).cloned()
    }

    pub fn serving(&self) -> Vec<Arc<Replica>> {
        lock(&self.0).serving.clone()
    }

    pub fn remove(&self, number: usize) {
        if let Some(replica) = self.get(number) {
            lock(&self.0).end(&replica);
        }
    }

    pub fn remove_stale(&self, replica: &Replica, reason: String) {
        let mut members = lock(&self.0);
        if !replica.gone.is_set() {
            tracing::warn!("replica {} gets no more requests: {reason}", replica.number);
            let _ = replica.stale.set(reason);
            members.end(replica);
        }
    }

    pub fn remove_all(&self) {
        let mut members = lock(&self.0);
        members.serving.clear();
        members.latest.values().for_each(|replica| replica.end());
    }

    /// Chooses and counts under one lock, so that a burst of requests spreads evenly.
    pub fn choose(&self, wish: &Wish<'_>, tried: &[u32]) -> Option<Visit> {
        let Members { serving, router, .. } = &mut *lock(&self.0);
        let untried = || serving.iter().filter(|replica| !tried.contains(&replica.serial));
        let owner = untried().find(|replica| Some(replica.serial) == wish.owner);
        let replica = owner.or_else(|| {
            if !wish.counted {
                // Monitoring must not disturb the rotation.
                return untried()
                    .min_by_key(|replica| (replica.is_doubtful(), replica.load().in_flight));
            }
            let candidates = untried().map(|replica| Candidate {
                serial: replica.serial,
                in_flight: replica.load().in_flight,
                doubtful: replica.is_doubtful(),
            });
            let chosen = router.choose(candidates.collect(), wish.prefix)?;
            untried().find(|replica| replica.serial == chosen)
        })?;
        Some(Visit::new(replica.clone(), wish.counted))
    }
}
