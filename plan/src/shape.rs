//! The size of a server, from the options and its own flags. An option beats a flag.

use crate::options::Options;
use crate::values::{Instances, MAX_COUNT};
use crate::vllm::flags::Flags;
use crate::{Result, refuse};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub tp: u32,
    /// GPUs of one instance.
    pub width: u32,
    pub instances: Instances,
}

/// A server's shape, with what else its computation finds.
pub struct Sizes {
    pub shape: Shape,
    pub pp: u32,
    /// One line for each of the script's flags that an option replaced.
    pub notes: Vec<String>,
}

/// The sizes that a server's own flags give.
#[derive(Clone, Copy)]
struct OwnSizes {
    tp: u32,
    pp: u32,
    pcp: u32,
    dp: u32,
}

impl Sizes {
    pub fn of(flags: &Flags, options: &Options) -> Result<Self> {
        let mut notes = Vec::new();
        // A flag that an option replaces is not read, so it may hold anything.
        let mut own = |flag: &str, option: &str, given: Option<String>| -> Result<u32> {
            let Some(given) = given else {
                return size_flag(flags, flag);
            };
            if let Some(own) = flags.values(flag).map(<[_]>::concat).filter(|own| *own != given) {
                let option = options.flag(option);
                notes.push(format!("{option}={given} replaces the script's --{flag} {own}"));
            }
            Ok(1)
        };
        let own = OwnSizes {
            tp: own("tensor-parallel-size", "tp", options.tp.map(|n| n.to_string()))?,
            pp: own("pipeline-parallel-size", "pp", options.pp.map(|n| n.to_string()))?,
            pcp: size_flag(flags, "prefill-context-parallel-size")?,
            dp: own("data-parallel-size", "instances", options.instances.map(|n| n.to_string()))?,
        };
        Ok(Self { notes, ..Self::merged(own, options) })
    }

    /// For a server whose flags are not known, or that has no size among them.
    pub fn of_options(options: &Options) -> Self {
        Self::merged(OwnSizes { tp: 1, pp: 1, pcp: 1, dp: 1 }, options)
    }

    fn merged(own: OwnSizes, options: &Options) -> Self {
        let (tp, pp) = (options.tp.unwrap_or(own.tp), options.pp.unwrap_or(own.pp));
        let width = tp.saturating_mul(pp).saturating_mul(own.pcp);
        let instances = options.instances.unwrap_or(Instances::Exactly(own.dp));
        Self { shape: Shape { tp, width, instances }, pp, notes: Vec::new() }
    }
}

fn size_flag(flags: &Flags, flag: &str) -> Result<u32> {
    match flags.number(flag)? {
        Some(number @ 1..=MAX_COUNT) => Ok(number),
        Some(number) => refuse!("vLLM's --{flag} cannot be {number}; give 1 to {MAX_COUNT}"),
        None => Ok(1),
    }
}

impl Shape {
    /// The fewest instances that will do.
    pub fn least(&self) -> u32 {
        match self.instances {
            Instances::Exactly(number) => number,
            Instances::Between(range) => range.min,
            Instances::Auto => 1,
        }
    }

    /// The equal parts that an instance could be cut into, best first: a tensor-parallel group
    /// should stay inside a node or fill whole ones, and fewer nodes are faster.
    pub fn part_sizes(&self, most: u32) -> Vec<u32> {
        let divides = |part: &u32| self.width.is_multiple_of(*part);
        let mut sizes: Vec<u32> = (1..=most.min(self.width)).rev().filter(divides).collect();
        sizes.sort_by_key(|part| !part.is_multiple_of(self.tp) && !self.tp.is_multiple_of(*part));
        sizes
    }
}
