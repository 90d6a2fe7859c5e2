//! Chooses what joins the nodes, and refuses what the installed vLLM cannot run.

use super::{Conditions, Demand, Spread};
use crate::placement::{Instance, is_even, same_count_on_each_node};
use crate::values::{Backend, Layout};
use crate::vllm::version::Feature;
use crate::{Result, refuse};

/// Also gives the lines that explain the choice.
pub fn choose(
    demand: &Demand,
    conditions: &Conditions,
    layout: Layout,
    instances: &[Instance],
) -> Result<(Backend, Vec<String>)> {
    let (options, version) = (demand.options, conditions.vllm);
    let Spread { several, spans, on_one_node, .. } = Spread::of(instances);
    let data_parallel = several && layout == Layout::Dp;
    let ray_dp_flag = demand.flags.has_ray_data_parallel();
    let mut notes = Vec::new();

    let mp_can_span = version.has(Feature::MultiNodeMp)
        && is_even(instances)
        && (!data_parallel || demand.expert_parallel() || version.has(Feature::DenseDpOverMp));
    let script_backend = demand.flags.backend();
    let backend = options.backend.unwrap_or(match script_backend {
        Some(Backend::Ray) if spans || !several || (ray_dp_flag && data_parallel) => Backend::Ray,
        _ if !spans => Backend::Mp,
        _ if !mp_can_span => Backend::Ray,
        Some(backend) => backend,
        None if conditions.own_ray && !several => Backend::Ray,
        None if version.has(Feature::DependsOnRay) && conditions.has_ray => Backend::Ray,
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
        Backend::Mp if data_parallel && !on_one_node => {
            needs(Feature::Headless, "data parallel across nodes", replicas)?
        }
        Backend::Mp => {}
        Backend::Ray => {
            if !conditions.has_ray {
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
            }
            if conditions.own_ray {
                if layout == Layout::Replicas && several {
                    refuse!(
                        "replicas need a Ray cluster each, but the script has started its own; remove its `ray start` lines"
                    );
                }
                notes.push("using the script's own Ray cluster".into());
            } else if data_parallel
                && !spans
                && !same_count_on_each_node(instances)
                && uses_deepep(demand, conditions)
            {
                refuse!(
                    "DeepEP over Ray needs as many instances on each node; choose a count that divides evenly, or use {}=mp",
                    options.flag("backend")
                );
            }
        }
    }
    Ok((backend, notes))
}

fn uses_deepep(demand: &Demand, conditions: &Conditions) -> bool {
    let name = demand.flags.value("all2all-backend").or(conditions.all2all_backend);
    name.is_some_and(|name| name.starts_with("deepep"))
}
