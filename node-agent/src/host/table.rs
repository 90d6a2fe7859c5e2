//! Makes the table in which each task looks up its variables.

use crate::host::os::{self, env};
use crate::host::site::Site;
use crate::host::slurm::{self, Job};
use anyhow::{Context, Result};
use slurm_vllm_plan::Refusal;
use slurm_vllm_plan::network::{self, Iface};
use slurm_vllm_plan::options::{DEFAULT_TIMEOUT, Options};
use slurm_vllm_plan::slurm::{hostlist, records};
use slurm_vllm_plan::tasks::Table;
use std::net::IpAddr;

/// Who makes a table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Maker {
    One,
    /// Each task of a step makes its own, and all must come to the same head address.
    EachTask,
}

/// The table for a step. `own_hosts` are its nodes, if options were typed on it: those are for its
/// nodes alone, and must fit them.
pub fn for_step(
    job: u32,
    options: &Options,
    own_hosts: Option<&str>,
    maker: Maker,
) -> Result<Table> {
    let (mut options, site) = (options.clone(), Site::load()?);
    site.complete(&mut options);
    let patience = options.timeout.unwrap_or(DEFAULT_TIMEOUT);
    let job = slurm::retry(patience, |_| {}, || Job::show(&job.to_string()))?;
    let table = make(&job, &options, &site, own_hosts, maker)?;
    if own_hosts.is_some() && (options.names_a_size() || !options.ray) {
        table.instances(&options).map_err(|refusal| {
            Refusal::new(format!(
                "{refusal}; a step cannot grow its job, so give the options to sbatch or salloc"
            ))
        })?;
    }
    Ok(table)
}

/// `hosts` narrows the job's nodes to those of one step.
pub fn make(
    job: &Job,
    options: &Options,
    site: &Site,
    hosts: Option<&str>,
    maker: Maker,
) -> Result<Table> {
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
    let instances = table.instances(options).unwrap_or_default();
    let first = instances.first().map_or(0, |parts| parts[0].node);
    let head = &chosen.get(first).context("the step has no nodes")?.0;
    let peer = chosen.iter().map(|(name, _)| name.as_str()).find(|name| name != head);
    table.head = address_of(job.id, head, peer, options.iface.as_ref(), maker)?;
    Ok(table)
}

/// The address of `node` that `peer` reaches. A name can resolve to loopback, or not at all.
fn address_of(
    job: u32,
    node: &str,
    peer: Option<&str>,
    iface: Option<&Iface>,
    maker: Maker,
) -> Result<IpAddr> {
    let is_here = env::get("SLURMD_NODENAME").as_deref() == Some(node);
    let goes_by_name = iface.is_none() && (!is_here || maker == Maker::EachTask);
    if let Some(address) = goes_by_name.then(|| resolve_node(node)).flatten() {
        return Ok(address);
    }
    if is_here {
        return own_address(iface, peer);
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

pub fn own_address(iface: Option<&Iface>, peer: Option<&str>) -> Result<IpAddr> {
    let interfaces = os::net::interfaces();
    let has_choice = interfaces.iter().filter(|interface| interface.is_routable()).nth(1).is_some();
    let in_use = match peer {
        _ if !has_choice => None,
        Some(peer) => resolve_node(peer).and_then(os::net::address_towards),
        None => os::net::resolve(&os::host_name()).into_iter().next(),
    };
    Ok(network::choose(&os::host_name(), &interfaces, iface, in_use)?.address)
}
