//! The variables that the wrapper sets for a batch script.

use super::state_files::Added;
use crate::host::os::env::Environment;
use crate::host::site::Site;
use crate::host::slurm::Job;
use crate::host::table::{self, Maker};
use anyhow::Result;
use slurm_vllm_plan::names;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::script_shape::ScriptShape;
use slurm_vllm_plan::slurm::records;
use slurm_vllm_plan::tasks::{self, Task};

/// Returns what sizing added on each node.
pub fn set_variables(
    job: &Job,
    options: &Options,
    site: &Site,
    environment: &mut Environment,
) -> Result<Vec<Added>> {
    let table = table::make(job, options, site, None, Maker::One)?;
    let variable = |name: &str| environment.get(name).cloned();
    let node = variable("SLURMD_NODENAME").unwrap_or_default();
    let task = Task {
        node: node.clone(),
        local_count: 1,
        gpus: tasks::visible_gpus(variable).unwrap_or_default(),
        ..Task::default()
    };
    // If the instances do not fit, the server says so when it starts.
    let own = table.task_variables(options, &task).unwrap_or_default();
    environment.extend(
        table
            .job_variables(options)
            .into_iter()
            .chain(own)
            .map(|(name, value)| (name.into(), value)),
    );
    environment.insert(names::TABLE.into(), table.to_string());

    let holdings = job.holdings()?;
    let mut nodes = records::by_node(&holdings)?;
    nodes.sort_by_key(|(name, _)| *name != node);
    let shape =
        environment.get(names::SCRIPT_SHAPE).and_then(|shape| shape.parse::<ScriptShape>().ok());
    let added = shape.iter().flat_map(|shape| {
        nodes.iter().enumerate().map(|(position, (node, held))| {
            let own = if position < shape.nodes as usize { shape.gpus.min(held.gpus) } else { 0 };
            Added { node: node.clone(), gpus: held.gpus - own, own }
        })
    });
    let added: Vec<Added> = added.filter(|added| added.gpus > 0).collect();
    // Under Ray, the script's own programs are what the GPUs were added for.
    if let Some(own) =
        shape.as_ref().map(|shape| shape.gpus).filter(|gpus| *gpus > 0 && !options.ray)
    {
        let narrowed = tasks::keep_gpus(own, |name| environment.get(name).cloned());
        environment.extend(narrowed.into_iter().map(|(name, value)| (name.into(), value)));
        environment.insert(names::OWN_GPUS.into(), own.to_string());
    }
    if let Some(ScriptShape { nodes: own, tasks, .. }) =
        shape.filter(|shape| (shape.nodes as usize) < nodes.len())
    {
        let (kept, added) = nodes.split_at(own as usize);
        let each =
            if own == 1 { tasks.to_string() } else { format!("{}(x{own})", tasks.div_ceil(own)) };
        let gpus = kept.iter().map(|(_, held)| held.gpus).sum::<u32>();
        // A total keeps its type, as in `h100:2`.
        let total = environment
            .get("SLURM_GPUS")
            .map(|total| format!("{}{gpus}", total.trim_end_matches(|c: char| c.is_ascii_digit())));
        let values = [own.to_string(), own.to_string(), tasks.to_string(), tasks.to_string(), each]
            .map(Some)
            .into_iter()
            .chain([total]);
        environment.extend(
            ScriptShape::LOWERED
                .into_iter()
                .zip(values)
                .filter_map(|(name, value)| Some((name.into(), value?))),
        );
        environment.insert(
            names::ADDED_NODES.into(),
            added.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(","),
        );
    } else if environment.contains_key("SLURM_CPUS_PER_TASK")
        && !environment.contains_key("SLURM_NTASKS")
    {
        // Without a task count, a plain srun of such a job waits for the agents' step to end.
        let each = environment
            .get("SLURM_NTASKS_PER_NODE")
            .and_then(|each| each.parse().ok())
            .unwrap_or(1);
        environment.insert("SLURM_NTASKS".into(), (nodes.len() * each).to_string());
    }
    Ok(added)
}
