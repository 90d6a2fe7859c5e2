//! An engine's environment: the script's, as it would have been in a step on this node.

use crate::host::os::{self, env::Environment};
use slurm_vllm_control::messages::Setup;
use slurm_vllm_plan::tasks::GPU_VARIABLES;
use std::collections::BTreeMap;

/// Slurm's variables that describe a node and its job: the script's values would be wrong here.
const OF_THIS_NODE: [&str; 9] = [
    "SLURM_JOB_ID",
    "SLURM_JOBID",
    "SLURM_STEPMGR",
    "SLURMD_NODENAME",
    "SLURM_NODEID",
    "SLURM_TOPOLOGY_ADDR",
    "SLURM_CPUS_ON_NODE",
    "SLURM_GPUS_ON_NODE",
    "SLURM_STEP_GPUS",
];
/// The step's right to the Slingshot network, which holds in that step alone.
const OF_THIS_STEP: &str = "SLINGSHOT_";

/// Whether a variable only describes the agent's own task, or the shell that started it.
fn is_the_agents(name: &str) -> bool {
    ["SLURM", "_SLURM", "SRUN_", "PMI"].iter().any(|start| name.starts_with(start))
        || ["PWD", "OLDPWD", "SHLVL", "_", "GPU_DEVICE_ORDINAL"].contains(&name)
        || GPU_VARIABLES.contains(&name)
}

/// `script` is the script's environment, `own` the agent's, and `changes` are the plan's.
pub fn for_launch(
    script: &Environment,
    setup: &Setup,
    own: &Environment,
    changes: &BTreeMap<String, Option<String>>,
) -> Environment {
    let mut environment = script.clone();
    environment.retain(|name, _| {
        !OF_THIS_NODE.contains(&name.as_str()) && !name.starts_with(OF_THIS_STEP)
    });
    // What Slurm's plugins or a TaskProlog gave the step.
    let is_passed_on = |(name, value): &(&String, &String)| {
        let was_given = setup.step_env.get(*name).is_some_and(|given| given == *value);
        // These were kept from the step, so that what it has is no addition to the script's.
        let was_withheld = script.contains_key(*name) && !setup.step_env.contains_key(*name);
        let is_added = !was_given
            && !was_withheld
            && !is_the_agents(name)
            && !setup.own_variables.contains(name);
        is_added || OF_THIS_NODE.contains(&name.as_str()) || name.starts_with(OF_THIS_STEP)
    };
    environment
        .extend(own.iter().filter(is_passed_on).map(|(name, value)| (name.clone(), value.clone())));
    environment.entry("HOSTNAME".into()).and_modify(|host| *host = os::host_name());
    for (name, value) in changes.clone() {
        environment.remove(&name);
        environment.extend(value.map(|value| (name, value)));
    }
    environment
}
