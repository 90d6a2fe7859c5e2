//! The nodes that a plan is made for, with examples of what their agents would report.

use crate::host::slurm::{self, Job};
use anyhow::{Result, bail};
use slurm_vllm_plan::network::Interface;
use slurm_vllm_plan::service::{Device, Host, Node, NodeReport};
use slurm_vllm_plan::slurm::records;
use slurm_vllm_plan::text::quoted;
use std::net::Ipv4Addr;

const MAX_NODES: usize = 16_384;
const MAX_GPUS: u32 = 64;

/// Names and GPU counts.
pub type Nodes = Vec<(String, u32)>;

/// `2x8`, or `8,8,4`, or `2x8,4`.
pub fn parse_cluster(text: &str) -> Result<Vec<u32>> {
    let mut nodes = Vec::new();
    for part in text.split([',', '+']) {
        let (count, gpus) = part.split_once(['x', 'X', '×', '*']).unwrap_or(("1", part));
        match (count.trim().parse::<usize>(), gpus.trim().parse()) {
            (Ok(count @ 1..), Ok(gpus @ 1..=MAX_GPUS)) if count <= MAX_NODES - nodes.len() => {
                nodes.extend(vec![gpus; count])
            }
            _ => bail!(
                "--cluster cannot be {}: give NODESxGPUS such as 2x8, or each node's GPUs such as 8,8,4 (at most {MAX_NODES} nodes of {MAX_GPUS})",
                quoted(text)
            ),
        }
    }
    Ok(nodes)
}

pub fn numbered(gpus: Vec<u32>) -> Nodes {
    gpus.into_iter().enumerate().map(|(at, gpus)| (format!("node{at}"), gpus)).collect()
}

/// The smallest that holds a replica of `width` GPUs.
pub fn of_extra_job(width: u32, gpus_a_node: u32) -> Nodes {
    let nodes = width.div_ceil(gpus_a_node);
    (0..nodes).map(|at| (format!("extra{at}"), width.div_ceil(nodes))).collect()
}

pub fn of_own_job() -> Result<Option<Nodes>> {
    let Some(job) = slurm::own_job() else {
        return Ok(None);
    };
    let holdings = Job::show(&job.to_string())?.holdings()?;
    Ok(Some(
        records::by_node(&holdings)?.into_iter().map(|(name, held)| (name, held.gpus)).collect(),
    ))
}

/// Addresses, ports and CPU counts stand in for those that the agents would report.
pub fn imagined(
    index: u32,
    (name, gpus): (String, u32),
    prefix: &str,
    memory: Option<u64>,
) -> Node {
    let address = Ipv4Addr::from_bits(Ipv4Addr::new(10, 0, 0, 1).to_bits() + index).into();
    let interface = Interface { name: "eth0".into(), address };
    let names = Vec::from_iter((0..gpus).map(|gpu| format!("{prefix}{gpu}")));
    let device = |name: &String| Device {
        index: name.clone(),
        uuid: String::new(),
        memory_mb: memory.unwrap_or(0) >> 20,
        users: Vec::new(),
    };
    let report = NodeReport {
        interfaces: vec![interface.clone()],
        devices: Some(names.iter().map(device).collect()),
        gpus_wide: names.clone(),
        gpus: names,
        cpus: gpus * 8,
        shared_memory_mb: u64::from(gpus) << 15,
        ..NodeReport::default()
    };
    Node { host: Host { name, gpus, memory_mb: u64::from(gpus) << 16 }, report, interface }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn clusters_are_read_in_each_spelling() {
        assert_eq!(parse_cluster("2X8").unwrap(), [8, 8]);
        assert_eq!(parse_cluster("2 x 8, 4").unwrap(), [8, 8, 4]);
        assert!(parse_cluster("99999999999x8").is_err());
    }

    proptest! {
        #![proptest_config(crate::host::seeded())]
        #[test]
        fn any_text_gives_a_bounded_cluster_or_an_error(text in "[0-9x, +]{0,12}") {
            if let Ok(nodes) = parse_cluster(&text) {
                prop_assert!((1..=MAX_NODES).contains(&nodes.len()) && !nodes.contains(&0));
            }
        }
    }
}
