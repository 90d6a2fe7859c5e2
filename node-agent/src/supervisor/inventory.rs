//! From the agents' reports to a plan that fits what is free. It has no effects.

use super::step::Host;
use crate::wire::{Device, Report};
use anyhow::{Result, anyhow};
use slurm_vllm_plan::service::{self, Inventory, Node, Plan, Request};
use slurm_vllm_plan::tasks;
use slurm_vllm_plan::text::count;
use slurm_vllm_plan::vllm::version::Feature;
use slurm_vllm_plan::{network, placement};
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

/// NCCL and vLLM's queues take some hundred megabytes of it between the GPUs of a node.
const LEAST_SHARED_MEMORY_MB: u64 = 512;
const LEAST_OPEN_FILES: u64 = 4096;

/// One node as its agent sees it.
pub struct Seen {
    pub host: Host,
    pub report: Report,
    /// The address by which it talks to other nodes, if it has had to.
    pub address_in_use: Option<IpAddr>,
}

/// Fills in `inventory.nodes`, and plans on them.
pub fn plan(request: &Request, seen: &[Seen], inventory: &mut Inventory) -> Result<Plan> {
    inventory.nodes =
        seen.iter().map(|seen| node(request, seen, inventory.own_ray)).collect::<Result<_>>()?;
    if request.options.ray {
        return Ok(service::plan_ray(request, inventory));
    }
    // A server that the options leave alone stays on the script's node, if there is room left.
    if request.bystander && inventory.script_node == Some(0) {
        let others = inventory.nodes.split_off(1);
        let alone = plan_on_nodes(request, seen, inventory);
        if alone.is_ok() {
            return alone;
        }
        inventory.nodes.extend(others);
    }
    plan_on_nodes(request, seen, inventory)
}

fn plan_on_nodes(request: &Request, seen: &[Seen], inventory: &mut Inventory) -> Result<Plan> {
    let with_holders = |refusal| match placement::is_for_lack_of_room(&refusal) {
        true => anyhow!("{refusal}; {}", advice(request, seen)),
        false => anyhow!(refusal),
    };
    let narrowed =
        inventory.script_node.and_then(|own| Some((own, narrowed(inventory, &seen[own].report)?)));
    let Some((own, narrowed)) = narrowed else {
        return service::plan(request, inventory).map_err(with_holders);
    };
    let all = inventory.nodes[own].gpus.clone();
    inventory.nodes[own].gpus = narrowed.iter().filter(|gpu| all.contains(gpu)).cloned().collect();
    match service::plan(request, inventory) {
        Err(_) if request.options.names_a_size() => {
            inventory.nodes[own].gpus = all;
            let mut plan = service::plan(request, inventory).map_err(with_holders)?;
            plan.notes.push(format!("the options need more GPUs than the script's CUDA_VISIBLE_DEVICES={} leaves, so they win", narrowed.join(",")));
            Ok(plan)
        }
        plan => plan.map_err(with_holders),
    }
}

fn node(request: &Request, seen: &Seen, own_ray: bool) -> Result<Node> {
    let Seen { host, report, address_in_use } = seen;
    let interface = network::choose(
        &host.name,
        &report.interfaces,
        request.options.iface.as_ref(),
        *address_in_use,
    )?;
    let mut gpus: Vec<String> = report
        .gpus
        .iter()
        .filter(|gpu| own_ray || !report.holders.contains_key(*gpu))
        .cloned()
        .collect();
    // Where there is a choice, leave the GPUs on which something already runs.
    gpus.sort_by_key(|gpu| device(report, gpu).is_some_and(|device| !device.users.is_empty()));
    Ok(Node {
        name: host.name.clone(),
        address: interface.address,
        interface: interface.name.clone(),
        interfaces: report.interfaces.clone(),
        gpus,
        job_gpus: host.gpus,
        cpus: report.cpus,
        memory_mb: host.memory_mb,
        shared_memory_mb: report.shared_memory_mb,
        ports: Vec::new(),
    })
}

fn narrowed(inventory: &Inventory, report: &Report) -> Option<Vec<String>> {
    let variable = |name: &str| inventory.env.get(name).cloned();
    let wide = variable("SLURM_STEP_GPUS").unwrap_or_default();
    let wide: Vec<String> =
        wide.split(',').filter(|gpu| !gpu.is_empty()).map(String::from).collect();
    // Slurm sets several vendors' variables, and a script narrows only its own.
    let lists = tasks::GPU_VARIABLES
        .into_iter()
        .filter_map(|name| tasks::visible_gpus(|asked| variable(name).filter(|_| asked == name)));
    service::narrowed_gpus(&lists.min_by_key(Vec::len)?, &wide, &report.gpus, &report.gpus_wide)
}

fn advice(request: &Request, seen: &[Seen]) -> String {
    let mut held: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for Seen { host, report, .. } in seen {
        let holders: BTreeSet<&String> = report.holders.values().collect();
        for holder in holders {
            let gpus: Vec<&str> = report
                .holders
                .iter()
                .filter(|(_, who)| *who == holder)
                .map(|(gpu, _)| gpu.as_str())
                .collect();
            held.entry(holder).or_default().push(format!("{} on {}", gpus.join(","), host.name));
        }
    }
    if held.is_empty() {
        return format!(
            "ask for more GPUs, or give {} at submission so that the job is sized for it",
            slurm_vllm_plan::options::Spelling::Slurm.flag("tp")
        );
    }
    let holdings: Vec<String> = held
        .iter()
        .map(|(holder, gpus)| format!("{holder} holds GPUs {}", gpus.join(" and ")))
        .collect();
    let (only, nodes) = (request.options.flag("only"), request.options.flag("nodes"));
    format!(
        "{}; stop it first, ask for more GPUs, or divide the job with {only} or {nodes}",
        holdings.join(", and ")
    )
}

fn device<'a>(report: &'a Report, gpu: &str) -> Option<&'a Device> {
    report.devices.iter().flatten().find(|device| device.index == gpu || device.uuid == gpu)
}

/// Releases that cannot read UUIDs get the driver's numbers, in the driver's own order.
pub fn number_gpus(plan: &mut Plan, seen: &[Seen], inventory: &Inventory) {
    if inventory.software.vllm.has(Feature::GpuUuids) {
        return;
    }
    for launch in plan.groups.iter_mut().flat_map(|group| &mut group.launches) {
        let report = &seen[launch.node].report;
        let Some(Some(list)) = launch
            .env
            .get("CUDA_VISIBLE_DEVICES")
            .filter(|list| list.as_deref().is_some_and(|list| list.starts_with("GPU-")))
            .cloned()
        else {
            continue;
        };
        let numbers: Option<Vec<&str>> =
            list.split(',').map(|gpu| Some(device(report, gpu)?.index.as_str())).collect();
        if let Some(numbers) = numbers.map(|numbers| numbers.join(",")) {
            for value in launch
                .env
                .values_mut()
                .flatten()
                .chain(&mut launch.argv)
                .filter(|value| value.ends_with(&list))
            {
                *value = value.replace(&list, &numbers);
            }
            launch.env.insert("CUDA_DEVICE_ORDER".into(), Some("PCI_BUS_ID".into()));
        }
    }
}

/// Fails on a node that cannot run its part, and returns warnings about those that may not.
pub fn check_nodes(plan: &Plan, seen: &[Seen]) -> Result<Vec<String>> {
    let mut used: BTreeMap<usize, Vec<&String>> = BTreeMap::new();
    for launch in plan.launches().filter(|launch| !launch.gpus.is_empty()) {
        used.entry(launch.node).or_default().extend(&launch.gpus);
    }
    let mut warnings: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for (node, gpus) in used {
        let Seen { host, report, .. } = &seen[node];
        let mut warn = |warning: String| warnings.entry(warning).or_default().push(&host.name);
        for gpu in gpus.iter().filter(|gpu| report.devices.is_some() && !gpu.starts_with("MIG-")) {
            match device(report, gpu) {
                None => anyhow::bail!(
                    "{}: Slurm gave the job GPU {gpu}, but nvidia-smi does not list it; tell an administrator, and submit with --exclude={}",
                    host.name,
                    host.name
                ),
                Some(Device { users, .. }) if !users.is_empty() => warn(format!(
                    "GPU {gpu} is in use by {}; if that is a leftover, vLLM may run out of memory",
                    users.join(", ")
                )),
                Some(_) => {}
            }
        }
        if gpus.len() > 1 && report.shared_memory_mb < LEAST_SHARED_MEMORY_MB {
            warn(format!(
                "/dev/shm has {} MB free, too little for NCCL; clear it, or ask an administrator",
                report.shared_memory_mb
            ));
        }
        if (report.cpus as usize) < gpus.len() {
            warn(format!(
                "{} for {} will slow vLLM down; ask for --cpus-per-gpu=2 or more",
                count(report.cpus, "CPU"),
                count(gpus.len(), "GPU")
            ));
        }
        if report.open_files < LEAST_OPEN_FILES {
            warn(format!(
                "only {} files may be open, which limits connections; raise `ulimit -Hn`",
                report.open_files
            ));
        }
    }
    Ok(warnings
        .into_iter()
        .map(|(warning, nodes)| format!("warning: {}: {warning}", nodes.join(",")))
        .collect())
}

/// The memory of the smallest GPU in the plan, if every node could tell.
pub fn gpu_memory_bytes(plan: &Plan, seen: &[Seen]) -> Option<u64> {
    let gpus = plan
        .launches()
        .flat_map(|launch| launch.gpus.iter().map(|gpu| device(&seen[launch.node].report, gpu)));
    gpus.map(|device| Some(device?.memory_mb << 20).filter(|bytes| *bytes > 0)).min()?
}

#[cfg(test)]
mod tests {
    use super::*;
    use slurm_vllm_plan::network::Interface;
    use slurm_vllm_plan::options::Options;
    use slurm_vllm_plan::service::Software;
    use slurm_vllm_plan::vllm::version::Version;
    use slurm_vllm_plan::vllm::{command::ServerCommand, flags::Flags};

    fn devices_of(release: &str) -> String {
        let device = |index: &str, uuid: &str| Device {
            index: index.into(),
            uuid: uuid.into(),
            memory_mb: 1,
            users: Vec::new(),
        };
        let report = Report {
            interfaces: vec![Interface { name: "eth0".into(), address: [10, 0, 0, 1].into() }],
            gpus: vec!["GPU-b".into(), "GPU-c".into()],
            devices: Some(vec![device("0", "GPU-a"), device("1", "GPU-b"), device("2", "GPU-c")]),
            ..Report::default()
        };
        let seen = [Seen {
            host: Host { name: "n1".into(), gpus: 2, memory_mb: 0 },
            report,
            address_in_use: None,
        }];
        let server = ServerCommand::recognise(&["vllm", "serve", "m"].map(String::from)).unwrap();
        let request = Request::new(
            server.clone(),
            Flags::parse(&server.args),
            &Options::decode("tp=2").unwrap(),
        )
        .unwrap();
        let mut inventory =
            Inventory::new(Software::assumed(Version::parse(release), Vec::new()), "/tmp/s".into());
        let mut plan = plan(&request, &seen, &mut inventory).unwrap();
        number_gpus(&mut plan, &seen, &inventory);
        plan.groups[0].launches[0].env["CUDA_VISIBLE_DEVICES"].clone().unwrap()
    }

    #[test]
    fn uuids_become_numbers_for_releases_that_need_them() {
        assert_eq!(devices_of("0.21.0"), "1,2");
        assert_eq!(devices_of("0.32.0"), "GPU-b,GPU-c");
    }
}
