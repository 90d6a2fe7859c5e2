//! What a job asks Slurm for, before sizing.

use super::pool::Offer;
use crate::slurm::gres::{self, Gpus};
use crate::slurm::hostlist;
use crate::text::quoted;
use crate::{Result, refuse};
use std::collections::{BTreeMap, BTreeSet};

/// The options that say how large a job is.
const SIZES: [&str; 15] = [
    "nodes",
    "ntasks",
    "ntasks-per-node",
    "ntasks-per-gpu",
    "gres",
    "gpus",
    "gpus-per-node",
    "gpus-per-task",
    "gpus-per-socket",
    "tres-per-task",
    "cpus-per-task",
    "cpus-per-gpu",
    "mem",
    "mem-per-cpu",
    "mem-per-gpu",
];

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Ask {
    /// From `srun` or `salloc`, whose command is not told apart from what was added.
    pub is_interactive: bool,
    /// The fewest and the most nodes.
    pub(super) nodes: Option<(u32, u32)>,
    /// The nodes that Slurm would have given: it cuts `-N2 -n1` to one.
    nodes_as_read: Option<u32>,
    /// With no node count: the fewest nodes that hold the totals of tasks and GPUs.
    nodes_for_totals: u32,
    pub(super) ntasks: Option<u32>,
    pub(super) ntasks_per_node: Option<u32>,
    pub(super) ntasks_per_gpu: Option<u32>,
    pub(super) gres: Option<Gpus>,
    /// The entries of `--gres` that are not GPUs.
    pub(super) other_gres: Vec<String>,
    pub(super) gpus: Option<Gpus>,
    pub(super) gpus_per_node: Option<Gpus>,
    pub(super) gpus_per_task: Option<Gpus>,
    /// GPUs a node, asked for in a spelling that sizing does not rewrite. Shards count as one.
    pub(super) fixed_gpus: Option<Gpus>,
    pub(super) cpus_per_task: Option<u32>,
    pub(super) cpus_per_gpu: Option<u32>,
    pub(super) min_cpus: bool,
    pub(super) memory_mb: Option<u64>,
    pub(super) memory_per_cpu: Option<u64>,
    pub(super) memory_per_gpu: Option<u64>,
    pub(super) exclusive: bool,
    pub(super) whole_cores: bool,
    pub(super) no_kill: bool,
    pub(super) partition: Option<String>,
    pub(super) constraint: Option<String>,
    pub(super) nodelist: Vec<String>,
    pub(super) exclude: Vec<String>,
    /// The options on the command line, which are never changed.
    pub(super) typed: BTreeSet<&'static str>,
    /// The options that give a size, as they were written.
    written: Vec<(&'static str, String)>,
}

impl Ask {
    /// `current` holds every option that is set, as Slurm reads it back; `typed` those on the
    /// command line, as they were written.
    pub fn new(
        current: &BTreeMap<String, String>,
        typed: &BTreeMap<&'static str, String>,
    ) -> Result<Self> {
        let text = |name: &str| current.get(name).map(String::as_str);
        let number = |name: &str| text(name)?.parse::<u32>().ok().filter(|number| *number > 0);
        let gpus =
            |name: &str| one_kind(name, text(name)?.split(',').filter_map(Gpus::parse).collect());
        let entries = |name: &str| one_kind(name, gres::gpus_in(text(name)?));
        let hosts = |name: &str| hostlist::expand(text(name).unwrap_or(""));
        let nodes_as_read = text("nodes").and_then(node_range);
        let mut ask = Self {
            is_interactive: false,
            nodes: typed.get("nodes").and_then(|text| node_range(text)).or(nodes_as_read),
            nodes_as_read: nodes_as_read.map(|(least, _)| least),
            nodes_for_totals: 1,
            ntasks: number("ntasks"),
            ntasks_per_node: number("ntasks-per-node"),
            ntasks_per_gpu: number("ntasks-per-gpu"),
            gres: entries("gres").transpose()?,
            other_gres: gres::entries(text("gres").unwrap_or(""))
                .filter(|entry| Gpus::from_entry(entry).is_none() && gres::bare(entry) != "none")
                .map(|entry| gres::bare(entry).to_owned())
                .collect(),
            gpus: gpus("gpus").transpose()?,
            gpus_per_node: gpus("gpus-per-node").transpose()?,
            gpus_per_task: gpus("gpus-per-task").transpose()?,
            fixed_gpus: None,
            cpus_per_task: number("cpus-per-task"),
            cpus_per_gpu: number("cpus-per-gpu"),
            min_cpus: text("mincpus").is_some(),
            memory_mb: text("mem").map(megabytes),
            memory_per_cpu: text("mem-per-cpu").map(megabytes),
            memory_per_gpu: text("mem-per-gpu").map(megabytes),
            exclusive: text("exclusive") == Some("exclusive"),
            whole_cores: text("hint") == Some("nomultithread")
                || number("threads-per-core") == Some(1),
            no_kill: text("no-kill").is_some(),
            partition: text("partition").map(String::from),
            constraint: text("constraint").map(String::from),
            nodelist: hosts("nodelist")?,
            exclude: hosts("exclude")?,
            typed: typed.keys().copied().collect(),
            written: SIZES
                .iter()
                .filter_map(|name| {
                    let value = typed.get(name).map(String::as_str).or(text(name))?;
                    let entries: Vec<&str> = gres::entries(value).map(gres::bare).collect();
                    Some((*name, format!("--{name}={}", entries.join(","))))
                })
                .collect(),
        };
        if let Some(per_socket) = gpus("gpus-per-socket").transpose()? {
            let count = per_socket.count.saturating_mul(number("sockets-per-node").unwrap_or(1));
            ask.fixed_gpus = Some(Gpus { count, ..per_socket });
        } else if let (None, Some(per_task)) =
            (&ask.gpus_per_task, entries("tres-per-task").transpose()?)
        {
            let count = per_task.count.saturating_mul(ask.tasks_a_node());
            ask.fixed_gpus = Some(Gpus { count, ..per_task });
        }
        let lists = ["gres", "tres-per-task"].into_iter().filter_map(text);
        if ask.gpus_a_node().is_none() && lists.flat_map(gres::entries).any(is_part_of_a_gpu) {
            // Slurm refuses whole GPUs beside parts of one.
            ask.fixed_gpus = Some(Gpus { kind: None, count: 1 });
        }
        Ok(ask)
    }

    pub(super) fn is_typed(&self, name: &str) -> bool {
        self.typed.contains(name)
    }

    /// The same job, knowing how many of these nodes Slurm would have spread it over.
    pub(super) fn spread_over<'a>(&self, offers: impl Iterator<Item = &'a Offer>) -> Self {
        let nodes = |offer: &Offer| {
            let by_gpus = self.gpus_per_task.as_ref().and_then(|n| offer.gpus.checked_div(n.count));
            let by_share = self.ntasks_per_gpu.map(|each| each.saturating_mul(offer.gpus));
            let by_cpus = offer.cpus / self.cpus_per_task.unwrap_or(1);
            let tasks = by_gpus.into_iter().chain(by_share).fold(by_cpus, u32::min);
            let gpus = self.gpus.as_ref().map_or(1, |all| all.count);
            (tasks > 0 && offer.gpus > 0)
                .then(|| self.ntasks.unwrap_or(1).div_ceil(tasks).max(gpus.div_ceil(offer.gpus)))
        };
        Self { nodes_for_totals: offers.filter_map(nodes).min().unwrap_or(1), ..self.clone() }
    }

    /// The same job, as if its script had said it all.
    pub(super) fn with_nothing_typed(&self) -> Self {
        Self { typed: BTreeSet::new(), ..self.clone() }
    }

    /// `flags`, and then the typed sizes that they do not replace.
    pub(super) fn with_typed_sizes(&self, mut flags: Vec<String>) -> Vec<String> {
        for (name, option) in self.written.iter().filter(|(name, _)| self.is_typed(name)) {
            if !flags.iter().any(|flag| flag.starts_with(&format!("--{name}="))) {
                flags.push(option.clone());
            }
        }
        flags
    }

    /// The same job with nothing said about its size, but for the GPU type.
    pub(super) fn without_sizes(&self) -> Self {
        Self {
            gres: Some(Gpus { kind: self.gpu_kind().map(String::from), count: 0 }),
            other_gres: self
                .other_gres
                .iter()
                .filter(|entry| !is_part_of_a_gpu(entry))
                .cloned()
                .collect(),
            exclusive: self.exclusive,
            whole_cores: self.whole_cores,
            partition: self.partition.clone(),
            constraint: self.constraint.clone(),
            nodelist: self.nodelist.clone(),
            exclude: self.exclude.clone(),
            ..Self::default()
        }
    }

    pub(super) fn describe(&self) -> String {
        let options: Vec<&str> = self.written.iter().map(|(_, option)| option.as_str()).collect();
        if options.is_empty() { "the job's options".into() } else { options.join(" ") }
    }

    pub fn gpu_kind(&self) -> Option<&str> {
        [&self.gres, &self.gpus_per_node, &self.gpus_per_task, &self.gpus, &self.fixed_gpus]
            .into_iter()
            .find_map(|gpus| gpus.as_ref()?.kind.as_deref())
    }

    /// The job's nodes, and its GPUs on each. A node that is taken whole has `all_gpus`.
    pub fn size(&self, all_gpus: u32) -> (u32, u32) {
        let gpus = if self.exclusive { Some(all_gpus) } else { self.gpus_a_node() };
        (self.typed_or_script_nodes(), gpus.unwrap_or(0))
    }

    /// The fewest nodes that the options imply, typed ones first.
    pub(super) fn typed_or_script_nodes(&self) -> u32 {
        let by_tasks = self.ntasks.zip(self.ntasks_per_node).map(|(all, each)| all.div_ceil(each));
        let each = self.gres.as_ref().or(self.gpus_per_node.as_ref()).filter(|each| each.count > 0);
        let by_gpus =
            self.gpus.as_ref().zip(each).map(|(all, each)| all.count.div_ceil(each.count));
        let stated = self.nodes.map(|(least, _)| least).or(by_tasks).or(by_gpus);
        stated.unwrap_or(self.nodes_for_totals).max(self.nodelist.len() as u32).max(1)
    }

    /// The nodes that the job would have had without us.
    pub(super) fn nodes_before(&self) -> u32 {
        self.nodes_as_read.unwrap_or(self.typed_or_script_nodes())
    }

    pub(super) fn tasks_before(&self) -> u32 {
        let by_gpus = self.ntasks_per_gpu.zip(self.gpus_a_node());
        let each = by_gpus.map_or(self.tasks_a_node(), |(each, gpus)| each.saturating_mul(gpus));
        self.ntasks.unwrap_or(self.nodes_before().saturating_mul(each))
    }

    pub(super) fn tasks_a_node(&self) -> u32 {
        let shared = self.ntasks.map(|all| all.div_ceil(self.typed_or_script_nodes()));
        self.ntasks_per_node.or(shared).unwrap_or(1)
    }

    /// GPUs a node as the job stands, rounding an uneven total up.
    pub(super) fn gpus_a_node(&self) -> Option<u32> {
        let count = |gpus: &Option<Gpus>| gpus.as_ref().map(|gpus| gpus.count);
        let nodes = self.typed_or_script_nodes();
        let spellings = [
            ("gres", count(&self.gres)),
            ("gpus-per-node", count(&self.gpus_per_node)),
            (
                "gpus-per-task",
                count(&self.gpus_per_task).map(|n| n.saturating_mul(self.tasks_a_node())),
            ),
            ("gpus", count(&self.gpus).map(|all| all.div_ceil(nodes))),
            ("", count(&self.fixed_gpus)),
            (
                "",
                self.ntasks_per_gpu
                    .zip(self.ntasks)
                    .map(|(each, all)| all.div_ceil(each).div_ceil(nodes)),
            ),
        ];
        let given =
            spellings.into_iter().filter_map(|(name, n)| Some((name, n.filter(|n| *n > 0)?)));
        given.min_by_key(|(name, _)| !self.is_typed(name)).map(|(_, count)| count)
    }
}

fn is_part_of_a_gpu(entry: &str) -> bool {
    matches!(gres::bare(entry).split([':', '=']).next(), Some("shard" | "mps"))
}

fn one_kind(name: &str, list: Vec<Gpus>) -> Option<Result<Gpus>> {
    match &list[..] {
        [] => None,
        [only] => Some(Ok(only.clone())),
        _ => Some((|| {
            refuse!(
                "{} names several GPU types, but vLLM needs one; keep one",
                quoted(&format!("--{name}"))
            )
        })()),
    }
}

/// `2`, `2-4`, or a list of sizes such as `2,4,8`.
fn node_range(text: &str) -> Option<(u32, u32)> {
    let bounds = text.split(':').next()?.split(['-', ',']);
    let bounds: Vec<u32> = bounds.map(|bound| bound.trim().parse().ok()).collect::<Option<_>>()?;
    let least = (*bounds.first()?).max(1);
    Some((least, (*bounds.last()?).max(least)))
}

/// A size such as `64G`; zero, which means all of the node, for anything else.
fn megabytes(text: &str) -> u64 {
    let (number, unit) =
        text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let factor = match unit.to_ascii_uppercase().trim_end_matches('B') {
        "K" => 1.0 / 1024.0,
        "" | "M" => 1.0,
        "G" => 1024.0,
        "T" => 1024.0 * 1024.0,
        _ => 0.0,
    };
    (number.parse::<f64>().unwrap_or(0.0) * factor).ceil() as u64
}
