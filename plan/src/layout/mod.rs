//! Decides where a server's instances run, how they are grouped and what joins their nodes.
//!
//! Planning calls [`arrange`]. Sizing, the tasks' table and the check of a model know less, so they
//! call the steps that it is made of: [`Demand::place`], [`Demand::largest_group`] and
//! [`Demand::layout`].

mod backend;
mod choice;

use crate::options::Options;
use crate::placement::{self, Instance};
use crate::shape::Shape;
use crate::values::{Backend, Layout};
use crate::vllm::flags::Flags;
use crate::vllm::version::{Build, NEWEST, OLDEST};
use crate::{Result, refuse};

/// What the user asks of one server.
#[derive(Debug, Clone, Copy)]
pub struct Demand<'a> {
    pub options: &'a Options,
    pub flags: &'a Flags,
    pub shape: Shape,
}

/// What the job, the site and the model add to a demand.
#[derive(Debug, Clone, Copy)]
pub struct Conditions<'a> {
    pub vllm: Build,
    /// Whether Ray is installed beside vLLM.
    pub has_ray: bool,
    /// Whether the script has a Ray cluster of its own.
    pub own_ray: bool,
    /// The site's layout for several instances that each fit a node.
    pub site_layout: Option<Layout>,
    pub experts: Experts,
    /// The script's `VLLM_ALL2ALL_BACKEND`.
    pub all2all_backend: Option<&'a str>,
}

/// What is assumed before a job runs: a recent vLLM and a dense model.
impl Default for Conditions<'_> {
    fn default() -> Self {
        Self {
            vllm: Build::release(NEWEST),
            has_ray: false,
            own_ray: false,
            site_layout: None,
            experts: Experts::None,
            all2all_backend: None,
        }
    }
}

/// Whether the model is a mixture of experts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Experts {
    /// It is dense, or its configuration could not be read.
    None,
    /// One instance holds them all, as far as is known.
    Whole,
    /// They fit only when they are cut over the instances.
    TooLarge,
}

/// How many instances share one data-parallel group.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GroupSize {
    Exactly(u32),
    AtMost(u32),
}

/// How placed instances lie on their nodes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Spread {
    /// Whether there is more than one instance.
    pub several: bool,
    /// Whether each instance takes more than one node.
    pub spans: bool,
    pub on_one_node: bool,
    /// Whether any of their GPUs is a MIG slice.
    pub on_slices: bool,
}

impl Spread {
    /// For instances on whole GPUs.
    pub fn of(instances: &[Instance]) -> Self {
        let mut nodes = instances.iter().flatten().map(|part| part.node);
        let first = nodes.next();
        Self {
            several: instances.len() > 1,
            spans: instances.iter().any(|parts| parts.len() > 1),
            on_one_node: nodes.all(|node| Some(node) == first),
            on_slices: false,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Arrangement {
    pub layout: Layout,
    pub backend: Backend,
    pub instances: Vec<Instance>,
    /// Lines for the job's output.
    pub notes: Vec<String>,
}

impl Demand<'_> {
    pub fn expert_parallel(&self) -> bool {
        self.options.ep || self.flags.expert_parallel()
    }

    /// Places the instances, given the number of free GPUs on each node.
    ///
    /// Only Ray can run an instance whose parts differ in size, and not as a data-parallel rank.
    /// `has_ray` says whether to count on Ray when the options name no backend.
    pub fn place(&self, free: &[u32], has_ray: bool) -> Result<Vec<Instance>> {
        let uneven = self.options.backend.map_or(has_ray, |backend| backend == Backend::Ray);
        let instances = placement::place(&self.shape, free, uneven)?;
        let is_one_group = instances.len() > 1 && self.settled_layout() == Some(Layout::Dp);
        if is_one_group && !placement::is_even(&instances) {
            refuse!(
                "data parallel over instances that span nodes needs the same number of GPUs on each; ask for them with --gres"
            );
        }
        Ok(instances)
    }
}

/// `gpus` has the names of each node's free GPUs. The result refers to both by position.
pub fn arrange(
    demand: &Demand,
    conditions: &Conditions,
    gpus: &[&[String]],
) -> Result<Arrangement> {
    let version = conditions.vllm;
    if version.is_too_old() {
        refuse!("vLLM {version} is too old; install {OLDEST} or later");
    }
    let free: Vec<u32> = gpus.iter().map(|names| names.len() as u32).collect();
    let instances = demand.place(&free, conditions.has_ray)?;
    let on_slices = instances
        .iter()
        .flatten()
        .any(|part| part.gpus.clone().any(|gpu| gpus[part.node][gpu as usize].starts_with("MIG-")));
    let spread = Spread { on_slices, ..Spread::of(&instances) };
    let (layout, note) = demand.layout(conditions, spread);
    let (backend, backend_notes) = backend::choose(demand, conditions, layout, &instances)?;
    let notes = note.into_iter().chain(backend_notes).collect();
    Ok(Arrangement { layout, backend, instances, notes })
}
