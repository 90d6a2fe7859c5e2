//! Before anything runs: asks the nodes, plans, takes what the plan needs, and checks it.

use super::copies::{self, Copies};
use super::inventory::{self, Seen};
use super::links::Links;
use super::{Service, files, own_ray, weights};
use crate::host::lease::{self, Owner};
use crate::host::os::{env, private_dir};
use crate::invocation::software::Installation;
use anyhow::{Result, bail};
use slurm_vllm_control::messages::{Claim, FromAgent, Report, ToAgent};
use slurm_vllm_control::record::NodeGpus;
use slurm_vllm_model::{Location, Model};
use slurm_vllm_plan::service::{Endpoint, Experts, Inventory, Listener, Plan, Role};
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

/// Services that start at once from different nodes can each take a part of what the other wants.
const ATTEMPTS: usize = 5;

pub struct Arranged {
    pub plan: Plan,
    pub inventory: Inventory,
    pub job_gpus: Vec<NodeGpus>,
    /// The agents' doors, where they have opened one.
    pub doors: BTreeMap<usize, SocketAddr>,
    pub copies: Copies,
}

/// What can be found out on the script's node while the agents start.
pub struct Homework {
    pub installation: Installation,
    pub location: Location,
    pub model: Option<Model>,
    pub files: files::Named,
    pub own_ray: bool,
    pub kept_from_ray_workers: Vec<String>,
    pub refuses_statistics: bool,
    pub needs_bytecode: bool,
}

pub async fn homework(service: &Service) -> Result<Homework> {
    let (call, job, ray_only) = (service.call.clone(), service.job, service.request.options.ray);
    let looking = spawn_blocking(move || {
        let location = crate::invocation::model::locate(&call);
        let own_ray = !ray_only && own_ray::exists(job, &call);
        let config = (own_ray::kept_from_workers(&call), own_ray::refuses_statistics(&call));
        (
            crate::invocation::model::read(&call, &location),
            location,
            files::named_by(&call),
            own_ray,
            config,
        )
    });
    // It looks at the script's files too, before it first waits.
    let call = service.call.clone();
    let inspecting = spawn_blocking(move || {
        let installation =
            Handle::current().block_on(crate::invocation::software::inspect(&call, !ray_only))?;
        let needs_bytecode =
            installation.package.as_deref().is_some_and(slurm_vllm_warmup::cache::needs_bytecode);
        anyhow::Ok((installation, needs_bytecode))
    });
    let (installation, needs_bytecode) = inspecting.await??;
    if ray_only && installation.software.ray.is_none() {
        bail!(
            "Ray is not installed in this Python; install it, or name the environment with {}=ENV/bin/vllm",
            service.request.options.flag("command")
        );
    }
    let (model, location, files, own_ray, (kept_from_ray_workers, refuses_statistics)) =
        looking.await?;
    if let Location::Missing(reason) = &location
        && (installation.has_hub_client
            || service.call.flags.model().is_some_and(crate::invocation::model::is_path))
    {
        bail!("{reason}");
    }
    Ok(Homework {
        installation,
        location,
        model,
        files,
        own_ray,
        kept_from_ray_workers,
        refuses_statistics,
        needs_bytecode,
    })
}

pub async fn arrange(
    service: &Service,
    links: &mut Links,
    homework: &mut Homework,
) -> Result<Arranged> {
    let offline = weights::download(service, links, homework).await?;
    let homework = &*homework;
    let mut inventory = Inventory {
        nodes: Vec::new(),
        script_node: service.territory.script_node,
        software: homework.installation.software.clone(),
        env: service.call.env.clone(),
        site_env: service.engine_variables(homework, offline),
        site_layout: service.site.layout,
        experts: Experts::None,
        scratch: service.scratch.clone(),
        scratch_is_noexec: env::path(&service.scratch).parent().is_some_and(private_dir::is_noexec),
        moved: Default::default(),
        own_caches: service.site.cache_dir.is_some(),
        own_ray: homework.own_ray,
        kept_from_ray_workers: homework.kept_from_ray_workers.clone(),
    };
    let Taken { seen, nodes, doors } =
        take_in_turn(service, links, homework, &mut inventory).await?;
    (0..links.hosts.len())
        .filter(|node| nodes.binary_search(node).is_err())
        .for_each(|node| links.dismiss(node));
    let may_spread = weights::plainly_loaded(service, &homework.location).is_some();
    let copies =
        copies::make(service, links, &mut inventory, &nodes, &homework.files, may_spread).await?;

    let mut plan = match service.request.options.ray {
        true => slurm_vllm_plan::service::plan_ray(&service.request, &inventory),
        false => slurm_vllm_plan::service::plan(&service.request, &inventory)?,
    };
    inventory::number_gpus(&mut plan, &seen, &inventory);
    for (index, group) in plan.groups.iter().enumerate() {
        links.send(group.instances[0][0].0, ToAgent::Tunnel(index, group.listener.clone()));
    }
    let job_gpus =
        seen.into_iter().map(|seen| NodeGpus { node: seen.host.name, gpus: seen.report.gpus });
    let arranged = Arranged { plan, inventory, job_gpus: job_gpus.collect(), doors, copies };
    weights::read_ahead(service, links, &arranged.plan, &arranged.inventory, &homework.location)
        .await?;
    check_reach(service, links, &arranged).await?;
    Ok(arranged)
}

/// What the agents have taken for the service.
struct Taken {
    seen: Vec<Seen>,
    /// The nodes that have a part in it, in order.
    nodes: Vec<usize>,
    doors: BTreeMap<usize, SocketAddr>,
}

/// Services of one script plan one at a time, so that each sees what the others have taken.
async fn take_in_turn(
    service: &Service,
    links: &mut Links,
    homework: &Homework,
    inventory: &mut Inventory,
) -> Result<Taken> {
    let queue = Owner::new("another service that is starting");
    queue.announce_stop();
    let name = lease::job_name(service.job, "planning");
    let _turn = links.meanwhile(async { Ok(queue.take(&name).await) }).await?;
    let mut contested = String::new();
    for _ in 0..ATTEMPTS {
        match take(service, links, homework, inventory).await? {
            Ok(taken) => return Ok(taken),
            Err(reason) => contested = reason,
        }
    }
    bail!("{contested}; start the services one after the other")
}

async fn survey(service: &Service, links: &mut Links) -> Result<Vec<Seen>> {
    links.send_to_all(&ToAgent::Survey);
    let all = 0..links.hosts.len();
    let as_report =
        |message| if let FromAgent::Report(report) = message { Some(*report) } else { None };
    let reports = links.gather(all.clone(), service.patience, &service.console, as_report).await?;
    let remote = all
        .filter(|node| Some(*node) != service.territory.script_node)
        .find_map(|node| links.get(node));
    let address_in_use = |node| match Some(node) == service.territory.script_node {
        true => remote.map(|link| link.our_address),
        false => links.get(node).map(|link| link.agent_address),
    };
    let seen = |(node, report): (usize, Report)| Seen {
        host: links.hosts[node].clone(),
        report,
        address_in_use: address_in_use(node),
    };
    Ok(reports.into_iter().map(seen).collect())
}

/// Plans on what is free, and claims it. The inner error is a claim that another service won.
async fn take(
    service: &Service,
    links: &mut Links,
    homework: &Homework,
    inventory: &mut Inventory,
) -> Result<Result<Taken, String>> {
    let seen = survey(service, links).await?;
    let draft = crate::invocation::model::plan(
        homework.model.as_ref(),
        &service.request,
        inventory,
        |inventory| inventory::plan(&service.request, &service.territory, &seen, inventory),
        |plan| inventory::gpu_memory_bytes(plan, &seen),
    )?;
    inventory::check_steps(&draft, &seen)?;
    let mut warnings = inventory::check_nodes(&draft, &seen)?;
    if let Some(model) = &homework.model {
        let (vllm, memory) = (inventory.software.vllm, inventory::gpu_memory_bytes(&draft, &seen));
        warnings.extend(crate::invocation::model::check(
            model,
            &service.request,
            &draft,
            vllm,
            memory,
        )?);
    }

    let claims = claims(service, &draft, homework);
    let mut taken = Taken { seen, nodes: claims.keys().copied().collect(), doors: BTreeMap::new() };
    claims.into_iter().for_each(|(node, claim)| links.send(node, ToAgent::Claim(Box::new(claim))));
    let as_answer = |message| match message {
        FromAgent::Claimed { ports, agent_port, spare } => Some(Ok((ports, agent_port, spare))),
        FromAgent::Refused { reason, .. } => Some(Err(reason)),
        _ => None,
    };
    for (index, answer) in
        links.gather(taken.nodes.clone(), service.patience, &service.console, as_answer).await?
    {
        let node = &mut inventory.nodes[index];
        let (ports, door, spare) = match answer {
            Ok(answer) => answer,
            Err(reason) => return Ok(Err(format!("{}: {reason}", node.name))),
        };
        node.ports = ports;
        taken.doors.extend(door.map(|port| (index, SocketAddr::new(node.address, port))));
        inventory.moved.spare.insert(index, spare);
    }
    let lines = homework.installation.note.iter().chain(&draft.notes).chain(&warnings);
    lines.for_each(|line| service.console.say(line));
    Ok(Ok(taken))
}

fn claims(service: &Service, plan: &Plan, homework: &Homework) -> BTreeMap<usize, Claim> {
    let mut claims: BTreeMap<usize, Claim> = BTreeMap::new();
    for group in &plan.groups {
        let first = group.launches[0].node;
        for launch in &group.launches {
            let claim = claims.entry(launch.node).or_insert_with(|| Claim {
                ports: plan.ports_used[launch.node],
                software: homework.installation.paths.clone(),
                folders: homework.files.folders.clone(),
                ..Claim::default()
            });
            claim.gpus.extend(launch.gpus.iter().cloned());
            claim.needs_agent_port |=
                launch.node == first && group.launches.iter().any(|other| other.node != first);
            match (launch.role, &group.listener, &service.request.endpoint) {
                (Role::Head, Listener::Endpoint, Endpoint::Tcp { host, port }) => {
                    claim.endpoint = Some((host.clone(), *port))
                }
                (Role::Head, Listener::Unix(_) | Listener::Loopback(_), _)
                    if Some(launch.node) != service.territory.script_node =>
                {
                    claim.needs_agent_port = true
                }
                _ => {}
            }
        }
    }
    claims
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
