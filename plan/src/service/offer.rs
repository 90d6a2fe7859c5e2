//! Which GPUs a server is offered: those that the script has left to it, and that have room.

use super::gpus::{self, Held, Portion, Room};
use super::{Node, NodeReport, Origin, Pool, Request};
use crate::ids::NodeId;
use crate::options::Spelling;
use crate::values::{Instances, Layout};
use std::collections::BTreeMap;

/// What the script has left to this server.
#[derive(Debug, Clone, Default)]
pub struct Territory {
    /// The script's other nodes, which it kept by starting the server in a step without them.
    pub kept_nodes: Vec<String>,
    pub has_added_nodes: bool,
    /// Whether the job's Ray cluster is ours, and so has all of its GPUs.
    pub has_ray_option: bool,
    /// How many GPUs the script asked for on this node, if sizing may have added some.
    pub own_gpus: Option<usize>,
    /// The GPUs that the server would have seen, and the positions among those that it names.
    pub visible: Option<Vec<String>>,
    pub device_ids: Option<Vec<String>>,
    /// The node-wide numbers of the GPUs of its step.
    pub step_gpus: Vec<String>,
    /// The pins of the script's other programs.
    pub other_pins: Vec<Vec<String>>,
}

/// The GPUs to try a placement on.
pub(super) struct Offer {
    pub nodes: Vec<NodeId>,
    /// For each of `nodes`, in the order in which to take them.
    pub gpus: Vec<Vec<String>>,
    /// The line that says so, if it has GPUs which the script may have meant for something else.
    pub note: Option<String>,
}

/// Offers from the most modest to the widest. `choices` are those of `own`, the script's node.
pub(super) fn offers<'a>(
    request: &'a Request,
    pool: &'a Pool,
    own: Option<NodeId>,
    choices: &'a [Vec<String>],
    is_at_home: bool,
    is_on_own_ray: bool,
) -> impl Iterator<Item = Offer> + 'a {
    // A server that the options leave alone stays on the script's node, if there is room left.
    let at_home = (request.origin == Origin::LeftOut && is_at_home).then_some(1);
    let offer = move |room: Room, spread: usize, choice: usize| {
        let gpus = pool.iter().take(spread).map(|(id, node)| {
            let offered = if Some(*id) == own { &choices[choice] } else { &node.report.gpus };
            usable(request, offered, &node.report, room, is_on_own_ray)
        });
        let note = own.filter(|_| choice > 0).map(|own| {
            let more = choices[choice].iter().filter(|gpu| !choices[0].contains(gpu));
            format!(
                "the options need more GPUs than the script leaves free on {}, so the service may also use {} there",
                pool[&own].host.name,
                Vec::from_iter(more.map(String::as_str)).join(",")
            )
        });
        Offer { nodes: pool.keys().copied().take(spread).collect(), gpus: gpus.collect(), note }
    };
    [Room::Enough, Room::Perhaps].into_iter().flat_map(move |room| {
        at_home.into_iter().chain([pool.len()]).flat_map(move |spread| {
            (0..choices.len()).map(move |choice| offer(room, spread, choice))
        })
    })
}

/// The cluster that a script starts holds one copy of its own shape, on its own nodes.
pub(super) fn outgrows_own_ray(request: &Request, territory: &Territory) -> bool {
    let asks_for_ray_dp = request.flags.value("data-parallel-backend") == Some("ray")
        && request.options.layout != Some(Layout::Replicas);
    let is_several = request.shape.instances != Instances::Exactly(1);
    !territory.has_ray_option && is_several && (!asks_for_ray_dp || territory.has_added_nodes)
        || request.options.range().is_some()
}

pub(super) fn choices(territory: &Territory, report: &NodeReport) -> Vec<Vec<String>> {
    let held = Held { names: &report.gpus, wide: &report.gpus_wide };
    let meant_by = |visible: &[String]| {
        // A script may name by UUID what Slurm names by number.
        let known = |gpu: &String| {
            report
                .device(gpu)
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
    report: &NodeReport,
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
        false => (Room::Enough, report.device(gpu).is_some_and(|device| !device.users.is_empty())),
    });
    gpus
}

/// `kept` is the script's node, and the GPUs that the script has left to the server there.
pub(super) fn advice(
    request: &Request,
    territory: &Territory,
    kept: Option<(&Node, &Vec<String>)>,
    pool: &Pool,
) -> String {
    let mut held: BTreeMap<&str, BTreeMap<&str, Vec<&str>>> = BTreeMap::new();
    for Node { host, report, .. } in pool.values() {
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
    if let Some((Node { host, .. }, left)) =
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
