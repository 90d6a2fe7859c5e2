//! Chooses a number of nodes, and of GPUs and tasks on each.

use super::Ask;
use super::need::Need;
use super::pool::{Offer, Pool};
use crate::values::{Instances, NodeChoice};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Choice {
    pub nodes: u32,
    /// GPUs a node; `None` where the job's own request stands and Slurm divides its GPUs.
    pub gpus: Option<u32>,
    /// Tasks a node; `None` where a typed total does not divide evenly.
    pub tasks: Option<u32>,
}

impl Choice {
    pub fn grows(&self, ask: &Ask) -> bool {
        self.gpus.is_some()
            && (self.nodes > ask.typed_or_script_nodes() || self.gpus > ask.gpus_a_node())
    }
}

pub fn choose(need: &Need, ask: &Ask, pool: &Pool) -> Option<Choice> {
    if holds_unevenly(need, ask, pool) {
        return Some(Choice { nodes: ask.typed_or_script_nodes(), gpus: None, tasks: None });
    }
    let before = ask.gpus_a_node();
    // A total with no node count may have to be spread over more nodes than one.
    let least = before.filter(|gpus| ask.nodes.is_some() || *gpus <= pool.most_gpus()).unwrap_or(1);
    let least = if ask.is_typed("gpus") && ask.gres.is_none() { 1 } else { least };
    let wants_all = need.shape.instances == Instances::Auto && before.is_none();
    (least..=pool.most_gpus())
        .filter_map(|gpus| {
            let (nodes_each, fewest) = fewest_nodes(need, gpus)?;
            let choice = first_allowed(need, ask, pool, gpus, fewest)?;
            let unchanged = !choice.grows(ask) && choice.gpus == before;
            let idle_nodes = choice.nodes > need.shape.least().saturating_mul(nodes_each)
                && need.nodes.is_none()
                && need.is_alone()
                && !wants_all;
            // Fewer nodes are better, unless the script depends on its GPUs a node. A node that is
            // taken whole has them all in any case.
            let size = match before {
                Some(_) if need.keeps_shape && !ask.is_typed("gpus") && !ask.exclusive => {
                    (gpus, choice.nodes)
                }
                None if wants_all => (choice.nodes, u32::MAX - gpus),
                _ => (choice.nodes, gpus),
            };
            Some(((!unchanged, idle_nodes, nodes_each, size), choice))
        })
        .min_by_key(|(preference, _)| *preference)
        .map(|(_, choice)| choice)
}

/// With `gpus` on each node: the nodes of one instance, and of the job.
pub fn fewest_nodes(need: &Need, gpus: u32) -> Option<(u32, u32)> {
    let shape = &need.shape;
    let (each, used) = if gpus >= shape.width {
        (1, shape.least().div_ceil(gpus / shape.width))
    } else {
        let each = shape.width / shape.part_sizes(gpus).first()?;
        (each, shape.least().checked_mul(each)?)
    };
    match need.nodes.as_ref().map(NodeChoice::extent) {
        Some((chosen, reach)) => (used <= chosen).then_some((each, reach)),
        None => Some((each, used)),
    }
}

/// The fewest nodes from `fewest` up that the typed options allow and the partition has.
fn first_allowed(need: &Need, ask: &Ask, pool: &Pool, gpus: u32, fewest: u32) -> Option<Choice> {
    let typed_range = ask.nodes.filter(|_| ask.is_typed("nodes"));
    let floor = fewest.max(ask.typed_or_script_nodes()).max(pool.partition.min_nodes);
    // A typed range may start with its lower bound.
    let ceiling = typed_range.map_or(u32::MAX, |(least, _)| least.max(ask.nodelist.len() as u32));
    let ceiling =
        ceiling.min(pool.partition.max_nodes.unwrap_or(u32::MAX)).min(pool.offers.len() as u32);
    let totals_typed = ask.is_typed("ntasks") || ask.is_typed("gpus");
    let tries = if totals_typed { usize::MAX } else { 1 };
    (floor..=ceiling)
        .filter(|nodes| need.fits(*nodes, gpus))
        .take(tries)
        .filter_map(|nodes| {
            let tasks = tasks_a_node(ask, nodes, gpus)?;
            let choice = Choice { nodes, gpus: Some(gpus), tasks };
            let is_allowed = gpus_can_be_spelled(ask, &choice) && exists(ask, pool, &choice);
            (is_allowed && !may_mix_sizes(need, ask, pool, &choice)).then_some(choice)
        })
        .next()
}

/// The outer `None` is a contradiction with typed options.
fn tasks_a_node(ask: &Ask, nodes: u32, gpus: u32) -> Option<Option<u32>> {
    let typed_total = ask.ntasks.filter(|_| ask.is_typed("ntasks"));
    if let Some(each) = ask.ntasks_per_gpu {
        let tasks = gpus.checked_mul(each)?;
        return typed_total
            .is_none_or(|all| Some(all) == nodes.checked_mul(tasks))
            .then_some(Some(tasks));
    }
    let Some(all) = typed_total else {
        return Some(Some(ask.tasks_a_node()));
    };
    let even = all.is_multiple_of(nodes).then_some(all / nodes);
    match ask.ntasks_per_node {
        _ if all < nodes => None,
        Some(each) if ask.is_typed("ntasks-per-node") => {
            (nodes == all.div_ceil(each)).then_some(even)
        }
        _ => Some(even),
    }
}

fn gpus_can_be_spelled(ask: &Ask, choice: &Choice) -> bool {
    let gpus = choice.gpus.unwrap_or(0);
    let kept = |name, given: &Option<crate::slurm::gres::Gpus>, count: u32| match given {
        Some(given) => !ask.is_typed(name) || given.count == count,
        // A typed --gres without GPUs would replace ours; --gpus-per-node is used then.
        None => true,
    };
    let per_task = match (&ask.gpus_per_task, choice.tasks) {
        (None, _) => true,
        (Some(_), Some(tasks)) => {
            gpus.is_multiple_of(tasks) && kept("gpus-per-task", &ask.gpus_per_task, gpus / tasks)
        }
        (Some(_), None) => false,
    };
    per_task
        && kept("gres", &ask.gres, gpus)
        && kept("gpus-per-node", &ask.gpus_per_node, gpus)
        && kept("gpus", &ask.gpus, gpus.saturating_mul(choice.nodes))
        && ask.fixed_gpus.as_ref().is_none_or(|fixed| fixed.count == gpus)
}

/// The nodes that could be one of `choice`, with the CPUs and memory that the job already asks for.
pub fn fitting<'a>(
    ask: &Ask,
    pool: &'a Pool,
    choice: &Choice,
) -> impl Iterator<Item = &'a Offer> + use<'a> {
    let gpus = choice.gpus.unwrap_or(1);
    let for_gpus = |each: Option<u64>| each.unwrap_or(0).saturating_mul(gpus.into());
    let tasks = choice.tasks.unwrap_or(ask.ntasks.unwrap_or(1).div_ceil(choice.nodes));
    let site_cpus = pool.partition.default_cpus_per_gpu.filter(|_| ask.cpus_per_task.is_none());
    let cpus = for_gpus(ask.cpus_per_gpu.map(u64::from).or(site_cpus))
        .max(u64::from(tasks) * u64::from(ask.cpus_per_task.unwrap_or(1)));
    let site_memory =
        pool.partition.default_memory_per_gpu.filter(|_| ask.memory_per_cpu.is_none());
    let memory = ask.memory_mb.unwrap_or(for_gpus(ask.memory_per_gpu.or(site_memory)));
    pool.offers.iter().filter(move |offer| {
        offer.gpus >= gpus && u64::from(offer.cpus) >= cpus && offer.memory_mb >= memory
    })
}

fn exists(ask: &Ask, pool: &Pool, choice: &Choice) -> bool {
    let required = fitting(ask, pool, choice).filter(|offer| offer.required).count();
    required == ask.nodelist.len() && fitting(ask, pool, choice).count() >= choice.nodes as usize
}

/// A whole node comes with all its GPUs. Once one node can hold an instance, no instance spans
/// nodes, so the smaller nodes of such a mix would hold nothing.
fn may_mix_sizes(need: &Need, ask: &Ask, pool: &Pool, choice: &Choice) -> bool {
    let holds_one = |offer: &Offer| offer.gpus >= need.shape.width;
    let is_named = ask.nodelist.len() == choice.nodes as usize;
    let offers = || fitting(ask, pool, choice).filter(|offer| offer.required || !is_named);
    ask.exclusive && need.shape.least() > 1 && offers().any(holds_one) && !offers().all(holds_one)
}

/// Whether a request that leaves the division of GPUs to Slurm holds, however Slurm divides them.
fn holds_unevenly(need: &Need, ask: &Ask, pool: &Pool) -> bool {
    if ask.gres.is_some()
        || ask.gpus_per_node.is_some()
        || ask.fixed_gpus.is_some()
        || need.nodes.is_some()
        || !need.is_alone()
    {
        return false;
    }
    let nodes = ask.typed_or_script_nodes();
    let by_task =
        ask.gpus_per_task.as_ref().zip(ask.ntasks).filter(|_| ask.ntasks_per_node.is_none());
    let total = by_task.map(|(each, tasks)| each.count.saturating_mul(tasks));
    let total =
        total.or(ask.gpus.as_ref().filter(|_| ask.gpus_per_task.is_none()).map(|all| all.count));

    // Whole nodes that are known in advance give exact counts.
    let named = ask.nodelist.len() == nodes as usize;
    let known = pool.offers.iter().filter(|offer| offer.gpus > 0 && (offer.required || !named));
    let counts: Vec<u32> = known.map(|offer| offer.gpus).collect();
    let whole = total.map_or(ask.exclusive && ask.gpus_per_task.is_none(), |all| {
        all == counts.iter().sum::<u32>()
    });
    if whole
        && nodes > 1
        && counts.len() == nodes as usize
        && counts.iter().any(|n| *n != counts[0])
    {
        return need.fits_on(&counts);
    }

    let Some(total) = total.filter(|_| nodes > 1 && ask.nodes.is_some()) else {
        return false;
    };
    let mut sizes: Vec<u32> = pool.offers.iter().map(|offer| offer.gpus).collect();
    sizes.sort_unstable_by(|a, b| b.cmp(a));
    if sizes.len() < nodes as usize || sizes[..nodes as usize].iter().sum::<u32>() < total {
        return false;
    }
    // At worst each node is left with just under one instance's GPUs.
    let width = need.shape.width;
    let grain = by_task.map_or(1, |(each, _)| each.count.max(1));
    let waste = if grain.is_multiple_of(width) { 0 } else { nodes.saturating_mul(width - 1) };
    let tasks_suffice = ask.ntasks.is_none_or(|tasks| tasks >= nodes);
    tasks_suffice && total.saturating_sub(waste).div_ceil(width) >= need.shape.least()
}
