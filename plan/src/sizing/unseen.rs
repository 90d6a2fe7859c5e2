//! A job whose nodes cannot be seen from here is submitted as it is, with a note on what to ask for.

use super::need::{self, Need};
use super::search::{Choice, fewest_nodes};
use super::{Ask, Hints, Policy, Sized, flags, no_kill, script_shape};
use crate::options::Options;
use crate::text::count;

/// The most GPUs that a node is likely to have, and the most that it can.
const USUAL_GPUS: u32 = 8;
const MAX_GPUS: u32 = 64;
/// The search for room beside a script's other programs ends after so many more nodes.
const MAX_SPARE_NODES: usize = 16;
const MAX_NODES: u32 = 4096;

/// `cause` says why the nodes cannot be seen.
pub fn unsized_job(
    options: &Options,
    hints: &Hints,
    ask: &Ask,
    policy: Policy,
    cause: &str,
) -> Sized {
    let needs_no_gpu = options.range().is_some_and(|range| range.min == 0);
    if needs_no_gpu || options.ray && !options.names_a_size() {
        return Sized::default();
    }
    let need = Need::new(options, hints, ask).with_nothing_added();
    let given = Choice { nodes: ask.typed_or_script_nodes(), gpus: ask.gpus_a_node(), tasks: None };
    let advice = match enough(&need, ask, &given) {
        Some(choice) if !choice.grows(ask) => "it asks for enough".into(),
        Some(choice) => format!(
            "it is submitted as it is, so ask for them yourself: on nodes of {}, with {}",
            count(choice.gpus.unwrap_or(0), "GPU"),
            ask.with_typed_sizes(flags::for_nodes_and_gpus(&ask.with_nothing_typed(), &choice))
                .join(" ")
        ),
        None => {
            "it is submitted as it is, so ask for them yourself, with --nodes and --gres".into()
        }
    };
    // Slurm may give more than such a job names, and that must not pass for something we added.
    let is_open = ask.nodes.map_or(ask.tasks_before() > 1, |(least, most)| least < most)
        || ask.gpus.is_some()
        || ask.exclusive;
    let own_gpus = given.gpus.filter(|_| !is_open && !hints.claimed.is_empty());
    let wanted = need.describe();
    Sized {
        flags: Vec::from_iter(no_kill(&need, ask, &given, policy)),
        summary: Some(format!(
            "{wanted}, and this job cannot be sized from here ({cause}); {advice}"
        )),
        warnings: Vec::from_iter(need::unmatched(options, hints)),
        script_shape: own_gpus.map(|gpus| script_shape(hints, ask, gpus)),
    }
}

/// The job's own shape if it holds `need`; else few nodes, unless its GPUs a node have to stay.
pub(super) fn enough(need: &Need, ask: &Ask, given: &Choice) -> Option<Choice> {
    let with = |gpus: u32| {
        let least = fewest_nodes(need, gpus)?.1.max(given.nodes);
        let nodes = (least..=MAX_NODES).take(MAX_SPARE_NODES).find(|n| need.fits(*n, gpus))?;
        Some(Choice { nodes, gpus: Some(gpus), tasks: Some(ask.tasks_a_node()) })
    };
    let own = given.gpus.map(|gpus| gpus.min(MAX_GPUS));
    let stays = need.keeps_shape || ask.fixed_gpus.is_some() || ask.gpus_per_task.is_some();
    let width = need.shape.width;
    let instances_a_node = (USUAL_GPUS / width).clamp(1, need.shape.least().div_ceil(given.nodes));
    let packed = USUAL_GPUS.min(width * instances_a_node).max(own.unwrap_or(0));
    own.and_then(with).filter(|choice| stays || !choice.grows(ask)).or_else(|| with(packed))
}
