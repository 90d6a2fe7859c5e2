//! Keeping the weights, adapters and sleep state the same on all replicas that take requests.

pub mod admission;
pub mod broadcast;
pub mod transfer;

use std::sync::Arc;

use tokio::sync::{Mutex, MutexGuard};

use crate::fleet::{Fleet, Status};
use crate::journal::Journal;
use crate::journal::change::Effect;
use crate::journal::files::Files;

pub struct SharedState {
    fleet: Arc<Fleet>,
    files: Arc<dyn Files>,
    /// Held throughout a state change or an admission, so that every replica sees one order.
    journal: Mutex<Journal>,
}

impl SharedState {
    pub fn new(fleet: Arc<Fleet>, files: Arc<dyn Files>, journal: Journal) -> SharedState {
        SharedState { fleet, files, journal: journal.into() }
    }

    /// Until a server has been admitted, the files are whatever the next one to start will find.
    pub async fn note_files(&self) {
        let mut journal = self.journal.lock().await;
        if !journal.has_admitted {
            *journal = Journal::new(&*self.files).await;
        }
    }

    /// Waits for other changes, and for the replicas that this one must not leave out.
    async fn turn(&self, effect: Effect) -> MutexGuard<'_, Journal> {
        let awaited: &[Status] = match effect {
            // No replica can join after these, so even one that is about to restart is awaited.
            Effect::Rpc | Effect::Weights => &[Status::Starting, Status::Down],
            // A starting replica would read files that are being replaced, or take the GPU memory
            // that a sleep frees for the caller.
            Effect::Reload | Effect::Sleep => &[Status::Starting],
            _ => &[],
        };
        loop {
            let journal = self.journal.lock().await;
            if journal.is_closed() || !self.fleet.any_is(awaited) {
                return journal;
            }
            drop(journal);
            self.fleet.until_none_is(awaited).await;
        }
    }
}
