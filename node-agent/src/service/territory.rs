//! What the script has left to this server: which nodes, and which GPUs of its own node.

use crate::host::os::env;
use crate::host::os::processes::{self, Tree};
use crate::host::slurm::Job;
use crate::invocation::call::Call;
use anyhow::{Result, ensure};
use nix::unistd::Pid;
use slurm_vllm_plan::ids::NodeId;
use slurm_vllm_plan::script_shape::ScriptShape;
use slurm_vllm_plan::service::{Host, Territory, Workload};
use slurm_vllm_plan::slurm::{hostlist, records};
use slurm_vllm_plan::{names, tasks};
use std::collections::BTreeMap;

fn list(text: &str) -> Vec<String> {
    text.split(',').map(str::trim).filter(|name| !name.is_empty()).map(String::from).collect()
}

/// Slurm sets several vendors' variables, and a script narrows only its own.
fn pin(variable: impl Fn(&str) -> Option<String>) -> Option<Vec<String>> {
    let lists = tasks::GPU_VARIABLES
        .into_iter()
        .filter_map(|name| tasks::visible_gpus(|asked| variable(name).filter(|_| asked == name)));
    lists.min_by_key(Vec::len)
}

/// A container numbers the GPUs that it is `given` from 0.
fn within(given: &[String], pin: Option<Vec<String>>) -> Vec<String> {
    let outside = |gpu: String| gpu.parse().map_or(Some(gpu), |at: usize| given.get(at).cloned());
    pin.map_or(given.into(), |pin| pin.into_iter().filter_map(outside).collect())
}

/// Also returns the nodes to start agents on, and which of them is this process's own.
pub fn find(
    job: &Job,
    workload: &Workload,
    call: &Call,
) -> Result<(Territory, BTreeMap<NodeId, Host>, Option<NodeId>)> {
    let holdings = job.holdings()?;
    let mut hosts: Vec<Host> = records::by_node(&holdings)?
        .into_iter()
        .map(|(name, held)| Host { name, gpus: held.gpus, memory_mb: held.memory_mb })
        .collect();
    let shape = env::get(names::SCRIPT_SHAPE).and_then(|shape| shape.parse::<ScriptShape>().ok());
    let mut own: Vec<String> = hosts.iter().map(|host| host.name.clone()).collect();
    own.sort_by_key(|node| Some(node.as_str()) != job.field("BatchHost"));
    own.truncate(shape.as_ref().map_or(usize::MAX, |shape| shape.nodes as usize));
    let has_added_nodes = own.len() < hosts.len();

    let here = crate::host::slurm::own_node()
        .or_else(|| crate::host::os::host_name().split('.').next().map(String::from));
    let is_here = |node: &String| Some(node) == here.as_ref();
    let stub = call.container.as_ref().and_then(|it| Some(it.running.as_ref()?.stub));
    let step = env::get("SLURM_STEP_NODELIST").filter(|_| {
        crate::host::slurm::own_step_id().is_some()
            && !processes::has_terminal(stub.unwrap_or(Pid::this()))
    });
    let mut kept_nodes = Vec::new();
    if let Some(choice) = &workload.options().nodes {
        hosts = choice.choose(&hosts, |host| &host.name)?;
    } else if let Some(step) = step.map(|step| hostlist::expand(&step)).transpose()? {
        kept_nodes = own.iter().filter(|node| !step.contains(node)).cloned().collect();
        hosts.retain(|host| !kept_nodes.contains(&host.name));
    }
    hosts.retain(|host| host.gpus > 0 || matches!(workload, Workload::Ray(_)));
    ensure!(
        !hosts.is_empty(),
        "the job has no GPUs on the nodes that this server may use; ask for some with --gres=gpu:N"
    );
    hosts.sort_by_key(|host| !is_here(&host.name));

    let visible = pin(|name| {
        call.server_variable(name).or(call.env.get(name).map(String::as_str)).map(String::from)
    });
    let visible = match call.container.as_ref().and_then(|it| it.start.runtime.gpus(&it.start)) {
        Some(given) => Some(within(&given, visible)),
        // A container that drops the variables is still meant to keep to the script's GPUs.
        None => visible.or_else(|| pin(|name| call.host_env().get(name).cloned())),
    };
    let claimed = shape.iter().filter(|_| own.first().is_some_and(is_here));
    let claimed = claimed.map(|shape| shape.claimed.iter().map(u32::to_string).collect());
    let territory = Territory {
        other_pins: claimed.chain(pins_beside(visible.as_ref())).collect(),
        own_gpus: shape.map(|shape| if own.iter().any(is_here) { shape.gpus as usize } else { 0 }),
        device_ids: call.flags.value("device-ids").map(list),
        step_gpus: list(call.host_env().get("SLURM_STEP_GPUS").map_or("", |it| it)),
        has_ray_option: env::get(names::DRIVER_IP).is_some(),
        kept_nodes,
        has_added_nodes,
        visible,
    };
    let id = |index| NodeId { job: job.id, index };
    let script_node = is_here(&hosts[0].name).then_some(id(0));
    Ok((territory, (0..).map(id).zip(hosts).collect(), script_node))
}

/// The pins, narrower than the server's own, of the programs that the script already runs.
fn pins_beside(own: Option<&Vec<String>>) -> Vec<Vec<String>> {
    let programs = Tree::now().descendants(processes::task());
    let pins = programs
        .into_iter()
        .map(processes::environment)
        .filter_map(|variables| pin(|name| variables.get(name).cloned()));
    pins.filter(|pin| own.is_some_and(|own| pin.len() < own.len())).collect()
}
