//! Sizing at submission: the Slurm options to add so that a job holds its instances.

mod ask;
pub mod extra;
mod flags;
mod foreseen;
mod hints;
mod need;
mod pool;
mod script;
mod search;
mod unseen;

pub use ask::Ask;
pub use foreseen::Foreseen;
pub use hints::{Hints, Surroundings};
pub use unseen::unsized_job;

use crate::options::Options;
use crate::script_shape::ScriptShape;
use crate::slurm::records::Partition;
use crate::text::count;
use crate::values::Layout;
use crate::{Refusal, Result, refuse};
use need::Need;
use pool::Pool;
use search::Choice;

/// What the site lets sizing do.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Policy {
    /// Never add nodes or GPUs; refuse with the options to add.
    pub check_only: bool,
    pub max_added_nodes: Option<u32>,
    /// The layout for several instances where the user names none.
    pub layout: Option<Layout>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Sized {
    /// The options to put first on the command line.
    pub flags: Vec<String>,
    /// The line for standard error, if there is something to say.
    pub summary: Option<String>,
    pub warnings: Vec<String>,
    pub script_shape: Option<ScriptShape>,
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
        return Ok(Sized::default());
    }
    if let Some(sized) = extra::empty_home(options, hints, ask)? {
        return Ok(sized);
    }
    let pools = pools(partitions, ask);
    let ask = &ask.spread_over(pools.iter().flat_map(|pool| &pool.offers));
    let guessed = Need::new(options, hints, ask);
    let guessed = if policy.check_only || ask.is_interactive {
        guessed.with_nothing_added()
    } else {
        guessed
    };
    let mut warnings = Vec::from_iter(need::unmatched(options, hints));
    let attempt = |need: &Need| fit(need, ask, &pools, partitions, policy);
    let (need, (pool, choice)) = match attempt(&guessed) {
        Ok(found) => (guessed, found),
        // What the script seems to say is no proof, so only the options can get a job refused.
        Err(refusal) => {
            let stated =
                options.model.is_none().then(|| Need::new(options, &Hints::default(), ask));
            let mut surer = [guessed.alone()].into_iter().chain(stated);
            let found = surer.find_map(|need| attempt(&need).ok().map(|found| (need, found)));
            let fix = match guessed.is_in_a_step() {
                true => format!("; or name the server's nodes with {}", options.flag("nodes")),
                false => String::new(),
            };
            warnings.push(format!("the server may not start: {refusal}{fix}"));
            found.ok_or(refusal)?
        }
    };

    let mut flags =
        if policy.check_only { Vec::new() } else { flags::for_choice(ask, pool, &choice) };
    // A node that is taken whole has all its GPUs, however many the job names.
    let held =
        if ask.exclusive { Choice { gpus: Some(pool.most_gpus()), ..choice } } else { choice };
    flags.extend(no_kill(&need, ask, &held, policy));
    let wanted = need.describe();
    let verb = if choice.nodes > ask.typed_or_script_nodes()
        || ask.gpus_a_node().is_some_and(|had| choice.gpus > Some(had))
    {
        "grew the job"
    } else {
        "filled in"
    };
    let summary = match flags.is_empty() {
        true => (need.assumes() && options.names_a_size() && warnings.is_empty())
            .then(|| format!("{wanted}, which the job has")),
        false => Some(format!("{wanted}; {verb}: {}", flags.join(" "))),
    };
    // Where Slurm decides how many GPUs a node has, none of them was added.
    let gpus = match choice.gpus.is_none() || ask.exclusive {
        true => pool.offers.iter().map(|offer| offer.gpus).max().unwrap_or(0),
        false => ask.gpus_a_node().unwrap_or(0),
    };
    let adds_gpus = choice.gpus > Some(gpus);
    if adds_gpus && gpus > 0 && need.tp_follows_gpus {
        warnings.push(format!(
            "the script may compute its server's size from its GPUs, and a node now has more than its {gpus}; give {} to fix that size",
            options.flag("tp")
        ));
    }
    let is_shared = adds_gpus || choice.nodes > ask.nodes_before() || !hints.claimed.is_empty();
    Ok(Sized {
        flags,
        summary,
        warnings,
        script_shape: is_shared.then(|| script_shape(hints, ask, gpus)),
    })
}

fn script_shape(hints: &Hints, ask: &Ask, gpus: u32) -> ScriptShape {
    let claimed = hints.claimed.iter().copied().collect();
    ScriptShape { nodes: ask.nodes_before(), tasks: ask.tasks_before(), gpus, claimed }
}

/// Without it, Slurm ends the job when one replica's node is lost. A layout that is chosen only in
/// the job does not get it, since it would keep Slurm from requeueing a data-parallel job.
fn no_kill(need: &Need, ask: &Ask, choice: &Choice, policy: Policy) -> Option<String> {
    let is_needed =
        choice.nodes > 1 && need.runs_replicas(choice.nodes, choice.gpus, policy.layout);
    (is_needed && !ask.no_kill).then(|| "--no-kill".into())
}

/// The best choice that the typed options, the partitions and the site allow.
fn fit<'a>(
    need: &Need,
    ask: &Ask,
    pools: &'a [Pool<'a>],
    partitions: &[Partition],
    policy: Policy,
) -> Result<(&'a Pool<'a>, Choice)> {
    let wanted = need.describe();
    // Options that the user is told to add will be the script's own, pins and all.
    let Some((pool, choice)) = first_fit(need, ask, pools) else {
        return Err(explain(&need.with_nothing_added(), ask, partitions, &wanted));
    };
    let flags = || flags::for_choice(ask, pool, &choice).join(" ");
    if choice.grows(ask) && policy.check_only {
        refuse!("{wanted}, and this site does not grow jobs; add {}", flags());
    }
    let added = choice.nodes.saturating_sub(ask.typed_or_script_nodes());
    if let Some(most) = policy.max_added_nodes.filter(|most| added > *most) {
        refuse!(
            "{wanted}, which takes {}; this site adds at most {most} by itself, so add {}",
            count(choice.nodes, "node"),
            flags()
        );
    }
    Ok((pool, choice))
}

fn pools<'a>(partitions: &'a [Partition], ask: &Ask) -> Vec<Pool<'a>> {
    partitions.iter().map(|partition| Pool::new(partition, ask)).collect()
}

fn first_fit<'a>(need: &Need, ask: &Ask, pools: &'a [Pool<'a>]) -> Option<(&'a Pool<'a>, Choice)> {
    pools.iter().find_map(|pool| Some((pool, search::choose(need, ask, pool)?)))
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
        return Refusal::new(format!(
            "{wanted}, but {offers}; ask for fewer instances, smaller ones or another partition{nodelist}"
        ));
    };
    Refusal::new(format!(
        "{wanted}, which {} cannot be sure to hold ({offers}); {instead}these options would: {}",
        ask.describe(),
        flags.join(" ")
    ))
}
