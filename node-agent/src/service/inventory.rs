//! From the agents' reports to a plan that fits what is free. It has no effects.

use super::step::Host;
use super::territory::Territory;
use anyhow::{Context, Result, bail};
use slurm_vllm_control::messages::{Device, Report};
use slurm_vllm_plan::options::Spelling;
use slurm_vllm_plan::service::gpus::{self, Held, Portion, Room};
use slurm_vllm_plan::service::{self, Group, Inventory, Launch, Node, Plan, Request};
use slurm_vllm_plan::text::count;
use slurm_vllm_plan::values::{Instances, Layout};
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

/// A group would span steps that cannot reach each other.
#[derive(Debug)]
pub struct CrossesSteps;

impl std::fmt::Display for CrossesSteps {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("each step has a Slingshot network of its own here, and one step has as many GPUs on each node as on the smallest; ask for even nodes with --gres, or use layout=replicas")
    }
}

impl std::error::Error for CrossesSteps {}

pub fn check_steps(plan: &Plan, seen: &[Seen]) -> Result<(), CrossesSteps> {
    let networks = |launch: &Launch| {
        Some(seen[launch.node].report.step_networks.as_ref()?.split(',').collect::<BTreeSet<_>>())
    };
    let shares_one = |group: &Group| {
        group
            .launches
            .iter()
            .filter_map(networks)
            .reduce(|all, one| &all & &one)
            .is_none_or(|all| !all.is_empty())
    };
    plan.groups.iter().all(shares_one).then_some(()).ok_or(CrossesSteps)
}

/// Fills in `inventory.nodes`, and plans on them.
pub fn plan(
    request: &Request,
    territory: &Territory,
    seen: &[Seen],
    inventory: &mut Inventory,
) -> Result<Plan> {
    let all: Vec<Node> = seen.iter().map(|seen| node(request, seen)).collect::<Result<_>>()?;
    if request.options.ray {
        inventory.nodes = all;
        for (node, seen) in inventory.nodes.iter_mut().zip(seen) {
            node.gpus.retain(|gpu| !seen.report.holders.contains_key(gpu));
        }
        return Ok(service::plan_ray(request, inventory));
    }
    let mut notes = Vec::new();
    if inventory.own_ray && outgrows_own_ray(request, territory) {
        inventory.own_ray = false;
        notes.push("the script's own Ray cluster was made for its own shape, so the service does not use it".into());
    }
    // Ray places a server among its own GPUs, whatever the server itself can see.
    let is_on_own_ray =
        inventory.own_ray && request.flags.value("distributed-executor-backend") == Some("ray");
    let own_node = inventory.script_node.filter(|_| !is_on_own_ray);
    let choices = own_node.map_or(vec![Vec::new()], |own| choices(territory, &seen[own].report));
    // A server that the options leave alone stays on the script's node, if there is room left.
    let spreads = (request.bystander && inventory.script_node == Some(0))
        .then_some(1)
        .into_iter()
        .chain([all.len()]);
    let mut refusal = None;
    for least_room in [Room::Enough, Room::Perhaps] {
        for (spread, (choice, gpus)) in spreads
            .clone()
            .flat_map(|spread| choices.iter().enumerate().map(move |choice| (spread, choice)))
        {
            inventory.nodes = all[..spread].to_vec();
            for (index, node) in inventory.nodes.iter_mut().enumerate() {
                let offered = if Some(index) == own_node { gpus } else { &node.gpus };
                node.gpus =
                    usable(request, offered, &seen[index].report, least_room, inventory.own_ray);
            }
            match service::plan(request, inventory) {
                Ok(mut plan) => {
                    plan.notes.extend(notes);
                    plan.notes.extend(own_node.filter(|_| choice > 0).map(|own| {
                        let taken: Vec<&str> = gpus.iter().filter(|gpu| !choices[0].contains(gpu)).map(String::as_str).collect();
                        format!("the options need more GPUs than the script leaves free on {}, so the service may also use {} there", seen[own].host.name, taken.join(","))
                    }));
                    return Ok(plan);
                }
                Err(why) => refusal = Some(why),
            }
        }
    }
    let refusal = refusal.context("there are no GPUs to plan with")?;
    if !placement::is_for_lack_of_room(&refusal) {
        bail!(refusal);
    }
    let kept = own_node.zip(choices.last()).map(|(own, left)| (&seen[own], left));
    bail!("{refusal}; {}", advice(request, territory, kept, seen))
}

/// The cluster that a script starts holds one copy of its own shape, on its own nodes.
fn outgrows_own_ray(request: &Request, territory: &Territory) -> bool {
    let asks_for_ray_dp = request.flags.value("data-parallel-backend") == Some("ray")
        && request.options.layout != Some(Layout::Replicas);
    let is_several = request.shape.instances != Instances::Exactly(1);
    !territory.has_ray_option && is_several && (!asks_for_ray_dp || territory.has_added_nodes)
}

fn choices(territory: &Territory, report: &Report) -> Vec<Vec<String>> {
    let held = Held { names: &report.gpus, wide: &report.gpus_wide };
    let meant_by = |visible: &[String]| {
        // A script may name by UUID what Slurm names by number.
        let known = |gpu: &String| {
            device(report, gpu)
                .filter(|_| !report.gpus.contains(gpu) && gpu.starts_with("GPU-"))
                .map_or(gpu, |device| &device.index)
                .clone()
        };
        held.meant_by(&visible.iter().map(known).collect::<Vec<_>>(), &territory.step_gpus)
    };
    let of_step: Vec<String> = (0..territory.step_gpus.len()).map(|at| at.to_string()).collect();
    let mut pin = match &territory.visible {
        Some(visible) => meant_by(visible),
        None if of_step.is_empty() => report.gpus.clone(),
        None => meant_by(&of_step),
    };
    if let Some(ids) = &territory.device_ids {
        pin = Held { names: &pin, wide: &[] }.meant_by(ids, &[]);
    }
    let claimed: Vec<String> = territory.other_pins.iter().flat_map(|pin| meant_by(pin)).collect();
    gpus::choices(&report.gpus, territory.own_gpus.unwrap_or(usize::MAX), &pin, &claimed)
}

/// Those of `offered` that have room for this server, in the order in which to take them.
fn usable(
    request: &Request,
    offered: &[String],
    report: &Report,
    least_room: Room,
    is_on_own_ray: bool,
) -> Vec<String> {
    let holders =
        |gpu: &String| report.holders.get(gpu).into_iter().flatten().map(|(_, portion)| *portion);
    let room = |gpu: &String| Portion::of(request).room_beside(holders(gpu));
    let mut gpus: Vec<String> =
        offered.iter().filter(|gpu| is_on_own_ray || room(gpu) <= least_room).cloned().collect();
    // A script's own servers take the first GPUs that they see, and so share them. Otherwise,
    // where there is a choice, leave the GPUs on which something already runs.
    let is_caught = request.options.spelling == Spelling::Slurm;
    gpus.sort_by_key(|gpu| match report.holders.contains_key(gpu) {
        true => (room(gpu), !is_caught),
        false => (Room::Enough, device(report, gpu).is_some_and(|device| !device.users.is_empty())),
    });
    gpus
}

fn node(request: &Request, seen: &Seen) -> Result<Node> {
    let Seen { host, report, address_in_use } = seen;
    let interface = network::choose(
        &host.name,
        &report.interfaces,
        request.options.iface.as_ref(),
        *address_in_use,
    )?;
    Ok(Node {
        name: host.name.clone(),
        address: interface.address,
        interface: interface.name.clone(),
        interfaces: report.interfaces.clone(),
        gpus: report.gpus.clone(),
        job_gpus: host.gpus,
        cpus: report.cpus,
        memory_mb: host.memory_mb,
        shared_memory_mb: report.shared_memory_mb,
        ports: Vec::new(),
    })
}

/// `kept` is the script's node, and the GPUs that the script has left to the server there.
fn advice(
    request: &Request,
    territory: &Territory,
    kept: Option<(&Seen, &Vec<String>)>,
    seen: &[Seen],
) -> String {
    let mut held: BTreeMap<&str, BTreeMap<&str, Vec<&str>>> = BTreeMap::new();
    for Seen { host, report, .. } in seen {
        for (gpu, (holder, _)) in report
            .holders
            .iter()
            .flat_map(|(gpu, holders)| holders.iter().map(move |holder| (gpu, holder)))
        {
            held.entry(holder).or_default().entry(&host.name).or_default().push(gpu);
        }
    }
    let (only, nodes) = (request.options.flag("only"), request.options.flag("nodes"));
    let mut causes = Vec::new();
    if let Some((Seen { host, .. }, left)) =
        kept.filter(|(own, left)| left.len() < own.report.gpus.len())
    {
        let left = if left.is_empty() { "none".into() } else { format!("only {}", left.join(",")) };
        causes.push(format!(
            "the script leaves this server {left} of its GPUs on {}; widen its CUDA_VISIBLE_DEVICES or its step, ask for another node, or name the server to scale with {only}",
            host.name
        ));
    }
    if !territory.kept_nodes.is_empty() {
        causes.push(format!(
            "the script keeps {} by starting this server in a step without it; ask for more nodes with no -N on the command line, or give it that node with {nodes}",
            territory.kept_nodes.join(",")
        ));
    }
    let holdings = held.iter().map(|(holder, nodes)| {
        let places: Vec<String> =
            nodes.iter().map(|(node, gpus)| format!("{} on {node}", gpus.join(","))).collect();
        format!("{holder} holds GPUs {}", places.join(" and "))
    });
    if !held.is_empty() {
        let holdings = holdings.collect::<Vec<_>>().join(", and ");
        causes.push(format!(
            "{holdings}; stop it first, ask for more GPUs, or divide the job with {only} or {nodes}"
        ));
    }
    match causes.is_empty() {
        true => format!(
            "ask for more GPUs, or give {} at submission so that the job is sized for it",
            Spelling::Slurm.flag("tp")
        ),
        false => causes.join(". Also, "),
    }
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
                Some(Device { users, .. })
                    if !users.is_empty() && !report.holders.contains_key(*gpu) =>
                {
                    warn(format!(
                        "GPU {gpu} is in use by {}; if that is a leftover, vLLM may run out of memory",
                        users.join(", ")
                    ))
                }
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
        let mut plan = plan(&request, &Territory::default(), &seen, &mut inventory).unwrap();
        number_gpus(&mut plan, &seen, &inventory);
        plan.groups[0].launches[0].env["CUDA_VISIBLE_DEVICES"].clone().unwrap()
    }

    #[test]
    fn uuids_become_numbers_for_releases_that_need_them() {
        assert_eq!(devices_of("0.21.0"), "1,2");
        assert_eq!(devices_of("0.32.0"), "GPU-b,GPU-c");
    }
}
