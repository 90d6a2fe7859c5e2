//! Chooses the layout, so that by default the instances are independent copies of the model.

use super::{Conditions, Demand, Experts, GroupSize, Spread};
use crate::values::{Backend, Instances, Layout, MAX_COUNT};
use crate::vllm::version::Feature;

impl Demand<'_> {
    /// The layout of several instances, where no node, release, site or model can change it.
    pub fn settled_layout(&self) -> Option<Layout> {
        let needs_one_group = self.expert_parallel() || self.flags.has_ray_data_parallel();
        let of_a_range = self.options.range().map(|_| Layout::Replicas);
        self.options.layout.or(of_a_range).or(needs_one_group.then_some(Layout::Dp))
    }

    /// The most instances that can end up in one data-parallel group, before the nodes are known.
    pub fn largest_group(&self) -> GroupSize {
        match (self.settled_layout(), self.shape.instances) {
            (Some(Layout::Replicas), _) | (_, Instances::Exactly(1) | Instances::Between(_)) => {
                GroupSize::Exactly(1)
            }
            (Some(Layout::Dp), Instances::Exactly(number)) => GroupSize::Exactly(number),
            (None, Instances::Exactly(number)) => GroupSize::AtMost(number),
            (_, Instances::Auto) => GroupSize::AtMost(MAX_COUNT / self.shape.width.max(1)),
        }
    }

    /// Also gives the one line that explains the layout, or warns of it.
    pub fn layout(&self, conditions: &Conditions, spread: Spread) -> (Layout, Option<String>) {
        let (options, version, experts) = (self.options, conditions.vllm, conditions.experts);
        let Spread { several, spans, on_one_node, on_slices } = spread;
        if !several && options.range().is_none() {
            return (options.layout.unwrap_or(Layout::Dp), None);
        }
        let flag = options.flag("layout");
        let flaw = if on_slices {
            Some("a process sees only one MIG slice, which data parallel does not allow for".into())
        } else {
            (!version.has(Feature::RankSeeds)).then(|| {
                format!("the data-parallel ranks of vLLM {version} share a seed and repeat each other's samples")
            })
        };
        let data_parallel = || {
            let fix = match self.expert_parallel() || experts == Experts::TooLarge {
                _ if on_slices => format!("use {flag}=replicas"),
                true => "give each request a seed of its own".into(),
                false => format!("use {flag}=replicas, or give each request a seed of its own"),
            };
            (Layout::Dp, flaw.as_ref().map(|flaw| format!("warning: {flaw}; {fix}")))
        };
        let replicas = |cause: &str| {
            let note = format!("{cause}, so the instances are replicas behind a gateway");
            (Layout::Replicas, Some(note))
        };

        match self.settled_layout() {
            Some(Layout::Replicas) => {
                let note = "with replicas, the script's expert parallel stays inside each instance";
                (Layout::Replicas, self.expert_parallel().then(|| note.into()))
            }
            Some(Layout::Dp) => data_parallel(),
            None if spans => (Layout::Replicas, None),
            // Replicas cannot share one Ray cluster.
            None if conditions.own_ray && options.backend == Some(Backend::Ray) => data_parallel(),
            None if !on_one_node && !version.has(Feature::Headless) => {
                replicas(&format!("vLLM {version} has no data parallel across nodes"))
            }
            None if self.flags.asks_for_data_parallel() => data_parallel(),
            None if experts == Experts::TooLarge && !on_slices => {
                let note = "the weights seem too large for one instance, so data parallel cuts the experts over all of them";
                let warning = data_parallel().1.map(|warning| format!("\n{warning}"));
                (Layout::Dp, Some(format!("{note}{}", warning.unwrap_or_default())))
            }
            None if conditions.site_layout == Some(Layout::Replicas) => (Layout::Replicas, None),
            None if experts != Experts::None && !on_slices => replicas(&format!(
                "without {}, data parallel would cut the model's experts over all GPUs",
                options.flag("ep")
            )),
            None => flaw.as_deref().map_or((Layout::Dp, None), replicas),
        }
    }
}
