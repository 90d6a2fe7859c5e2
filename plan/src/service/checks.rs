//! Whether nodes can run their part of a service.

use super::{Device, Group, Node, Part, Pool};
use crate::ids::NodeId;
use crate::text::count;
use crate::{Result, refuse};
use std::collections::{BTreeMap, BTreeSet};

/// NCCL and vLLM's queues take some hundred megabytes of it between the GPUs of a node.
const LEAST_SHARED_MEMORY_MB: u64 = 512;
const LEAST_OPEN_FILES: u64 = 4096;

/// False if the group spans Slurm steps whose Slingshot networks cannot reach each other.
pub fn shares_a_network(group: &Group, pool: &Pool) -> bool {
    let networks = |part: &Part| {
        Some(BTreeSet::from_iter(pool[&part.node].report.step_networks.as_ref()?.split(',')))
    };
    let common = group.parts().filter_map(networks).reduce(|all, one| &all & &one);
    common.is_none_or(|common| !common.is_empty())
}

/// Fails on a node that cannot run its part, and returns warnings about those that may not.
pub(super) fn check_nodes(groups: &[&Group], pool: &Pool) -> Result<Vec<String>> {
    let mut used: BTreeMap<NodeId, Vec<&String>> = BTreeMap::new();
    for part in groups.iter().flat_map(|group| group.parts()).filter(|it| !it.gpus.is_empty()) {
        used.entry(part.node).or_default().extend(&part.gpus);
    }
    let mut warnings: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for (node, gpus) in used {
        let Node { host, report, .. } = &pool[&node];
        let mut warn = |warning: String| warnings.entry(warning).or_default().push(&host.name);
        for gpu in gpus.iter().filter(|gpu| report.devices.is_some() && !gpu.starts_with("MIG-")) {
            match report.device(gpu) {
                None => refuse!(
                    "{}: Slurm gave the job GPU {gpu}, but nvidia-smi does not list it; tell an administrator, and submit with --exclude={}",
                    host.name,
                    host.name
                ),
                Some(Device { users, .. })
                    if !users.is_empty() && !report.holders.contains_key(*gpu) =>
                {
                    warn(format!(
                        "GPU {gpu} is in use by {}; if that is a leftover, vLLM may run out of memory",
                        users.join(", ")
                    ))
                }
                Some(_) => {}
            }
        }
        if gpus.len() > 1 && report.shared_memory_mb < LEAST_SHARED_MEMORY_MB {
            warn(format!(
                "/dev/shm has {} MB free, too little for NCCL; clear it, or ask an administrator",
                report.shared_memory_mb
            ));
        }
        if (report.cpus as usize) < gpus.len() {
            warn(format!(
                "{} for {} will slow vLLM down; ask for --cpus-per-gpu=2 or more",
                count(report.cpus, "CPU"),
                count(gpus.len(), "GPU")
            ));
        }
        if report.open_files < LEAST_OPEN_FILES {
            warn(format!(
                "only {} files may be open, which limits connections; raise `ulimit -Hn`",
                report.open_files
            ));
        }
    }
    Ok(warnings
        .into_iter()
        .map(|(warning, nodes)| format!("warning: {}: {warning}", nodes.join(",")))
        .collect())
}

/// The memory of the groups' smallest GPU, among those whose node could tell.
pub(super) fn gpu_memory_bytes(groups: &[Group], pool: &Pool) -> Option<u64> {
    let devices = groups
        .iter()
        .flat_map(Group::parts)
        .flat_map(|part| part.gpus.iter().filter_map(|gpu| pool[&part.node].report.device(gpu)));
    devices.map(|device| device.memory_mb << 20).filter(|bytes| *bytes > 0).min()
}
