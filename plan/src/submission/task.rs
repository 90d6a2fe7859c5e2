//! What happens in each task, just before its command.

use crate::handoff::StepFacts;
use crate::options::Options;
use crate::slurm::hostlist;
use crate::tasks::{self, Table};
use crate::vllm::command::ServerCommand;
use crate::{Result, names};
use std::collections::BTreeMap;

/// A task's environment. In a plugin, Slurm holds it.
pub trait Variables {
    fn get(&self, name: &str) -> Option<String>;
    fn set(&mut self, name: &str, value: Option<&str>);
}

impl Variables for BTreeMap<String, String> {
    fn get(&self, name: &str) -> Option<String> {
        Self::get(self, name).cloned()
    }

    fn set(&mut self, name: &str, value: Option<&str>) {
        match value {
            Some(value) => self.insert(name.into(), value.into()),
            None => self.remove(name),
        };
    }
}

/// A task's place in its step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Position {
    pub is_first: bool,
    pub is_alone: bool,
    pub local_id: u32,
    pub local_count: u32,
}

impl Position {
    pub const BATCH_SCRIPT: Self =
        Self { is_first: true, is_alone: true, local_id: 0, local_count: 1 };

    /// From the variables that Slurm gives a step's tasks.
    pub fn of(variables: &impl Variables) -> Self {
        let number = |name| variables.get(name).and_then(|number| number.parse::<u32>().ok());
        let counts = tasks_on_nodes(variables);
        let here = number("SLURM_NODEID").and_then(|node| counts.get(node as usize));
        Self {
            is_first: number("SLURM_PROCID") == Some(0),
            is_alone: counts.iter().map(|(_, count)| count).sum::<u32>() == 1,
            local_id: number("SLURM_LOCALID").unwrap_or(0),
            local_count: here.map_or(1, |(_, count)| *count),
        }
    }
}

fn tasks_on_nodes(variables: &impl Variables) -> Vec<(String, u32)> {
    let hosts = variables.get("SLURM_STEP_NODELIST").and_then(|list| hostlist::expand(&list).ok());
    let counts =
        variables.get("SLURM_STEP_TASKS_PER_NODE").and_then(|list| hostlist::expand_counts(&list));
    hosts.into_iter().flatten().zip(counts.into_iter().flatten()).collect()
}

pub struct Task<'a> {
    /// The options on the step's own command, and those over the job's.
    pub typed: &'a Options,
    pub options: &'a Options,
    pub facts: &'a StepFacts,
    pub position: Position,
    pub command: &'a [String],
}

/// How a task's command is run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Start {
    AsItIs,
    UnderWrapper,
    /// The first task starts the one service, on all nodes.
    Never,
}

impl Task<'_> {
    fn serves(&self) -> bool {
        ServerCommand::of_task(self.command).is_some()
    }

    pub fn start(&self) -> Start {
        let Position { is_first, is_alone, .. } = self.position;
        let is_alone = is_alone || (self.facts.is_pty && is_first);
        if self.facts.in_container || !(is_alone || self.serves() || self.typed.starts_first()) {
            Start::AsItIs
        } else if is_first {
            Start::UnderWrapper
        } else {
            Start::Never
        }
    }

    /// A batch script has no `table` yet; its wrapper makes one.
    pub fn set_variables(&self, variables: &mut impl Variables, table: Option<&Table>) {
        forget_origin(variables);
        variables.set(names::OPTIONS, Some(&self.options.encode()));
        if let Some(table) = table {
            let task = tasks::Task {
                node: variables.get("SLURMD_NODENAME").unwrap_or_default(),
                local_id: self.position.local_id,
                local_count: self.position.local_count,
                gpus: tasks::visible_gpus(|name| variables.get(name)).unwrap_or_default(),
                step: tasks_on_nodes(variables),
            };
            // Options that do not fit have been refused where they were given, and fail no step.
            let own = table.task_variables(self.options, &task).unwrap_or_default();
            for (name, value) in table.job_variables(self.options).into_iter().chain(own) {
                variables.set(name, Some(&value));
            }
        }
        let is_bound = ["SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND"]
            .iter()
            .any(|name| variables.get(name).is_some());
        if self.serves() && is_bound && self.position.local_count > 1 {
            // The one server replaces every task, so it is not held to the GPUs bound to this one.
            for name in tasks::GPU_VARIABLES.into_iter().chain(["SLURM_STEP_GPUS"]) {
                variables.set(name, None);
            }
        } else if let Some(own) = variables.get(names::OWN_GPUS).and_then(|own| own.parse().ok()) {
            for (name, value) in tasks::keep_gpus(own, |name| variables.get(name)) {
                variables.set(name, Some(&value));
            }
        }
        if self.start() == Start::UnderWrapper {
            variables.set(names::OUTERMOST, (!self.typed.is_empty()).then_some("1"));
        }
    }
}

/// Removes what held only where the step was started.
pub fn forget_origin(variables: &mut impl Variables) {
    variables.set(names::STEP, None);
    // srun has already taken the hooks off their search paths.
    variables.set(names::HOOKS, None);
    let driver_ip = variables.get(names::DRIVER_IP);
    if driver_ip.is_some() && driver_ip == variables.get("VLLM_HOST_IP") {
        variables.set("VLLM_HOST_IP", None);
    }
}

/// For a batch script, before its wrapper starts.
pub fn check_batch_script(variables: &mut impl Variables) -> Result<()> {
    // A step that submitted this job leaves its id, and the wrapper would take this for a step.
    if variables.get("SLURM_STEP_ID").is_some_and(|id| crate::slurm::step_number(&id).is_some()) {
        variables.set("SLURM_STEP_ID", None);
    }
    // Without its recorded size, the script would run on the nodes that were added for vLLM.
    let shape = variables.get(names::SCRIPT_SHAPE);
    shape.map(|shape| shape.parse::<crate::script_shape::ScriptShape>()).transpose().map(drop)
}
