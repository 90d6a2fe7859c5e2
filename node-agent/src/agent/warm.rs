//! Shortens a start on this node. Nothing here can fail one.

use super::survey::Hardware;
use crate::host::os::env;
use slurm_vllm_control::messages::{LaunchId, Warm};
use slurm_vllm_plan::service::Launch;
use slurm_vllm_warmup::cache::{self, Store};
use slurm_vllm_warmup::{cpus, read_ahead};
use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::timeout;

const MAX_COMPILE_CACHES: u64 = 20 << 30;
const MAX_BYTECODE: u64 = 2 << 30;
/// Compiling afresh takes minutes, but a start must not hang on the cache's file system.
const SEED_TIME: Duration = Duration::from_secs(60);
const PUBLISH_TIME_AT_END: Duration = Duration::from_secs(3);

pub struct Warmup {
    /// The user's folder for what later jobs reuse.
    cache_dir: Option<PathBuf>,
    reading: Option<read_ahead::Handle>,
    /// The key and the folder of each launch that compiles in one of its own.
    caches: HashMap<LaunchId, (String, PathBuf)>,
    published: HashSet<String>,
    publishing: JoinSet<()>,
}

impl Warmup {
    pub fn new(cache_dir: Option<&str>) -> Self {
        Self {
            cache_dir: cache_dir.map(env::path),
            reading: None,
            caches: HashMap::new(),
            published: HashSet::new(),
            publishing: JoinSet::new(),
        }
    }

    fn store(&self) -> Option<Store> {
        Some(Store {
            root: self.cache_dir.as_ref()?.join("compiled"),
            max_bytes: MAX_COMPILE_CACHES,
        })
    }

    pub fn read_ahead(&mut self, weights: Warm) {
        let Warm { files, stages, pp, memory_bytes, vllm_prefetches } = weights;
        let files = files.into_iter().map(|(path, size)| (env::path(&path), size)).collect();
        self.reading = Some(read_ahead::start(read_ahead::Job {
            files,
            stages,
            pp,
            memory_bytes,
            vllm_prefetches,
        }));
    }

    /// Fills the launch's own compile cache from the last good one; the launch waits for that.
    pub fn seed_cache(
        &mut self,
        id: LaunchId,
        launch: &Launch,
    ) -> impl Future<Output = ()> + use<> {
        let seeding = launch.cache.as_ref().zip(self.store()).map(|(own, store)| {
            let (key, folder) = (cache::key(&[&own.key]), env::path(&own.folder));
            self.caches.insert(id, (key.clone(), folder.clone()));
            spawn_blocking(move || store.seed(&key, &folder))
        });
        async move {
            if let Some(seeding) = seeding {
                let _ = timeout(SEED_TIME, seeding).await;
            }
        }
    }

    /// What a launch has compiled on its way to a token is good for the next start.
    pub fn serving(&mut self, id: LaunchId) {
        self.reading = None;
        let own = self.caches.remove(&id).filter(|(key, _)| self.published.insert(key.clone()));
        if let Some(((key, folder), store)) = own.zip(self.store()) {
            self.publishing.spawn_blocking(move || drop(store.publish(&key, &folder)));
        }
        if let (Some(folder), 0, 0) = (self.cache_dir.clone(), id.group.0, id.index) {
            spawn_blocking(move || cache::trim(&folder.join("bytecode"), MAX_BYTECODE));
        }
    }

    pub async fn finish(&mut self) {
        let _ = timeout(PUBLISH_TIME_AT_END, std::mem::take(&mut self.publishing).join_all()).await;
    }
}

/// The CPUs for an engine with `gpus`, out of the job's on this node.
pub fn cpus_for(gpus: &[String], hardware: &Hardware) -> Vec<usize> {
    let by_node_number = if hardware.gpus_wide.len() == hardware.gpus.len() {
        &hardware.gpus_wide
    } else {
        &hardware.gpus
    };
    let neighbours: Vec<_> = by_node_number.iter().map(|gpu| cpus::gpu_neighbours(gpu)).collect();
    let shares = hardware.gpus.iter().zip(cpus::divide(&cpus::cores(), &neighbours));
    shares.filter(|(gpu, _)| gpus.contains(gpu)).flat_map(|(_, cpus)| cpus).collect()
}
