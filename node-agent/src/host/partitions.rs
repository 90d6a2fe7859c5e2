//! Asks the controller for the nodes on which a job may run.

use crate::host::os::env;
use crate::host::site::Site;
use crate::host::slurm;
use anyhow::Result;
use slurm_vllm_plan::sizing::{self, Ask};
use slurm_vllm_plan::slurm::records::{NodeRecord, Partition};
use slurm_vllm_plan::text;
use std::collections::BTreeMap;
use std::sync::mpsc;
use std::time::Duration;

/// How long a submission waits for each answer.
const PATIENCE: Duration = Duration::from_secs(30);

/// The job's partitions with their nodes, or why this user cannot see them now.
pub fn find(ask: &Ask, site: &Site, slurm_bin: &str) -> Result<Result<Vec<Partition>, String>> {
    let scontrol = env::which("scontrol", Some(slurm_bin)).map_or("scontrol".into(), text::from_os);
    let listed = show(&scontrol, &["partition"]).and_then(|listing| {
        let config = show(&scontrol, &["config"])?;
        let all: Vec<_> =
            listing.lines().filter_map(|line| Partition::parse(line, &config)).collect();
        if all.is_empty() { Err("scontrol shows no partitions".into()) } else { Ok(all) }
    });
    let mut partitions = match listed {
        Ok(all) => sizing::partitions_for(ask, all)?,
        Err(cause) => return Ok(Err(cause)),
    };
    for partition in partitions.iter_mut().filter(|partition| !partition.hosts.is_empty()) {
        partition.nodes = match show(&scontrol, &["node", &partition.hosts]) {
            Ok(nodes) => nodes.lines().filter_map(NodeRecord::parse).collect(),
            Err(cause) => return Ok(Err(cause)),
        };
        if partition.nodes.is_empty() {
            return Ok(Err(format!("scontrol shows no nodes of {}", partition.name)));
        }
        partition.max_gpus_per_node =
            site.partitions.get(&partition.name).and_then(|settings| settings.gpus).map(u32::from);
    }
    Ok(Ok(partitions))
}

/// One line for the log, with the nodes that are alike counted together.
pub fn describe(partition: &Partition) -> String {
    let mut kinds = BTreeMap::<_, usize>::new();
    for node in &partition.nodes {
        let gpus: u32 = node.gpus.iter().map(|gpus| gpus.count).sum();
        *kinds.entry((gpus, node.cpus, node.memory_mb)).or_default() += 1;
    }
    let kinds = kinds.into_iter().map(|((gpus, cpus, memory), nodes)| {
        format!("{} with {gpus} GPUs, {cpus} CPUs and {memory} MB", text::count(nodes, "node"))
    });
    format!("partition {} has {}", partition.name, kinds.collect::<Vec<_>>().join("; "))
}

/// What `scontrol show` prints, or one line on why it does not.
fn show(scontrol: &str, what: &[&str]) -> Result<String, String> {
    let query = slurm::query(scontrol, &[&["--oneliner", "--all", "show"], what].concat());
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(query.and_then(slurm::Query::answer)));
    match receiver.recv_timeout(PATIENCE) {
        Ok(answer) => answer.map_err(|error| format!("{error:#}").replace('\n', "; ")),
        Err(_) => Err(format!("scontrol gave no answer in {} s", PATIENCE.as_secs())),
    }
}
