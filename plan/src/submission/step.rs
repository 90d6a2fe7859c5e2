//! What changes for a Slurm command that is run inside a job with our options.

use super::command_line::CommandLine;
use super::container;
use crate::handoff::StepFacts;
use crate::options::Options;
use crate::script_shape::ScriptShape;
use crate::slurm::hostlist;
use crate::vllm::command::ServerCommand;
use crate::{Result, names, refuse, slurm};
use std::collections::BTreeMap;

type Environment = BTreeMap<String, String>;

/// What Slurm exports for the flags that sizing adds. A nested job's `srun` would ask for as much.
const FILLED_IN: [&str; 8] = [
    "SLURM_NTASKS_PER_NODE",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPUS_PER_GPU",
    "SLURM_MEM_PER_NODE",
    "SLURM_MEM_PER_GPU",
];

/// For a command that makes a new job, which inherits nothing from one of ours.
pub fn leave_job(environment: &mut Environment) {
    if !environment.contains_key(names::OPTIONS) {
        return;
    }
    names::remove_hooks(environment);
    environment.remove(names::SLURM_BIN);
    if environment.contains_key("SLURM_JOB_ID") {
        for size in ScriptShape::LOWERED.into_iter().chain(FILLED_IN) {
            environment.remove(size);
        }
    }
    if environment.contains_key(names::DRIVER_IP) {
        environment.remove("VLLM_HOST_IP");
    }
    environment.retain(|name, _| !names::belongs_to_one_job(name));
}

/// For an `srun` that makes a step, before it reads its environment.
pub fn enter(environment: &mut Environment, line: &CommandLine) {
    if !environment.contains_key(names::OPTIONS) {
        return;
    }
    // A step inherits the options through our own variable.
    environment.retain(|name, _| !names::is_option_carrier(name));
    // The hooks are files on this node alone.
    names::remove_hooks(environment);
    widen_if_asked(environment, line);
    forget_filled_cpus(environment);
    // With CPUs a task but no task count, a step waits for the agents' step to end.
    let has_cpus = line.has("cpus-per-task") || environment.contains_key("SLURM_CPUS_PER_TASK");
    if let Some(tasks) = implied_tasks(environment, line).filter(|_| has_cpus) {
        environment.insert("SLURM_NTASKS".into(), tasks.to_string());
    }
}

fn script_shape(environment: &Environment) -> Option<ScriptShape> {
    environment.get(names::SCRIPT_SHAPE)?.parse().ok()
}

/// Whether a step asks for more nodes or tasks than the script had, or has options of ours.
fn is_larger(line: &CommandLine, shape: &ScriptShape) -> bool {
    let exceeds = |name, had: u32| {
        line.typed.get(name).is_some_and(|value| value.parse::<u32>().map_or(true, |n| n > had))
    };
    line.ours().next().is_some() || exceeds("nodes", shape.nodes) || exceeds("ntasks", shape.tasks)
}

/// Whether a step may run on the nodes that were added.
fn is_wide(line: &CommandLine, shape: &ScriptShape) -> bool {
    is_larger(line, shape) || ["nodelist", "nodefile", "relative"].iter().any(|name| line.has(name))
}

/// The wrapper lowered the job's size to the script's own. A step that may run on the added nodes
/// must not be held to that, nor must the steps inside it.
fn widen_if_asked(environment: &mut Environment, line: &CommandLine) {
    let shape = script_shape(environment);
    let is_larger = shape.as_ref().is_some_and(|shape| is_larger(line, shape));
    if is_larger || line.typed.keys().any(|name| name.starts_with("gpus") || *name == "gres") {
        environment.remove(names::OWN_GPUS);
    }
    if !shape.is_some_and(|shape| is_wide(line, &shape))
        || environment.remove(names::ADDED_NODES).is_none()
    {
        return;
    }
    environment.retain(|name, _| !ScriptShape::LOWERED.contains(&name.as_str()));
}

/// One for each node of a step for which nothing else says how many tasks it has.
fn implied_tasks(environment: &Environment, line: &CommandLine) -> Option<usize> {
    let counting = ["ntasks", "gpus", "multi-prog", "nodefile", "jobid"];
    let is_counted = line.typed.keys().any(|name| counting.iter().any(|it| name.starts_with(it)))
        || line.typed.get("distribution").is_some_and(|how| how.contains("arbitrary"))
        || environment.keys().any(|name| name.starts_with("SLURM_NTASKS"));
    let hosts = |list: &String| hostlist::expand(list).ok().filter(|_| !list.contains('/'));
    let count = match (line.typed.get("nodes"), line.typed.get("nodelist")) {
        _ if is_counted => return None,
        (Some(exact), _) if !exact.contains('-') => exact.parse().ok()?,
        (None, Some(list)) => hosts(list)?.len(),
        (range, _) => {
            let excluded = line.typed.get("exclude").map_or(Some(Vec::new()), hosts)?;
            let skipped = line.typed.get("relative").map_or(Some(0), |first| first.parse().ok())?;
            let most = range.map_or(Some(usize::MAX), |it| it.rsplit('-').next()?.parse().ok())?;
            let all = hosts(environment.get("SLURM_JOB_NODELIST")?)?;
            all.iter().skip(skipped).filter(|host| !excluded.contains(host)).count().min(most)
        }
    };
    (count > 0).then_some(count)
}

/// From 23.11 on, steps inherit the job's CPUs a task. Those that sizing filled in are a whole
/// node's share, so no step could have more tasks than the job.
fn forget_filled_cpus(environment: &mut Environment) {
    let filled = environment.get(names::FILLED_CPUS);
    if filled.is_none() || filled != environment.get("SLURM_CPUS_PER_TASK") {
        return;
    }
    environment.remove("SLURM_CPUS_PER_TASK");
    let list = environment.remove("SLURM_TRES_PER_TASK").unwrap_or_default();
    let is_cpus = |entry: &str| entry.starts_with("cpu=") || entry.starts_with("cpu:");
    let others = Vec::from_iter(list.split(',').filter(|entry| !is_cpus(entry))).join(",");
    if !others.is_empty() {
        environment.insert("SLURM_TRES_PER_TASK".into(), others);
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Prepared {
    /// Slurm's options to set, by their long names.
    pub slurm_options: Vec<(&'static str, String)>,
    pub facts: StepFacts,
    /// The start of the step's pyxis container.
    pub pyxis: Option<Vec<String>>,
}

/// For an `srun` whose environment [`enter`] has changed. `option` gives one of Slurm's.
pub fn prepare(
    typed: &Options,
    words: &[String],
    line: &CommandLine,
    environment: &Environment,
    option: impl Fn(&str) -> Option<String>,
) -> Result<Prepared> {
    let mut slurm_options = Vec::new();
    let narrow = script_shape(environment).filter(|shape| !is_wide(line, shape));
    if let Some(added) = narrow.and(environment.get(names::ADDED_NODES)) {
        let excluded = option("exclude").map_or(added.clone(), |own| format!("{own},{added}"));
        slurm_options.push(("exclude", excluded));
    }
    let serves = ServerCommand::of_task(line.operands(words)).is_some() || typed.starts_first();
    let is_pty = option("pty").is_some();
    // All tasks but the first end at once. With a WaitTime, Slurm would then kill the first.
    if (serves || is_pty) && option("wait").is_none() {
        slurm_options.push(("wait", "0".into()));
    }
    let pyxis = container::start_of(&[line], environment);
    let is_oci = option("container").is_some();
    if is_oci && serves {
        refuse!("{}", slurm::OCI_CONTAINER);
    }
    if pyxis.is_some() && typed.starts_first() {
        refuse!(
            "a service that starts first does not work on a step in a pyxis container; give these options to sbatch, or let the step's command start the server"
        );
    }
    let facts = StepFacts { is_pty, in_container: is_oci || pyxis.is_some(), refusal: None };
    Ok(Prepared { slurm_options, facts, pyxis })
}

/// A `--multi-prog` file with `prefix` before each program. Its lines are `RANKS PROGRAM WORD…`.
pub fn prefix_programs(file: &str, prefix: &str) -> String {
    let mut is_continued = false;
    let lines = file.lines().map(|line| {
        let is_start = !std::mem::replace(&mut is_continued, line.ends_with('\\'));
        match line.trim_start().split_once([' ', '\t']) {
            Some((ranks, rest)) if is_start && !ranks.starts_with('#') => {
                format!("{ranks} {prefix} {rest}\n")
            }
            _ => format!("{line}\n"),
        }
    });
    lines.collect()
}
