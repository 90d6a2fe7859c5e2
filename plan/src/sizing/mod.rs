//! Sizing at submission: the Slurm options to add so that a job holds its instances.

mod ask;
mod flags;
mod hints;
mod pool;
mod search;

pub use ask::Ask;
pub use hints::Hints;

use crate::options::Options;
use crate::placement::Shape;
use crate::script_shape::ScriptShape;
use crate::slurm::records::Partition;
use crate::text::count;
use crate::values::{Instances, Layout};
use crate::{Refusal, Result, refuse};
use pool::Pool;

/// What the site lets sizing do.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Policy {
    /// Never add nodes or GPUs; refuse with the options to add.
    pub check_only: bool,
    pub max_added_nodes: Option<u32>,
    /// The layout for several instances where the user names none.
    pub layout: Option<Layout>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sized {
    /// The options to put first on the command line.
    pub flags: Vec<String>,
    /// The line for standard error, if there is something to say.
    pub summary: Option<String>,
    pub script_shape: Option<ScriptShape>,
}

/// What the job has to hold.
#[derive(Debug, Clone, Copy)]
struct Need {
    shape: Shape,
    /// From the `nodes` option: how many nodes vLLM may use, and how many the job must have.
    chosen: Option<(u32, u32)>,
    uneven: bool,
}

/// The partitions that `ask` may run in, in its order of preference.
pub fn partitions_for(ask: &Ask, all: Vec<Partition>) -> Result<Vec<Partition>> {
    let Some(names) = &ask.partition else {
        return match all.into_iter().find(|partition| partition.is_default) {
            Some(partition) => Ok(vec![partition]),
            None => refuse!("this cluster has no default partition; name one with --partition"),
        };
    };
    let named = |name: &str| match all.iter().find(|partition| partition.name == name) {
        Some(partition) => Ok(partition.clone()),
        None => {
            let known: Vec<&str> = all.iter().map(|partition| partition.name.as_str()).collect();
            refuse!("there is no partition {name}; choose from {}", known.join(", "))
        }
    };
    names.split(',').map(named).collect()
}

pub fn size(
    options: &Options,
    hints: &Hints,
    ask: &Ask,
    partitions: &[Partition],
    policy: Policy,
) -> Result<Sized> {
    if options.ray && !options.names_a_size() {
        return Ok(Sized { flags: Vec::new(), summary: None, script_shape: None });
    }
    let pools = pools(partitions, ask);
    let ask = &ask.spread_over(pools.iter().flat_map(|pool| &pool.offers));
    let (shape, assumption) = hints.shape(options, ask.gpus_a_node());
    let need = Need {
        shape,
        chosen: options.nodes.as_ref().map(|choice| choice.extent()),
        uneven: options.backend == Some(crate::values::Backend::Ray),
    };
    let assumes = assumption.is_some() && options.names_a_size();
    let wanted = describe(&shape, assumption);
    let Some((pool, choice)) = first_fit(&need, ask, &pools) else {
        return Err(explain(&need, ask, partitions, &wanted));
    };

    let mut flags = flags::for_choice(ask, pool, &choice);
    let grown = choice.grows(ask);
    let added = choice.nodes.saturating_sub(ask.typed_or_script_nodes());
    if grown && policy.check_only {
        refuse!("{wanted}, and this site does not grow jobs; add {}", flags.join(" "));
    }
    if let Some(most) = policy.max_added_nodes.filter(|most| added > *most) {
        refuse!(
            "{wanted}, which takes {}; this site adds at most {most} by itself, so add {}",
            count(choice.nodes, "node"),
            flags.join(" ")
        );
    }
    if policy.check_only {
        flags.clear();
    }
    let site_layout = policy.layout.filter(|_| !options.ep && shape.least() > 1);
    let independent = options.layout.or(site_layout) == Some(Layout::Replicas)
        || (options.layout.is_none() && !options.ep && shape.least() > 1 && choice.spans(&shape));
    if independent && choice.nodes > 1 && !ask.no_kill {
        // Without it, Slurm ends the job when one replica's node is lost.
        flags.push("--no-kill".into());
    }
    let verb = if added > 0 { "grew the job" } else { "filled in" };
    let summary = match flags.is_empty() {
        true => assumes.then(|| format!("{wanted}, which the job has")),
        false => Some(format!("{wanted}; {verb}: {}", flags.join(" "))),
    };
    let script_shape = choice.gpus.map(|_| ScriptShape {
        nodes: ask.nodes_before(),
        tasks: ask.tasks_before(),
        gpus: ask.gpus_a_node().unwrap_or(0),
        claimed: Vec::new(),
    });
    Ok(Sized { flags, summary, script_shape })
}

fn pools<'a>(partitions: &'a [Partition], ask: &Ask) -> Vec<Pool<'a>> {
    partitions.iter().map(|partition| Pool::new(partition, ask)).collect()
}

fn first_fit<'a>(
    need: &Need,
    ask: &Ask,
    pools: &'a [Pool<'a>],
) -> Option<(&'a Pool<'a>, search::Choice)> {
    pools.iter().find_map(|pool| Some((pool, search::choose(need, ask, pool)?)))
}

fn describe(shape: &Shape, assumption: Option<String>) -> String {
    let gpus = count(shape.width, "GPU");
    let assumption = assumption.map(|text| format!(" ({text})")).unwrap_or_default();
    match shape.instances {
        Instances::Auto => format!("each instance needs {gpus}{assumption}"),
        Instances::Exactly(1) => format!("1 instance needs {gpus}{assumption}"),
        Instances::Exactly(number) => {
            let total = u64::from(number) * u64::from(shape.width);
            format!("{number} instances of {gpus} need {total} GPUs{assumption}")
        }
    }
}

/// Says whether the typed options, the script's or the partition stand in the way.
fn explain(need: &Need, ask: &Ask, partitions: &[Partition], wanted: &str) -> Refusal {
    let flags_for = |ask: &Ask| {
        let pools = pools(partitions, ask);
        first_fit(need, ask, &pools).map(|(pool, choice)| flags::for_choice(ask, pool, &choice))
    };
    let offers: Vec<String> = pools(partitions, ask).iter().map(Pool::describe).collect();
    let offers = offers.join(", and ");
    let (instead, flags) = if let Some(flags) = flags_for(&ask.with_nothing_typed()) {
        ("", ask.with_typed_sizes(flags))
    } else if let Some(flags) = flags_for(&ask.without_sizes()) {
        ("in place of them all, ", flags)
    } else {
        let nodelist = if ask.nodelist.is_empty() { "" } else { ", or change --nodelist" };
        return Refusal(format!(
            "{wanted}, but {offers}; ask for fewer instances, smaller ones or another partition{nodelist}"
        ));
    };
    Refusal(format!(
        "{wanted}, which {} cannot be sure to hold ({offers}); {instead}these options would: {}",
        ask.describe(),
        flags.join(" ")
    ))
}
