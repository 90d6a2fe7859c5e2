//! The variables that each task gets.

use crate::layout::Demand;
use crate::network::host_in_url;
use crate::options::Options;
use crate::placement::{self, Instance};
use crate::shape::Sizes;
use crate::slurm::hostlist;
use crate::text::quoted;
use crate::vllm::flags::Flags;
use crate::{Refusal, Result, refuse};
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

/// Where Slurm lists a task's GPUs, for NVIDIA, AMD and Intel.
pub const GPU_VARIABLES: [&str; 4] =
    ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"];

/// The GPUs that an environment shows. They are names, which may be UUIDs.
pub fn visible_gpus(variable: impl Fn(&str) -> Option<String>) -> Option<Vec<String>> {
    let list = GPU_VARIABLES.into_iter().find_map(variable)?;
    let names = list.split(',').map(str::trim);
    Some(names.filter(|name| !["", "NoDevFiles", "-1"].contains(name)).map(String::from).collect())
}

/// The variables to set so that a program sees only the first `count` of its GPUs.
pub fn keep_gpus(
    count: u32,
    variable: impl Fn(&str) -> Option<String>,
) -> Vec<(&'static str, String)> {
    let first = |name| {
        let list = variable(name)?;
        let gpus: Vec<&str> = list.split(',').collect();
        (gpus.len() > count as usize).then(|| (name, gpus[..count as usize].join(",")))
    };
    let mut changes: Vec<_> =
        GPU_VARIABLES.into_iter().chain(["GPU_DEVICE_ORDINAL"]).filter_map(first).collect();
    let on_node = variable("SLURM_GPUS_ON_NODE").and_then(|gpus| gpus.parse::<u32>().ok());
    changes.extend((on_node > Some(count)).then(|| ("SLURM_GPUS_ON_NODE", count.to_string())));
    changes
}

/// All that tasks need to know of their job. It is made once, as the user.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Table {
    pub job: u32,
    pub head: IpAddr,
    pub ray_port: u16,
    pub rpc_port: u16,
    /// Host lists, each with its GPUs a node.
    pub nodes: Vec<(String, u32)>,
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {} {} {}", self.job, self.head, self.ray_port, self.rpc_port)?;
        self.nodes.iter().try_for_each(|(hosts, gpus)| write!(f, " {hosts}={gpus}"))
    }
}

impl FromStr for Table {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self> {
        let row = |word: &str| {
            let (hosts, gpus) = word.split_once('=')?;
            Some((hosts.to_owned(), gpus.parse::<u8>().ok()?.into()))
        };
        let parse = || {
            let mut words = text.split_whitespace();
            Some(Self {
                job: words.next()?.parse().ok()?,
                head: words.next()?.parse().ok()?,
                ray_port: words.next()?.parse().ok()?,
                rpc_port: words.next()?.parse().ok()?,
                nodes: words.map(row).collect::<Option<_>>()?,
            })
        };
        parse().ok_or_else(|| Refusal::new(format!("{} is not a table of nodes", quoted(text))))
    }
}

/// One task of a step.
#[derive(Debug, Clone, Default)]
pub struct Task {
    pub node: String,
    pub local_id: u32,
    pub local_count: u32,
    pub gpus: Vec<String>,
    /// How many tasks the step has on each of its nodes.
    pub step: Vec<(String, u32)>,
}

impl Table {
    /// The names and GPU counts of the nodes that the options leave to vLLM.
    pub fn chosen_nodes(&self, options: &Options) -> Result<Vec<(String, u32)>> {
        let mut nodes = Vec::new();
        for (hosts, gpus) in &self.nodes {
            nodes.extend(hostlist::expand(hosts)?.into_iter().map(|name| (name, *gpus)));
            if nodes.len() > hostlist::MAX_HOSTS {
                refuse!("the job has more than {} nodes", hostlist::MAX_HOSTS);
            }
        }
        match &options.nodes {
            Some(choice) => choice.choose(&nodes, |(name, _)| name),
            None => Ok(nodes),
        }
    }

    /// Places the instances on [`Self::chosen_nodes`].
    pub fn instances(&self, options: &Options) -> Result<Vec<Instance>> {
        place(options, &self.chosen_nodes(options)?)
    }

    /// The variables that hold whether or not the instances fit.
    pub fn job_variables(&self, options: &Options) -> Vec<(&'static str, String)> {
        let sizes = Sizes::of_options(options);
        vec![
            ("HEAD_NODE_IP", self.head.to_string()),
            ("RAY_HEAD_NODE_IP", format!("{}:{}", host_in_url(self.head), self.ray_port)),
            ("SLURM_VLLM_RPC_PORT", self.rpc_port.to_string()),
            ("SLURM_VLLM_TP", sizes.shape.tp.to_string()),
            ("SLURM_VLLM_PP", sizes.pp.to_string()),
        ]
    }

    pub fn task_variables(
        &self,
        options: &Options,
        task: &Task,
    ) -> Result<Vec<(&'static str, String)>> {
        let nodes = self.chosen_nodes(options)?;
        let instances = place_for_step(options, &nodes, &task.step)?;
        let node = nodes.iter().position(|(name, _)| *name == task.node);
        let here: Vec<_> = instances
            .iter()
            .enumerate()
            .filter_map(|(rank, parts)| Some((rank, parts.iter().find(|s| Some(s.node) == node)?)))
            .collect();
        let start = here.first().map_or(instances.len(), |(rank, _)| *rank);

        // Tasks divide the node's instances and GPUs among them in order.
        let (id, tasks) = (task.local_id as usize, task.local_count.max(1) as usize);
        let portion = |total: usize| {
            let first = id * total / tasks;
            first..((id + 1) * total / tasks).max(first + 1).min(total)
        };
        let local = portion(here.len());
        let used = here.last().map_or(0, |(_, part)| part.gpus.end as usize);
        let positions = match here.len().checked_div(tasks) {
            Some(1..) => {
                here[local.start].1.gpus.start as usize..here[local.end - 1].1.gpus.end as usize
            }
            _ => portion(used),
        };
        // Where Slurm has already bound GPUs to the task, those are its own.
        let bound = node.is_some_and(|node| task.gpus.len() < nodes[node].1 as usize);
        let gpus = match task.gpus.get(positions) {
            Some(gpus) if !bound => gpus,
            _ => &task.gpus[..],
        };
        let role = match (here.first(), local.start) {
            (None, _) => "idle",
            (Some((0, part)), 0) if id == 0 && **part == instances[0][0] => "head",
            _ => "worker",
        };
        Ok(vec![
            ("DP_SIZE", instances.len().to_string()),
            ("DP_SIZE_LOCAL", here.len().to_string()),
            ("DP_START_RANK", start.to_string()),
            ("DP_RANK", (start + local.start).to_string()),
            ("DP_RANK_LOCAL", local.start.to_string()),
            ("SLURM_VLLM_ROLE", role.into()),
            ("SLURM_VLLM_GPUS", gpus.join(",")),
            ("SLURM_VLLM_NODES", nodes.len().to_string()),
        ])
    }
}

/// A table is made before any server is seen, so only the options count. It takes Ray to be
/// installed, and so refuses only what planning is sure to refuse.
fn place(options: &Options, nodes: &[(String, u32)]) -> Result<Vec<Instance>> {
    let gpus: Vec<u32> = nodes.iter().map(|(_, gpus)| *gpus).collect();
    let shape = Sizes::of_options(options).shape;
    Demand { options, flags: &Flags::default(), shape }.place(&gpus, true)
}

/// With one task an instance, the instances go where Slurm put the tasks, if they fit there.
fn place_for_step(
    options: &Options,
    nodes: &[(String, u32)],
    step: &[(String, u32)],
) -> Result<Vec<Instance>> {
    let (placed, width) = (place(options, nodes)?, Sizes::of_options(options).shape.width);
    let tasks_on: std::collections::HashMap<_, _> = step.iter().cloned().collect();
    let tasks: Vec<u32> =
        nodes.iter().map(|(name, _)| tasks_on.get(name).copied().unwrap_or(0)).collect();
    let one_each =
        placed.len() > 1 && tasks.iter().map(|n| *n as usize).sum::<usize>() == placed.len();
    let fit = tasks.iter().zip(nodes).all(|(tasks, (_, gpus))| *tasks <= gpus / width);
    Ok(if one_each && fit { placement::with_counts(width, &tasks) } else { placed })
}
