//! Decides the layout, the backend and the placement, within what the installed vLLM can do.

use super::copies::choose_layout;
use super::{Inventory, Request};
use crate::placement::{Instance, place};
use crate::values::{Backend, Layout};
use crate::vllm::version::{Feature, OLDEST};
use crate::{Result, refuse};

pub struct Arrangement {
    pub layout: Layout,
    pub backend: Backend,
    pub instances: Vec<Instance>,
    pub notes: Vec<String>,
}

pub fn arrange(request: &Request, inventory: &Inventory) -> Result<Arrangement> {
    let version = inventory.software.vllm;
    if version.is_too_old() {
        refuse!("vLLM {version} is too old; install {OLDEST} or later");
    }
    let options = &request.options;
    let mut notes = request.notes.clone();
    let free: Vec<u32> = inventory.nodes.iter().map(|node| node.gpus.len() as u32).collect();
    let may_use_ray =
        options.backend.map_or(inventory.software.ray.is_some(), |b| b == Backend::Ray);
    let instances = place(&request.shape, &free, may_use_ray)?;
    let several = instances.len() > 1;
    let spans = instances[0].len() > 1;
    let one_node = instances.iter().flatten().all(|share| share.node == instances[0][0].node);
    let ray_dp_flag = request.flags.value("data-parallel-backend") == Some("ray");

    let (layout, note) = choose_layout(request, inventory, &instances);
    notes.extend(note);
    let data_parallel = several && layout == Layout::Dp;

    let mp_can_span = version.has(Feature::MultiNodeMp)
        && is_even(&instances)
        && (!data_parallel || request.ep || version.has(Feature::DenseDpOverMp));
    let script_backend = request.script_backend();
    let backend = options.backend.unwrap_or(match script_backend {
        Some(Backend::Ray) if spans || !several || (ray_dp_flag && data_parallel) => Backend::Ray,
        _ if !spans => Backend::Mp,
        _ if !mp_can_span => Backend::Ray,
        Some(backend) => backend,
        None if inventory.own_ray && !several => Backend::Ray,
        None if version.has(Feature::DependsOnRay) && inventory.software.ray.is_some() => {
            Backend::Ray
        }
        None => Backend::Mp,
    });
    if script_backend.is_some_and(|own| own != backend) {
        let (ours, theirs) = if backend == Backend::Ray { ("ray", "mp") } else { ("mp", "ray") };
        notes.push(match options.backend {
            Some(_) => {
                format!("{}={ours} replaces the script's {theirs} backend", options.flag("backend"))
            }
            None => format!("this shape runs on the {ours} backend, not the script's {theirs}"),
        });
    }

    let needs = |feature: Feature, what: &str, otherwise: String| match version.has(feature) {
        true => Ok(()),
        false => refuse!(
            "{what} needs vLLM {} or later, and this is {version}; upgrade, or {otherwise}",
            feature.since()
        ),
    };
    let replicas = format!("use {}=replicas without expert parallel", options.flag("layout"));
    match backend {
        Backend::Mp if spans => {
            needs(
                Feature::MultiNodeMp,
                "spanning nodes without Ray",
                format!("use {}=ray", options.flag("backend")),
            )?;
            if !mp_can_span {
                refuse!(
                    "vLLM {version} cannot run data parallel over instances that span nodes, unless the model has experts; use {}=replicas, or add {}",
                    options.flag("layout"),
                    options.flag("ep")
                );
            }
        }
        Backend::Mp if data_parallel && !one_node => {
            needs(Feature::Headless, "data parallel across nodes", replicas)?
        }
        Backend::Mp => {}
        Backend::Ray => {
            if inventory.software.ray.is_none() {
                refuse!(
                    "this shape needs Ray, which is not installed beside vLLM; run `pip install ray`, or see whether {}=mp fits",
                    options.flag("backend")
                );
            }
            if data_parallel {
                needs(Feature::RayDp, "data parallel over Ray", replicas.clone())?;
            }
            if data_parallel && spans {
                needs(
                    Feature::RayDpPackStrategy,
                    "data parallel over instances that span nodes",
                    replicas,
                )?;
                if !is_even(&instances) {
                    refuse!(
                        "data parallel over instances that span nodes needs the same number of GPUs on each; ask for them with --gres"
                    );
                }
            }
            if inventory.own_ray {
                if layout == Layout::Replicas && several {
                    refuse!(
                        "replicas need a Ray cluster each, but the script has started its own; remove its `ray start` lines"
                    );
                }
                notes.push("using the script's own Ray cluster".into());
            } else if data_parallel
                && !spans
                && !same_count_on_each_node(&instances)
                && uses_deepep(request, inventory)
            {
                refuse!(
                    "DeepEP over Ray needs as many instances on each node; choose a count that divides evenly, or use {}=mp",
                    options.flag("backend")
                );
            }
        }
    }
    Ok(Arrangement { layout, backend, instances, notes })
}

fn is_even(instances: &[Instance]) -> bool {
    instances.iter().flatten().all(|share| share.gpus.len() == instances[0][0].gpus.len())
}

/// Instances that each fit a node, cut where the node changes.
pub fn by_node(instances: &[Instance]) -> impl Iterator<Item = &[Instance]> {
    instances.chunk_by(|a, b| a[0].node == b[0].node)
}

pub fn same_count_on_each_node(instances: &[Instance]) -> bool {
    let first = by_node(instances).next().map(<[_]>::len);
    by_node(instances).all(|local| Some(local.len()) == first)
}

fn uses_deepep(request: &Request, inventory: &Inventory) -> bool {
    let variable = inventory.env.get("VLLM_ALL2ALL_BACKEND").map(String::as_str);
    request
        .flags
        .value("all2all-backend")
        .or(variable)
        .is_some_and(|name| name.starts_with("deepep"))
}
