//! Before anything runs: asks the nodes, plans, takes what the plan needs, and checks it.

use super::inventory::{self, Seen};
use super::links::Links;
use super::{Service, download, files, own_ray};
use crate::lease::{self, Tenant};
use crate::software::Installation;
use crate::wire::{Claim, FromAgent, Report, ToAgent, Warm};
use anyhow::{Context, Result, bail};
use slurm_vllm_model::Location;
use slurm_vllm_plan::service::{Endpoint, Inventory, Listener, Plan, Role};
use slurm_vllm_plan::text::{self, count};
use slurm_vllm_plan::vllm::version::Feature;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

/// Services that start at once from different nodes can each take a part of what the other wants.
const ATTEMPTS: usize = 5;

pub struct Arranged {
    pub plan: Plan,
    pub inventory: Inventory,
    /// The agents' doors, where they have opened one.
    pub doors: BTreeMap<usize, SocketAddr>,
}

/// What can be found out on the script's node while the agents start.
pub struct Homework {
    pub installation: Installation,
    pub location: Location,
    pub files: files::Named,
    pub own_ray: bool,
}

pub async fn homework(service: &Service) -> Result<Homework> {
    let (call, job, ray_only) = (service.call.clone(), service.job, service.request.options.ray);
    let looking = tokio::task::spawn_blocking(move || {
        (
            crate::model::locate(&call),
            files::named_by(&call, Vec::new()),
            !ray_only && own_ray::exists(job, &call),
        )
    });
    let installation = crate::software::inspect(&service.call, !ray_only).await?;
    if ray_only && installation.software.ray.is_none() {
        bail!(
            "Ray is not installed in this Python; install it, or name the environment with {}=ENV/bin/vllm",
            service.request.options.flag("command")
        );
    }
    let (location, files, own_ray) = looking.await?;
    if let Location::Missing(reason) = &location
        && (installation.has_hub_client
            || service.call.flags.model().is_some_and(crate::model::is_path))
    {
        bail!("{reason}");
    }
    Ok(Homework { installation, location, files, own_ray })
}

pub async fn arrange(
    service: &Service,
    links: &mut Links,
    mut homework: Homework,
) -> Result<Arranged> {
    let (console, patience) = (&service.console, service.patience);
    let is_online = service.call.variable("HF_HUB_OFFLINE").is_none();
    let several_readers = links.hosts.len() > 1 || service.request.shape.least() > 1;
    let mut offline = false;
    if homework.installation.has_hub_client
        && several_readers
        && matches!(homework.location, Location::Download)
    {
        offline = links
            .meanwhile(download::once(
                &service.call,
                &homework.installation.software.python,
                patience,
                console,
            ))
            .await?;
        homework.location = crate::model::locate(&service.call);
    }
    // A hub cache on the script's node alone would leave offline ranks with nothing to load.
    if let (Location::Folder(snapshot), true) = (&homework.location, offline || !is_online)
        && let Some(repository) = snapshot
            .parent()
            .filter(|parent| parent.ends_with("snapshots"))
            .and_then(|parent| parent.parent())
    {
        homework.files =
            files::named_by(&service.call, vec![snapshot.clone(), repository.join("refs")]);
    }

    // Services of one script plan one at a time, so that each sees what the others have taken.
    let queue = Tenant::new("another service that is starting");
    queue.announce_stop();
    let turn = links
        .meanwhile(async { Ok(queue.take(&lease::job_name(service.job, "planning")).await) })
        .await?;
    let mut contested = String::new();
    for _ in 0..ATTEMPTS {
        links.send_to_all(&ToAgent::Survey);
        let as_report =
            |message| if let FromAgent::Report(report) = message { Some(*report) } else { None };
        let reports = links.gather(0..links.hosts.len(), patience, console, as_report).await?;
        match attempt(service, links, &homework, &reports, offline).await? {
            Ok((arranged, missing)) => {
                drop(turn);
                send_files(service, links, &arranged, &homework.files, missing).await?;
                check_reach(service, links, &arranged).await?;
                read_ahead(service, links, &arranged, &homework.location);
                return Ok(arranged);
            }
            Err(reason) => contested = reason,
        }
    }
    bail!("{contested}; start the services one after the other")
}

/// The files that each node lacks.
type Missing = BTreeMap<usize, Vec<usize>>;

/// The inner error is a claim that another service got to first.
async fn attempt(
    service: &Service,
    links: &mut Links,
    homework: &Homework,
    reports: &BTreeMap<usize, Report>,
    offline: bool,
) -> Result<Result<(Arranged, Missing), String>> {
    let (request, console) = (&service.request, &service.console);
    let hosts = links.hosts.clone();
    let remote = (0..hosts.len())
        .filter(|node| Some(*node) != service.script_node)
        .find_map(|node| links.get(node));
    let address_in_use = |node| match Some(node) == service.script_node {
        true => remote.map(|link| link.our_address),
        false => links.get(node).map(|link| link.agent_address),
    };
    let seen: Vec<Seen> = reports
        .iter()
        .map(|(node, report)| Seen {
            host: &hosts[*node],
            report,
            address_in_use: address_in_use(*node),
        })
        .collect();
    let mut inventory = Inventory {
        nodes: Vec::new(),
        script_node: service.script_node,
        software: homework.installation.software.clone(),
        env: service.call.env.clone(),
        site_env: service.engine_variables(&homework.installation, offline),
        site_layout: service.site.layout,
        scratch: service.scratch.clone(),
        own_ray: homework.own_ray,
        kept_from_ray_workers: own_ray::kept_from_workers(&service.call),
    };
    let draft = inventory::plan(request, &seen, &mut inventory)?;
    let mut warnings = inventory::check_nodes(&draft, &seen)?;
    if let Some(model) = crate::model::read(&service.call, &homework.location) {
        let group = draft.groups[0].instances.len() as u32;
        warnings.extend(crate::model::check(
            &model,
            request,
            group,
            inventory::gpu_memory_bytes(&draft, &seen),
        )?);
    }

    let claims = claims(service, &draft, homework);
    let nodes: Vec<usize> = claims.keys().copied().collect();
    claims.into_iter().for_each(|(node, claim)| links.send(node, ToAgent::Claim(Box::new(claim))));
    let as_answer = |message| match message {
        FromAgent::Claimed { ports, door, missing } => Some(Ok((ports, door, missing))),
        FromAgent::Refused { reason, .. } => Some(Err(reason)),
        _ => None,
    };
    let (mut doors, mut lacking) = (BTreeMap::new(), Missing::new());
    for (node, answer) in
        links.gather(nodes.iter().copied(), service.patience, console, as_answer).await?
    {
        let (ports, door, missing) = match answer {
            Ok(answer) => answer,
            Err(reason) => return Ok(Err(format!("{}: {reason}", hosts[node].name))),
        };
        inventory.nodes[node].ports = ports;
        doors.extend(door.map(|port| (node, SocketAddr::new(inventory.nodes[node].address, port))));
        lacking.extend((!missing.is_empty()).then_some((node, missing)));
    }
    (0..hosts.len())
        .filter(|node| nodes.binary_search(node).is_err())
        .for_each(|node| links.dismiss(node));

    let mut plan = match request.options.ray {
        true => slurm_vllm_plan::service::plan_ray(request, &inventory),
        false => slurm_vllm_plan::service::plan(request, &inventory)?,
    };
    inventory::number_gpus(&mut plan, &seen, &inventory);
    for (index, group) in plan.groups.iter().enumerate() {
        links.send(group.instances[0][0].0, ToAgent::Tunnel(index, group.listener.clone()));
    }
    homework
        .installation
        .note
        .iter()
        .chain(&draft.notes)
        .chain(&warnings)
        .for_each(|line| console.say(line));
    Ok(Ok((Arranged { plan, inventory, doors }, lacking)))
}

fn claims(service: &Service, plan: &Plan, homework: &Homework) -> BTreeMap<usize, Claim> {
    let mut claims: BTreeMap<usize, Claim> = BTreeMap::new();
    for group in &plan.groups {
        let first = group.launches[0].node;
        for launch in &group.launches {
            let claim = claims.entry(launch.node).or_insert_with(|| {
                let files = if Some(launch.node) == service.script_node {
                    files::Named::default()
                } else {
                    homework.files.clone()
                };
                Claim {
                    ports: plan.ports_used[launch.node],
                    software: homework.installation.paths.clone(),
                    folders: files.folders,
                    files: files.files,
                    ..Claim::default()
                }
            });
            claim.gpus.extend(launch.gpus.iter().cloned());
            claim.needs_door |=
                launch.node == first && group.launches.iter().any(|other| other.node != first);
            match (launch.role, &group.listener, &service.request.endpoint) {
                (Role::Head, Listener::Endpoint, Endpoint::Tcp { host, port }) => {
                    claim.endpoint = Some((host.clone(), *port))
                }
                (Role::Head, Listener::Unix(_) | Listener::Loopback(_), _)
                    if Some(launch.node) != service.script_node =>
                {
                    claim.needs_door = true
                }
                _ => {}
            }
        }
    }
    claims
}

async fn send_files(
    service: &Service,
    links: &mut Links,
    arranged: &Arranged,
    named: &files::Named,
    missing: Missing,
) -> Result<()> {
    let mut sending = tokio::task::JoinSet::new();
    for (node, positions) in missing {
        let name = links.hosts[node].name.clone();
        let files: Vec<_> = positions
            .iter()
            .filter_map(|position| Some((*position, named.files.get(*position)?.clone())))
            .collect();
        let megabytes = files.iter().map(|(_, file)| file.size).sum::<u64>().div_ceil(1_000_000);
        let first = files.first().map_or("", |(_, file)| &file.path);
        service.console.say(&format!(
            "copying {} ({megabytes} MB) to {name}, which lacks {first}",
            count(files.len(), "file")
        ));
        let (door, token) = (arranged.doors[&node], service.door_token(&name));
        sending.spawn(async move {
            for (position, file) in files {
                files::send(door, token, position, &file).await.context(name.clone())?;
            }
            anyhow::Ok(())
        });
    }
    links
        .meanwhile(async {
            while let Some(sent) = sending.join_next().await {
                sent??;
            }
            Ok(())
        })
        .await
}

/// Every node must reach its group's head, unless it has already come to us by that address.
async fn check_reach(service: &Service, links: &mut Links, arranged: &Arranged) -> Result<()> {
    let mut to_reach: BTreeMap<usize, BTreeSet<SocketAddr>> = BTreeMap::new();
    for group in &arranged.plan.groups {
        let head = group.launches[0].node;
        for node in group.launches.iter().map(|launch| launch.node).filter(|node| *node != head) {
            let door = arranged.doors[&head];
            if links.get(node).is_some_and(|link| link.our_address != door.ip()) {
                to_reach.entry(node).or_default().insert(door);
            }
        }
    }
    to_reach.iter().for_each(|(node, doors)| {
        links.send(*node, ToAgent::Reach(doors.iter().copied().collect()))
    });
    let reached = |message| (message == FromAgent::Reached).then_some(());
    links.gather(to_reach.into_keys(), service.patience, &service.console, reached).await.map(drop)
}

fn read_ahead(service: &Service, links: &Links, arranged: &Arranged, location: &Location) {
    let (request, flags) = (&service.request, &service.request.flags);
    let plain_load = flags
        .value("load-format")
        .is_none_or(|format| ["auto", "safetensors", "hf"].contains(&format));
    let Location::Folder(folder) = location else { return };
    if !plain_load || flags.has("safetensors-load-strategy") {
        return;
    }
    let files: Vec<_> = slurm_vllm_model::weight_files(folder)
        .into_iter()
        .map(|(path, size)| (text::from_os(path), size))
        .collect();
    let stage_width = (request.shape.width / request.pp) as usize;
    let mut stages: BTreeMap<usize, std::ops::Range<u32>> = BTreeMap::new();
    for instance in arranged.plan.groups.iter().flat_map(|group| &group.instances) {
        let mut rank = 0;
        for (node, gpus) in instance {
            let own = (rank / stage_width) as u32..(rank + gpus.len()).div_ceil(stage_width) as u32;
            stages
                .entry(*node)
                .and_modify(|all| *all = all.start.min(own.start)..all.end.max(own.end))
                .or_insert(own);
            rank += gpus.len();
        }
    }
    let vllm_prefetches = arranged.inventory.software.vllm.has(Feature::Prefetch);
    for (node, stages) in stages {
        let memory_bytes = links.hosts[node].memory_mb << 20;
        links.send(
            node,
            ToAgent::Warm(Box::new(Warm {
                files: files.clone(),
                stages,
                pp: request.pp,
                memory_bytes,
                vllm_prefetches,
            })),
        );
    }
}
