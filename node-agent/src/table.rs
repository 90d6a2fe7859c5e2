//! Makes the table in which each task looks up its variables.

use crate::cli::text_of;
use crate::os::{self, env};
use crate::site::Site;
use crate::slurm::{self, Job};
use anyhow::{Context, Result};
use clap::ArgMatches;
use slurm_vllm_plan::network::{self, Iface};
use slurm_vllm_plan::options::{DEFAULT_TIMEOUT, Options};
use slurm_vllm_plan::slurm::{hostlist, records};
use slurm_vllm_plan::tasks::{self, Table};
use slurm_vllm_plan::{names, placement};
use std::net::IpAddr;

/// `hosts` narrows the job's nodes to those of one step.
pub fn make(job: &Job, options: &Options, site: &Site, hosts: Option<&str>) -> Result<Table> {
    let holdings = job.holdings()?;
    let mut nodes: Vec<(String, u32)> =
        holdings.iter().map(|holding| (holding.hosts.clone(), holding.gpus)).collect();
    if let Some(hosts) = hosts.filter(|hosts| Some(*hosts) != job.field("NodeList")) {
        let hosts = hostlist::expand(hosts)?;
        nodes = records::by_node(&holdings)?
            .into_iter()
            .filter(|(name, _)| hosts.contains(name))
            .map(|(name, held)| (name, held.gpus))
            .collect();
    }
    // Jobs that share a node have different ids, and every step of a job gets the same ports.
    let range = site.ports();
    let ray_port = range.start() + (job.id % (range.len() as u32 / 2)) as u16 * 2;
    let mut table = Table {
        job: job.id,
        head: std::net::Ipv4Addr::LOCALHOST.into(),
        ray_port,
        rpc_port: ray_port + 1,
        nodes,
    };
    let chosen = table.chosen_nodes(options)?;
    // Slurm may leave the first node with too few GPUs for rank 0.
    let gpus: Vec<u32> = chosen.iter().map(|(_, gpus)| *gpus).collect();
    let placed = placement::place(&tasks::shape(options), &gpus, true);
    let first = placed.map_or(0, |instances| instances[0][0].node);
    let head = &chosen.get(first).context("the step has no nodes")?.0;
    let peer = chosen.iter().map(|(name, _)| name.as_str()).find(|name| name != head);
    table.head = address_of(job.id, head, peer, options.iface.as_ref())?;
    Ok(table)
}

/// The address of `node` that `peer` reaches. A name can resolve to loopback, or not at all.
fn address_of(job: u32, node: &str, peer: Option<&str>, iface: Option<&Iface>) -> Result<IpAddr> {
    if env::get("SLURMD_NODENAME").as_deref() == Some(node) {
        return own_address(iface, peer);
    }
    if let (None, Some(address)) = (iface, resolve_node(node)) {
        return Ok(address);
    }
    let flags = [
        iface.map(|iface| format!("--iface={iface}")),
        peer.map(|peer| format!("--towards={peer}")),
    ];
    let args: Vec<&str> =
        ["address"].into_iter().chain(flags.iter().flatten().map(String::as_str)).collect();
    Ok(slurm::run_on(job, node, &args)?.parse()?)
}

fn resolve_node(node: &str) -> Option<IpAddr> {
    slurm::node_addresses(node)
        .ok()?
        .iter()
        .find_map(|name| os::net::resolve(name).into_iter().next())
}

fn own_address(iface: Option<&Iface>, peer: Option<&str>) -> Result<IpAddr> {
    let interfaces = os::net::interfaces();
    let has_choice = interfaces.iter().filter(|interface| interface.is_routable()).nth(1).is_some();
    let in_use = match peer {
        _ if !has_choice => None,
        Some(peer) => resolve_node(peer).and_then(os::net::address_towards),
        None => os::net::resolve(&os::host_name()).into_iter().next(),
    };
    Ok(network::choose(&os::host_name(), &interfaces, iface, in_use)?.address)
}

/// srun's own variables do not describe its step yet, or describe the step that it runs in.
fn step_hosts(job: u32) -> Result<String> {
    let step = format!("{job}.{}", env::get("SLURM_STEP_ID").context("there is no step")?);
    let record = slurm::query("scontrol", &["show", "step", &step])?.answer()?;
    let hosts = records::field(&record, "NodeList");
    Ok(hosts.with_context(|| format!("Slurm lists no nodes for step {step}"))?.into())
}

/// For the plugin in `srun`.
pub fn print(matches: &ArgMatches) -> Result<i32> {
    let mut options = Options::decode(&env::get(names::OPTIONS).unwrap_or_default())?;
    let site = Site::load()?;
    site.complete(&mut options);
    let id = matches.get_one::<u32>("job").context("there is no job")?;
    let patience = options.timeout.unwrap_or(DEFAULT_TIMEOUT);
    // The plugin takes all that is printed on standard error for the refusal.
    let job = slurm::retry(patience, |_| {}, || Job::show(&id.to_string()))?;
    // Options typed on a step are for that step's nodes.
    let typed = matches.get_flag("check");
    let hosts = typed.then(|| slurm::retry(patience, |_| {}, || step_hosts(job.id))).transpose()?;
    let table = make(&job, &options, &site, hosts.as_deref())?;
    if typed && (options.names_a_size() || !options.ray) {
        let gpus: Vec<u32> =
            table.chosen_nodes(&options)?.into_iter().map(|(_, gpus)| gpus).collect();
        let placed = placement::place(&tasks::shape(&options), &gpus, true);
        placed.map_err(|refusal| {
            anyhow::anyhow!(
                "{refusal}; a step cannot grow its job, so give the options to sbatch or salloc"
            )
        })?;
    }
    println!("{table}");
    Ok(0)
}

pub fn print_address(matches: &ArgMatches) -> Result<i32> {
    let iface = text_of(matches, "iface").map(|text| Iface::parse(&text)).transpose()?;
    println!("{}", own_address(iface.as_ref(), text_of(matches, "towards").as_deref())?);
    Ok(0)
}
