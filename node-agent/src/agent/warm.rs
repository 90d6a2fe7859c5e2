//! Shortens a start on this node. Nothing here can fail one.

use super::survey::Hardware;
use crate::os::env::{self, Environment};
use crate::wire::{LaunchId, Warm};
use slurm_vllm_plan::service::Launch;
use slurm_vllm_warmup::{cpus, read_ahead};

#[derive(Default)]
pub struct Warmth {
    reading: Option<read_ahead::Handle>,
}

impl Warmth {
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

    pub fn seed_cache(
        &mut self,
        _: LaunchId,
        _: &Launch,
        _: &Environment,
    ) -> impl Future<Output = ()> + use<> {
        async {}
    }

    pub fn serving(&mut self, _: LaunchId) {
        self.reading = None;
    }

    pub async fn finish(&mut self) {}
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
