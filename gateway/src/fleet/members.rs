//! The replicas, the status of each, and which one a request can go to now.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::error::Error;
use crate::fleet::replica::{Replica, Server};
use crate::request::Kind;
use crate::routing::prefix::Prefix;
use crate::routing::{Candidate, Router};

/// The status of a replica that may serve, now or later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Starting,
    /// It has started, but its files are not what the others loaded.
    Held,
    Serving,
    /// It has failed, and may be started again.
    Down,
    /// It is out of reach and may come back. Requests wait for it, but state changes do not.
    Suspended,
}

const MAY_SERVE_LATER: [Status; 3] = [Status::Starting, Status::Down, Status::Suspended];

/// What bears on the choice of a replica.
#[derive(Clone)]
pub struct Needs {
    pub kind: Kind,
    pub prefix: Prefix,
    /// The serial of the replica that holds a stored response which the request names.
    pub owner: Option<u32>,
    /// The admissions of the replicas that it has failed on.
    pub tried: Vec<u32>,
    /// Whether it would rather wait for a replica to start than go without.
    pub waits_for_start: bool,
}

pub enum Choice {
    Now(Arc<Replica>),
    Later,
    Never,
}

#[derive(Default)]
pub struct Members {
    /// The latest start of each replica, whether it is being admitted, serving or gone.
    pub latest: BTreeMap<usize, Arc<Replica>>,
    pub serving: Vec<Arc<Replica>>,
    /// Holds only the replicas that are expected and not yet retired.
    pub statuses: BTreeMap<usize, Status>,
    /// While it is set, every replica has room.
    pub is_flushing: bool,
    /// The replicas that were suspended while they served, until they serve again or are removed.
    pub resumable: BTreeSet<usize>,
    /// Whether a request that finds no replica has one started for it.
    pub starts_on_demand: bool,
    admissions: u32,
    router: Router,
}

impl Members {
    pub fn set_status(&mut self, number: usize, status: Status) {
        self.statuses.entry(number).and_modify(|old| *old = status);
    }

    pub fn any_is(&self, wanted: &[Status]) -> bool {
        self.statuses.values().any(|status| wanted.contains(status))
    }

    /// Whether some replica takes new requests.
    pub fn is_open(&self) -> bool {
        self.serving.iter().any(|replica| !replica.is_draining.load(SeqCst))
    }

    /// Replaces any earlier start. The new one gets no requests yet.
    pub fn enrol(&mut self, number: usize, server: Server) -> Arc<Replica> {
        let requests = self.latest.remove(&number).map_or(0, |earlier| {
            self.end(&earlier);
            earlier.load().requests
        });
        self.admissions += 1;
        let replica = Arc::new(Replica::new(number, self.admissions, server.into(), requests));
        self.resumable.remove(&number);
        self.latest.insert(number, replica.clone());
        self.set_status(number, Status::Starting);
        replica
    }

    pub fn remove(&mut self, number: usize) {
        self.latest.get(&number).cloned().inspect(|replica| self.end(replica));
        self.resumable.remove(&number);
        self.set_status(number, Status::Down);
    }

    pub fn suspend(&mut self, number: usize) {
        if self.serving.iter().any(|replica| replica.number == number) {
            self.resumable.insert(number);
        }
        self.latest.get(&number).cloned().inspect(|replica| self.end(replica));
        self.set_status(number, Status::Suspended);
    }

    /// Like [`enrol`](Self::enrol), for the server that was suspended. `None` if it is serving.
    pub fn enrol_again(&mut self, number: usize) -> Result<Option<Arc<Replica>>, Error> {
        if self.serving.iter().any(|replica| replica.number == number) {
            return Ok(None);
        }
        let earlier = self.latest.get(&number).cloned();
        let Some(earlier) = earlier.clone().filter(|_| self.resumable.contains(&number)) else {
            let stale = earlier.and_then(|earlier| earlier.stale.get().cloned());
            let reason = stale.unwrap_or_else(|| "it was not suspended while it served".into());
            self.remove(number);
            return Err(Error::CannotResume { reason });
        };
        self.end(&earlier);
        self.admissions += 1;
        let replica = Arc::new(earlier.resumed(self.admissions));
        self.latest.insert(number, replica.clone());
        self.set_status(number, Status::Starting);
        Ok(Some(replica))
    }

    pub fn start_serving(&mut self, replica: &Arc<Replica>) {
        self.resumable.remove(&replica.number);
        self.serving.push(replica.clone());
        self.serving.sort_by_key(|replica| replica.number);
        self.set_status(replica.number, Status::Serving);
        self.recall_from_suspects();
    }

    pub fn end(&mut self, replica: &Replica) {
        self.serving.retain(|other| other.serial != replica.serial);
        self.set_status(replica.number, Status::Down);
        replica.end();
    }

    /// Requests leave a replica that makes no progress, if they have somewhere better to go.
    pub fn recall_from_suspects(&self) {
        let is_suspect = |replica: &&Arc<Replica>| *replica.suspect.borrow();
        if !self.serving.iter().all(|replica| is_suspect(&replica)) {
            self.serving.iter().filter(is_suspect).for_each(|replica| replica.recall());
        }
    }

    pub fn choose(&mut self, needs: &Needs) -> Choice {
        let may_take = |it: &&Arc<Replica>| {
            let is_open = !it.is_draining.load(SeqCst) || Some(it.serial) == needs.owner;
            is_open && !needs.tried.contains(&it.admission)
        };
        let untried = || self.serving.iter().filter(may_take);
        let is_settled = |replica: &&Arc<Replica>| !replica.is_changing.load(SeqCst);
        let owner = untried().find(|replica| Some(replica.serial) == needs.owner);
        let chosen = match (owner, needs.kind) {
            (Some(owner), Kind::Work) => Some(owner).filter(is_settled),
            (Some(owner), _) => Some(owner),
            // Monitoring must not disturb the rotation.
            (None, Kind::Monitoring) => {
                untried().min_by_key(|it| (it.is_doubtful(), !is_settled(it), it.load().in_flight))
            }
            (None, kind) => {
                let usable = untried().filter(|it| kind != Kind::Work || is_settled(it));
                let candidates = usable.map(|replica| Candidate {
                    serial: replica.serial,
                    in_flight: replica.load().in_flight,
                    doubtful: replica.is_doubtful() || !is_settled(&replica),
                    has_room: kind != Kind::Work || self.is_flushing || replica.has_room(),
                });
                let serial = self.router.choose(candidates.collect(), &needs.prefix);
                untried().find(|replica| Some(replica.serial) == serial)
            }
        };
        let may_start = || self.starts_on_demand || self.any_is(&MAY_SERVE_LATER);
        match chosen {
            Some(replica) => Choice::Now(replica.clone()),
            None if untried().next().is_some() => Choice::Later,
            None if needs.waits_for_start && may_start() => Choice::Later,
            None => Choice::Never,
        }
    }
}
