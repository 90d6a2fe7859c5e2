//! The nodes of one partition that a job could get.

use super::Ask;
use crate::slurm::gres;
use crate::slurm::records::{NodeRecord, Partition};
use crate::text::count;
use std::collections::{BTreeMap, HashSet};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Offer {
    /// Of the type that the job asks for.
    pub gpus: u32,
    /// No more than the node has memory for, under `--mem-per-cpu`.
    pub cpus: u32,
    pub memory_mb: u64,
    pub threads_per_core: u32,
    /// Named by `--nodelist`.
    pub required: bool,
}

pub struct Pool<'a> {
    pub partition: &'a Partition,
    pub offers: Vec<Offer>,
    kind: Option<String>,
    filtered: bool,
}

impl<'a> Pool<'a> {
    pub fn new(partition: &'a Partition, ask: &Ask) -> Self {
        let excluded: HashSet<&String> = ask.exclude.iter().collect();
        let required: HashSet<&String> = ask.nodelist.iter().collect();
        let allowed = |node: &&NodeRecord| {
            !excluded.contains(&node.name)
                && ask.constraint.as_deref().is_none_or(|features| may_satisfy(node, features))
        };
        let offer = |node: &NodeRecord| {
            let threads = if ask.whole_cores { node.threads_per_core } else { 1 };
            let memory_mb = node.memory_mb.min(partition.max_memory_per_node.unwrap_or(u64::MAX));
            let cpus = node.cpus.min(partition.max_cpus_per_node.unwrap_or(u32::MAX)) / threads;
            let with_memory = ask.memory_per_cpu.and_then(|each| memory_mb.checked_div(each));
            Offer {
                gpus: gres::total(&node.gpus, ask.gpu_kind()),
                cpus: with_memory.map_or(cpus, |most| most.min(cpus.into()) as u32),
                memory_mb,
                threads_per_core: node.threads_per_core / threads,
                required: required.contains(&node.name),
            }
        };
        let offers: Vec<Offer> = partition.nodes.iter().filter(allowed).map(offer).collect();
        let filtered = offers.len() < partition.nodes.len();
        Self { partition, offers, kind: ask.gpu_kind().map(String::from), filtered }
    }

    pub fn most_gpus(&self) -> u32 {
        let most = self.offers.iter().map(|offer| offer.gpus).max().unwrap_or(0);
        most.min(self.partition.max_gpus_per_node.unwrap_or(most))
    }

    /// "partition gpu has 4 nodes of 8 GPUs".
    pub fn describe(&self) -> String {
        let mut sizes = BTreeMap::new();
        for offer in self.offers.iter().filter(|offer| offer.gpus > 0) {
            *sizes.entry(offer.gpus).or_insert(0) += 1;
        }
        let gpu = self.kind.as_ref().map_or("GPU".into(), |kind| format!("{kind} GPU"));
        let size = |(gpus, nodes): (&u32, &u32)| {
            format!("{} of {}", count(nodes, "node"), count(gpus, &gpu))
        };
        let mut text = sizes.iter().rev().map(size).collect::<Vec<_>>().join(" and ");
        if sizes.is_empty() {
            text = format!("no {gpu}s");
        }
        if self.filtered {
            text += " that the job's constraints allow";
        }
        if let Some(most) = self.partition.max_gpus_per_node {
            text += &format!(", of which a job may use {most} a node");
        }
        if let Some(most) = self.partition.max_nodes {
            text += &format!(", at most {} a job", count(most, "node"));
        }
        format!("partition {} has {text}", self.partition.name)
    }
}

/// Evaluates `a&b` and `a|b`. Any node may satisfy a richer expression, which Slurm then decides.
fn may_satisfy(node: &NodeRecord, features: &str) -> bool {
    let has = |feature: &str| node.features.iter().any(|own| own == feature);
    match (features.contains(['&', ',']), features.contains('|')) {
        _ if features.contains(['[', '(', '*', '!']) => true,
        (true, true) => true,
        (false, true) => features.split('|').any(has),
        (_, false) => features.split(['&', ',']).all(has),
    }
}
