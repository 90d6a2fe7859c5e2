//! Puts instances on nodes.

use crate::shape::Shape;
use crate::text::count;
use crate::values::Instances;
use crate::{Refusal, RefusalKind, Result};
use std::ops::Range;

/// The part of one instance that runs on one node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct InstancePart {
    pub node: usize,
    /// Positions in that node's list of free GPUs.
    pub gpus: Range<u32>,
}

pub type Instance = Vec<InstancePart>;

/// Whether more free GPUs would have let [`place`] succeed.
pub fn is_for_lack_of_room(refusal: &Refusal) -> bool {
    refusal.kind == RefusalKind::NoRoom
}

/// Instances in rank order, given each node's free GPUs. An instance spans nodes only where none
/// can hold one, in equal parts; `uneven` allows others as a last resort, which only Ray can run.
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
        let message = format!(
            "{} of {} cannot fit on {} with {} free ({}{more}), which can hold {}",
            count(shape.least(), "instance"),
            count(shape.width, "GPU"),
            count(free.len(), "node"),
            count(total, "GPU"),
            counts.join(" + "),
            placed.len()
        );
        return Err(Refusal { kind: RefusalKind::NoRoom, message });
    }
    Ok(placed)
}

/// Whether all parts of all instances have the same number of GPUs.
pub fn is_even(instances: &[Instance]) -> bool {
    instances.iter().flatten().all(|part| part.gpus.len() == instances[0][0].gpus.len())
}

/// Instances that each fit a node, cut where the node changes.
pub fn by_node(instances: &[Instance]) -> impl Iterator<Item = &[Instance]> {
    instances.chunk_by(|a, b| a[0].node == b[0].node)
}

pub fn same_count_on_each_node(instances: &[Instance]) -> bool {
    let first = by_node(instances).next().map(<[_]>::len);
    by_node(instances).all(|local| Some(local.len()) == first)
}

fn most_wanted(shape: &Shape) -> usize {
    match shape.instances {
        Instances::Auto => usize::MAX,
        _ => shape.least() as usize,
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
        (0..count).map(move |i| vec![InstancePart { node, gpus: i * width..(i + 1) * width }])
    };
    counts.iter().enumerate().flat_map(on_node).collect()
}

fn across_nodes(shape: &Shape, free: &[u32], largest: u32) -> Vec<Instance> {
    let mut best = Vec::new();
    for size in shape.part_sizes(largest) {
        let nodes: Vec<usize> = (0..free.len()).filter(|&node| free[node] >= size).collect();
        let placed: Vec<Instance> = nodes
            .chunks_exact((shape.width / size) as usize)
            .take(most_wanted(shape))
            .map(|nodes| nodes.iter().map(|&node| InstancePart { node, gpus: 0..size }).collect())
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
        instance.push(InstancePart { node, gpus: 0..taken });
        missing -= taken;
        if missing == 0 {
            placed.push(std::mem::take(&mut instance));
            missing = shape.width;
        }
    }
    placed.truncate(most_wanted(shape));
    placed
}
