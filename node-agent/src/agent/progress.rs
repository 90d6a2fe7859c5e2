//! Sends the heartbeat, with the starting launches that have printed news or read something.

use super::{HEARTBEAT, Outbox};
use crate::host::os::processes::{self, Tree};
use crate::host::ticks;
use crate::invocation::container::door;
use nix::unistd::Pid;
use slurm_vllm_control::messages::{FromAgent, LaunchId};
use slurm_vllm_plan::vllm::news::News;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tokio::time::Instant;

/// In a second. A process that only waits still reads a few bytes from its event descriptors.
const LEAST_BYTES: u64 = 4096;
/// One that tries again and again may read its settings and certificates each time.
const LEAST_BYTES_WHILE_REPEATING: u64 = 4 << 20;

struct Watched {
    keeper: Pid,
    /// Ray's daemons read `/proc` all the time; only its workers load a model.
    only_ray_workers: bool,
    last_read: u64,
    moved: bool,
    news: News,
    /// Whether its last line was no news.
    is_repeating: bool,
}

#[derive(Clone, Default)]
pub struct Progress(Arc<Mutex<HashMap<LaunchId, Watched>>>);

impl Progress {
    /// Measures what the launches have read once in each `period`.
    pub fn start(outbox: Outbox, period: Duration) -> Self {
        let progress = Self::default();
        let own = progress.clone();
        tokio::spawn(async move {
            let mut beats = ticks(Instant::now(), HEARTBEAT);
            loop {
                beats.tick().await;
                let moved = own
                    .watched()
                    .iter_mut()
                    .filter_map(|(id, watched)| std::mem::take(&mut watched.moved).then_some(*id))
                    .collect();
                let _ = outbox.send(FromAgent::Heartbeat(moved));
            }
        });
        let own = progress.clone();
        tokio::spawn(async move {
            let mut periods = ticks(Instant::now() + period, period);
            loop {
                periods.tick().await;
                if !own.watched().is_empty() {
                    // Reading /proc can block on a process that waits for storage.
                    let own = own.clone();
                    let _ = tokio::task::spawn_blocking(move || own.measure(period)).await;
                }
            }
        });
        progress
    }

    fn watched(&self) -> MutexGuard<'_, HashMap<LaunchId, Watched>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn watch(&self, id: LaunchId, keeper: Pid, only_ray_workers: bool) {
        let (last_read, moved, news, is_repeating) = Default::default();
        let watched = Watched { keeper, only_ray_workers, last_read, moved, news, is_repeating };
        self.watched().insert(id, watched);
    }

    pub fn forget(&self, id: LaunchId) {
        self.watched().remove(&id);
    }

    pub fn printed(&self, id: LaunchId, line: &str) {
        if let Some(watched) = self.watched().get_mut(&id) {
            watched.is_repeating = !watched.news.is_in(line);
            watched.moved |= !watched.is_repeating;
        }
    }

    fn measure(&self, period: Duration) {
        let launches: Vec<_> =
            self.watched().iter().map(|(id, w)| (*id, w.keeper, w.only_ray_workers)).collect();
        let tree = Tree::now();
        for (id, keeper, only_ray_workers) in launches {
            let counts = |pid: &Pid| !only_ray_workers || processes::name(*pid).contains("::");
            let inside = tree.children(keeper).into_iter().filter_map(door::inside_of);
            let all = inside.chain([keeper]).flat_map(|root| tree.descendants(root));
            let read: u64 = all.filter(counts).map(processes::bytes_read).sum();
            if let Some(watched) = self.watched().get_mut(&id) {
                let least =
                    if watched.is_repeating { LEAST_BYTES_WHILE_REPEATING } else { LEAST_BYTES };
                watched.moved |= read >= watched.last_read + least * period.as_secs();
                watched.last_read = read;
            }
        }
    }
}
