//! The output of `scontrol show`.

use super::gres::{self, Gpus};
use super::hostlist;
use crate::{Result, refuse};

/// The value of `KEY=` among the words of a record.
pub fn field<'a>(record: &'a str, key: &str) -> Option<&'a str> {
    let value = |word: &'a str| word.strip_prefix(key)?.strip_prefix('=');
    record.split_whitespace().find_map(value).filter(|value| *value != "(null)")
}

/// The value of a `KEY=` that has a line to itself, such as a path, which may hold spaces.
pub fn line_field<'a>(record: &'a str, key: &str) -> Option<&'a str> {
    record.lines().find_map(|line| line.trim_start().strip_prefix(key)?.strip_prefix('='))
}

fn number<T: std::str::FromStr>(record: &str, key: &str) -> Option<T> {
    field(record, key)?.parse().ok()
}

/// What a job holds on each of some nodes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Holding {
    /// The nodes, as a host list.
    pub hosts: String,
    pub gpus: u32,
    pub memory_mb: u64,
}

/// Reads `scontrol --details show job`.
pub fn holdings(job: &str) -> Result<Vec<Holding>> {
    let lines = job.lines().filter(|line| line.trim_start().starts_with("Nodes="));
    let least = is_part_of_a_gpu(&other_gres(job)).into();
    let holdings: Vec<Holding> = lines
        .filter(|line| field(line, "CPU_IDs").is_some())
        .filter_map(|line| {
            Some(Holding {
                hosts: field(line, "Nodes")?.into(),
                gpus: gres::total(&gres::gpus_in(field(line, "GRES").unwrap_or("")), None)
                    .max(least),
                memory_mb: number(line, "Mem").unwrap_or(0),
            })
        })
        .collect();
    match (holdings.is_empty(), field(job, "NodeList").filter(|hosts| !hosts.is_empty())) {
        (false, _) => Ok(holdings),
        (true, Some(hosts)) if field(job, "JobState") == Some("RUNNING") => {
            let gpus = gpus_asked_for_each_node(job)?.max(least);
            Ok(vec![Holding { hosts: hosts.into(), gpus, memory_mb: 0 }])
        }
        (true, _) => refuse!(
            "the job holds no nodes; it is {}",
            field(job, "JobState").unwrap_or("not running")
        ),
    }
}

/// For a job that is shown without its details.
fn gpus_asked_for_each_node(job: &str) -> Result<u32> {
    let asked = |key| gres::total(&gres::gpus_in(field(job, key).unwrap_or("")), None);
    let for_tasks = |tasks: u32| asked("TresPerTask").saturating_mul(tasks);
    let tasks_each = field(job, "NtasksPerN:B:S:C").and_then(|all| all.split(':').next());
    let each =
        asked("TresPerNode").max(for_tasks(tasks_each.map_or(0, |n| n.parse().unwrap_or(0))));
    let in_all = asked("TresPerJob").max(for_tasks(number(job, "NumTasks").unwrap_or(1)));
    match number(job, "NumNodes") {
        Some(1) => Ok(each.max(in_all)),
        _ if each == 0 && in_all > 0 => refuse!(
            "Slurm does not show how this job's GPUs are spread over its nodes, as under PrivateData=nodes in older releases; ask for them with --gres=gpu:N"
        ),
        _ => Ok(each),
    }
}

/// What a job has on each node that is not a whole GPU, as `nic:1`.
pub fn other_gres(job: &str) -> Vec<String> {
    let entries = gres::entries(field(job, "TresPerNode").unwrap_or(""));
    entries
        .filter(|entry| Gpus::from_entry(entry).is_none())
        .map(|entry| gres::bare(entry).replace('=', ":"))
        .filter(|entry| entry != "none")
        .collect()
}

/// Whether these give a job a part of one GPU on each node.
pub fn is_part_of_a_gpu(other_gres: &[String]) -> bool {
    other_gres.iter().any(|entry| matches!(entry.split(':').next(), Some("shard" | "mps")))
}

/// Each node of `holdings` by name, in the job's order.
pub fn by_node(holdings: &[Holding]) -> Result<Vec<(String, &Holding)>> {
    let mut nodes = Vec::new();
    for holding in holdings {
        nodes.extend(hostlist::expand(&holding.hosts)?.into_iter().map(|name| (name, holding)));
    }
    Ok(nodes)
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeRecord {
    pub name: String,
    /// What jobs can use of the node's CPUs and memory.
    pub cpus: u32,
    pub memory_mb: u64,
    pub threads_per_core: u32,
    pub gpus: Vec<Gpus>,
    pub features: Vec<String>,
    /// As `uname -m` has it; unknown until the node has registered.
    pub architecture: Option<String>,
}

impl NodeRecord {
    /// Reads one line of `scontrol --oneliner show node`.
    pub fn parse(line: &str) -> Option<Self> {
        let features = field(line, "AvailableFeatures").unwrap_or("");
        let memory: u64 = number(line, "RealMemory")?;
        let node = Self {
            name: field(line, "NodeName")?.into(),
            cpus: number(line, "CPUEfctv").or_else(|| number(line, "CPUTot"))?,
            memory_mb: memory.saturating_sub(number(line, "MemSpecLimit").unwrap_or(0)),
            threads_per_core: number(line, "ThreadsPerCore").unwrap_or(1).max(1),
            gpus: gres::gpus_in(field(line, "Gres").unwrap_or("")),
            features: features.split(',').map(String::from).collect(),
            architecture: field(line, "Arch").map(String::from),
        };
        (!field(line, "State")?.starts_with("FUTURE")).then_some(node)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Partition {
    pub name: String,
    pub is_default: bool,
    /// Its nodes as a host list, and then in full.
    pub hosts: String,
    pub nodes: Vec<NodeRecord>,
    pub min_nodes: u32,
    pub max_nodes: Option<u32>,
    /// From the site's settings: the most GPUs a node that sizing asks for.
    pub max_gpus_per_node: Option<u32>,
    pub max_cpus_per_node: Option<u32>,
    pub max_memory_per_node: Option<u64>,
    pub max_memory_per_cpu: Option<u64>,
    /// The CPUs, and the megabytes, that the site gives with each GPU.
    pub default_cpus_per_gpu: Option<u64>,
    pub default_memory_per_gpu: Option<u64>,
}

impl Partition {
    /// Reads one line of `scontrol --oneliner show partition`, with `scontrol show config`.
    pub fn parse(line: &str, config: &str) -> Option<Self> {
        let default = |name| {
            [line, config].into_iter().find_map(|text| {
                let value = text.split_once(name)?.1.trim_start_matches([' ', '=']);
                value.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
            })
        };
        let limit = |key| {
            let site_wide = config.lines().find_map(|setting| {
                let (name, value) = setting.split_once('=')?;
                (name.trim() == key).then(|| value.trim().parse().ok())?
            });
            number::<u64>(line, key).or(site_wide).filter(|limit| *limit > 0)
        };
        Some(Self {
            name: field(line, "PartitionName")?.into(),
            is_default: field(line, "Default") == Some("YES"),
            hosts: field(line, "Nodes").unwrap_or("").into(),
            nodes: Vec::new(),
            min_nodes: number(line, "MinNodes").unwrap_or(0),
            max_nodes: number(line, "MaxNodes"),
            max_gpus_per_node: None,
            max_cpus_per_node: number(line, "MaxCPUsPerNode"),
            max_memory_per_node: limit("MaxMemPerNode"),
            max_memory_per_cpu: limit("MaxMemPerCPU"),
            default_cpus_per_gpu: default("DefCpuPerGPU"),
            default_memory_per_gpu: default("DefMemPerGPU"),
        })
    }
}
