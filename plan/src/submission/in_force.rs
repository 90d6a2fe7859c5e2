//! A job's Slurm options where no plugin can ask Slurm for them: `#SBATCH` lines, then the
//! environment, then the command line.

use super::Client;
use super::command_line::CommandLine;
use std::collections::BTreeMap;

/// The options that sizing reads, by their long names.
pub const READ: &[&str] = &[
    "nodes",
    "ntasks",
    "ntasks-per-node",
    "ntasks-per-gpu",
    "nodelist",
    "nodefile",
    "exclude",
    "relative",
    "cpus-per-task",
    "cpus-per-gpu",
    "mincpus",
    "mem",
    "mem-per-cpu",
    "mem-per-gpu",
    "gres",
    "gpus",
    "gpus-per-node",
    "gpus-per-task",
    "gpus-per-socket",
    "sockets-per-node",
    "tres-per-task",
    "exclusive",
    "partition",
    "constraint",
    "clusters",
    "hint",
    "threads-per-core",
    "no-kill",
    "jobid",
    "container",
    "wait",
    "chdir",
    "export",
];

/// The options that each command also takes from a variable with its own prefix.
const BY_PREFIX: &str = "clusters constraint container cpus-per-gpu exclusive gres gpus \
    gpus-per-node gpus-per-socket gpus-per-task hint mem-per-cpu mem-per-gpu no-kill partition \
    threads-per-core tres-per-task";

/// Of each of these sets, an option that is written drops the others that only a variable gives.
const RIVALS: [&[&str]; 2] =
    [&["mem", "mem-per-cpu", "mem-per-gpu"], &["cpus-per-task", "cpus-per-gpu"]];

/// Each variable that a command reads, with its option. A later one beats an earlier one.
fn variables(client: Client) -> Vec<(String, &'static str)> {
    let (prefix, others): (_, &[_]) = match client {
        Client::Sbatch => ("SBATCH", &[("SBATCH_EXPORT", "export")]),
        Client::Salloc => ("SALLOC", &[]),
        Client::Srun => (
            "SLURM",
            &[
                ("SLURM_JOB_ID", "jobid"),
                ("SLURM_JOB_NUM_NODES", "nodes"),
                ("SLURM_NPROCS", "ntasks"),
                ("SLURM_NTASKS", "ntasks"),
                ("SLURM_NTASKS_PER_NODE", "ntasks-per-node"),
                ("SLURM_NTASKS_PER_GPU", "ntasks-per-gpu"),
                ("SLURM_CPUS_PER_TASK", "cpus-per-task"),
                ("SRUN_CPUS_PER_TASK", "cpus-per-task"),
                ("SLURM_EXPORT_ENV", "export"),
                ("SRUN_EXPORT_ENV", "export"),
                ("SLURM_WORKING_DIR", "chdir"),
                ("SLURM_WAIT", "wait"),
                ("SLURM_BCAST", "bcast"),
                ("SLURM_SRUN_MULTI", "multi-prog"),
                ("SRUN_CONTAINER", "container"),
                ("SRUN_OUTPUT", "output"),
                ("SRUN_ERROR", "error"),
            ],
        ),
    };
    let shared = [("SLURM_CLUSTERS", "clusters"), ("SLURM_HINT", "hint")];
    let spelled = |option: &str| format!("{prefix}_{}", option.to_uppercase().replace('-', "_"));
    let own = BY_PREFIX.split(' ').map(|option| (spelled(option), option));
    let named = |(name, option): &(&str, &'static str)| (name.to_string(), *option);
    let memory = (spelled("mem-per-node"), "mem");
    shared.iter().map(named).chain(own).chain([memory]).chain(others.iter().map(named)).collect()
}

/// The options in force, as Slurm would read them back. `read` gives a file's text.
pub fn options(
    client: Client,
    directives: &CommandLine,
    environment: &BTreeMap<String, String>,
    line: &CommandLine,
    read: impl Fn(&str) -> Option<String>,
) -> BTreeMap<String, String> {
    let mut all = directives.typed.clone();
    let is_written = |option: &str| directives.has(option) || line.has(option);
    for (name, option) in variables(client) {
        let mut rivals = RIVALS.iter().filter(|set| set.contains(&option)).flat_map(|set| *set);
        if !rivals.any(|rival| *rival != option && is_written(rival)) {
            all.extend(environment.get(&name).map(|value| (option, value.clone())));
        }
    }
    all.extend(line.typed.clone());

    if let Some(kind) = all.get_mut("exclusive") {
        let is_whole = ["", "exclusive", "allocation"].contains(&&*kind.to_ascii_lowercase());
        *kind = if is_whole { "exclusive".into() } else { kind.clone() };
    }
    for (option, from) in
        [("nodelist", "nodelist"), ("nodelist", "nodefile"), ("exclude", "exclude")]
    {
        let file = all.get(from).filter(|value| from == "nodefile" || value.contains('/'));
        let hosts = file.map(|file| hosts_in(&read(file).unwrap_or_default()));
        all.extend(hosts.map(|hosts| (option, hosts)));
    }
    // Slurm gives a job no more nodes than it has tasks.
    let first_number = |name| all.get(name)?.split(['-', ',']).next()?.parse::<u32>().ok();
    if let Some((_, tasks)) =
        first_number("nodes").zip(first_number("ntasks")).filter(|(nodes, tasks)| tasks < nodes)
    {
        all.insert("nodes", tasks.to_string());
    }
    all.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

/// A file of hosts as one list. A host may be named once for each of its tasks, or as `host*2`.
fn hosts_in(file: &str) -> String {
    let entries = file.lines().filter_map(|line| line.split(['#', '*']).next()).map(str::trim);
    let mut seen = std::collections::BTreeSet::new();
    Vec::from_iter(entries.filter(|entry| !entry.is_empty() && seen.insert(*entry))).join(",")
}
