//! Chooses the layout, so that by default the instances are independent copies of the model.

use super::{Experts, Inventory, Request};
use crate::placement::Instance;
use crate::values::{Backend, Layout};
use crate::vllm::version::Feature;

/// Also gives the one line that explains a layout, or warns of it.
pub fn choose_layout(
    request: &Request,
    inventory: &Inventory,
    instances: &[Instance],
) -> (Layout, Option<String>) {
    let (options, version) = (&request.options, inventory.software.vllm);
    if instances.len() == 1 {
        return (options.layout.unwrap_or(Layout::Dp), None);
    }
    let flag = options.flag("layout");
    let shares = || instances.iter().flatten();
    let one_node = shares().all(|share| share.node == instances[0][0].node);
    let on_slices = shares().any(|share| {
        let gpus = &inventory.nodes[share.node].gpus;
        share.gpus.clone().any(|gpu| gpus[gpu as usize].starts_with("MIG-"))
    });
    let flaw = if on_slices {
        Some("a process sees only one MIG slice, which data parallel does not allow for".into())
    } else {
        (!version.has(Feature::RankSeeds)).then(|| {
            format!("the data-parallel ranks of vLLM {version} share a seed and repeat each other's samples")
        })
    };
    let data_parallel = || {
        let fix = match request.ep || inventory.experts == Experts::TooLarge {
            _ if on_slices => format!("use {flag}=replicas"),
            true => "give each request a seed of its own".into(),
            false => format!("use {flag}=replicas, or give each request a seed of its own"),
        };
        (Layout::Dp, flaw.as_ref().map(|flaw| format!("warning: {flaw}; {fix}")))
    };
    let replicas = |cause: &str| {
        (Layout::Replicas, Some(format!("{cause}, so the instances are replicas behind a gateway")))
    };
    // Replicas cannot share one Ray cluster.
    let is_on_one_ray = request.flags.value("data-parallel-backend") == Some("ray")
        || inventory.own_ray && options.backend == Some(Backend::Ray) && instances[0].len() == 1;

    match options.layout {
        Some(Layout::Replicas) => {
            let note = "with replicas, the script's expert parallel stays inside each instance";
            (Layout::Replicas, request.ep.then(|| note.into()))
        }
        Some(Layout::Dp) => data_parallel(),
        None if request.ep || is_on_one_ray => data_parallel(),
        None if instances[0].len() > 1 => (Layout::Replicas, None),
        None if !one_node && !version.has(Feature::Headless) => {
            replicas(&format!("vLLM {version} has no data parallel across nodes"))
        }
        None if request.flags.asks_for_data_parallel() => data_parallel(),
        None if inventory.experts == Experts::TooLarge && !on_slices => {
            let note = "the weights seem too large for one instance, so data parallel cuts the experts over all of them";
            let warning = data_parallel().1.map_or(String::new(), |warning| format!("\n{warning}"));
            (Layout::Dp, Some(format!("{note}{warning}")))
        }
        None if inventory.site_layout == Some(Layout::Replicas) => (Layout::Replicas, None),
        None if inventory.experts != Experts::None && !on_slices => replicas(&format!(
            "without {}, data parallel would cut the model's experts over all GPUs",
            options.flag("ep")
        )),
        None => flaw.as_deref().map_or((Layout::Dp, None), replicas),
    }
}
