//! Puts instances on nodes.

use crate::text::count;
use crate::values::Instances;
use crate::{Refusal, Result, refuse};
use std::ops::Range;

/// The part of one instance that runs on one node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Share {
    pub node: usize,
    /// Positions in that node's list of free GPUs.
    pub gpus: Range<u32>,
}

pub type Instance = Vec<Share>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub tp: u32,
    /// GPUs of one instance.
    pub width: u32,
    pub instances: Instances,
}

impl Shape {
    /// The fewest instances that will do.
    pub fn least(&self) -> u32 {
        match self.instances {
            Instances::Exactly(number) => number,
            Instances::Auto => 1,
        }
    }

    /// The equal shares that an instance could be cut into, best first: a tensor-parallel group
    /// should stay inside a node or fill whole ones, and fewer nodes are faster.
    pub fn share_sizes(&self, most: u32) -> Vec<u32> {
        let divides = |share: &u32| self.width.is_multiple_of(*share);
        let mut sizes: Vec<u32> = (1..=most.min(self.width)).rev().filter(divides).collect();
        sizes
            .sort_by_key(|share| !share.is_multiple_of(self.tp) && !self.tp.is_multiple_of(*share));
        sizes
    }
}

const NO_ROOM: &str = "cannot fit on";

/// Whether more free GPUs would have let [`place`] succeed.
pub fn is_for_lack_of_room(refusal: &Refusal) -> bool {
    refusal.0.contains(NO_ROOM)
}

/// Instances in rank order, given each node's free GPUs. An instance spans nodes only where none
/// can hold one, in equal shares; `uneven` allows others as a last resort, which only Ray can run.
pub fn place(shape: &Shape, free: &[u32], uneven: bool) -> Result<Vec<Instance>> {
    let largest = free.iter().copied().max().unwrap_or(0);
    let mut placed = if largest >= shape.width {
        within_nodes(shape, free)
    } else {
        across_nodes(shape, free, largest)
    };
    if uneven && largest < shape.width && placed.len() < shape.least() as usize {
        placed = across_uneven_nodes(shape, free);
    }
    if placed.len() < shape.least() as usize {
        let total: u64 = free.iter().copied().map(u64::from).sum();
        let counts: Vec<String> = free.iter().take(16).map(u32::to_string).collect();
        let more = if free.len() > 16 { " + …" } else { "" };
        refuse!(
            "{} of {} {NO_ROOM} {} with {} free ({}{more}), which can hold {}",
            count(shape.least(), "instance"),
            count(shape.width, "GPU"),
            count(free.len(), "node"),
            count(total, "GPU"),
            counts.join(" + "),
            placed.len()
        );
    }
    Ok(placed)
}

fn most_wanted(shape: &Shape) -> usize {
    match shape.instances {
        Instances::Exactly(number) => number as usize,
        Instances::Auto => usize::MAX,
    }
}

/// Deals instances out in rounds, so that nodes carry loads as even as their sizes allow.
fn within_nodes(shape: &Shape, free: &[u32]) -> Vec<Instance> {
    let mut dealt = vec![0; free.len()];
    let mut left = most_wanted(shape);
    let mut open: Vec<usize> = (0..free.len()).collect();
    while left > 0 && !open.is_empty() {
        open.retain(|&node| dealt[node] < free[node] / shape.width);
        for &node in open.iter().take(left) {
            dealt[node] += 1;
        }
        left = left.saturating_sub(open.len());
    }
    with_counts(shape.width, &dealt)
}

/// `counts[n]` whole instances on node n.
pub fn with_counts(width: u32, counts: &[u32]) -> Vec<Instance> {
    let on_node = |(node, &count): (usize, &u32)| {
        (0..count).map(move |i| vec![Share { node, gpus: i * width..(i + 1) * width }])
    };
    counts.iter().enumerate().flat_map(on_node).collect()
}

fn across_nodes(shape: &Shape, free: &[u32], largest: u32) -> Vec<Instance> {
    let mut best = Vec::new();
    for share in shape.share_sizes(largest) {
        let nodes: Vec<usize> = (0..free.len()).filter(|&node| free[node] >= share).collect();
        let placed: Vec<Instance> = nodes
            .chunks_exact((shape.width / share) as usize)
            .take(most_wanted(shape))
            .map(|nodes| nodes.iter().map(|&node| Share { node, gpus: 0..share }).collect())
            .collect();
        if placed.len() > best.len() {
            best = placed;
        }
    }
    best
}

fn across_uneven_nodes(shape: &Shape, free: &[u32]) -> Vec<Instance> {
    let mut placed = Vec::new();
    let mut instance = Instance::new();
    let mut missing = shape.width;
    for (node, &gpus) in free.iter().enumerate().filter(|(_, gpus)| **gpus > 0) {
        let taken = gpus.min(missing);
        instance.push(Share { node, gpus: 0..taken });
        missing -= taken;
        if missing == 0 {
            placed.push(std::mem::take(&mut instance));
            missing = shape.width;
        }
    }
    placed.truncate(most_wanted(shape));
    placed
}
