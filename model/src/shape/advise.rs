//! Suggests a shape for one instance.

use crate::config::Model;
use crate::shape::memory::{gpus_text, weights_text};

/// The part of a GPU that weights may take and still leave a useful KV cache.
pub(crate) const WEIGHT_SHARE: f64 = 0.8;
const MOST_STAGES: u32 = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Advice {
    pub tp: u32,
    pub pp: u32,
    pub gpus: u32,
    pub text: String,
}

/// The shape with the fewest nodes, then stages, then GPUs. TP stays inside a node, and is a power
/// of two, since it must also divide sizes that are not checked here. None when the weights' size
/// is not known or nothing fits.
pub fn advise(model: &Model, gpu_memory_bytes: u64, gpus_a_node: u32) -> Option<Advice> {
    let bytes = model.weight_bytes?;
    let layers = model.layers.unwrap_or(MOST_STAGES).max(1);
    let fits = |tp: u32, pp: u32| {
        let longest_stage = f64::from(layers.div_ceil(pp)) / f64::from(layers);
        bytes as f64 * longest_stage / f64::from(tp) <= gpu_memory_bytes as f64 * WEIGHT_SHARE
    };
    let (nodes, pp, tp) = (0..8)
        .map(|power| 1 << power)
        .filter(|&tp| tp <= gpus_a_node && model.allows_tp(tp))
        .filter_map(|tp| {
            let pp = (1..=layers.min(MOST_STAGES)).find(|&pp| fits(tp, pp))?;
            Some((pp.div_ceil(gpus_a_node / tp), pp, tp))
        })
        .min()?;
    let gpus = tp * pp;
    let text = format!(
        "{} has about {} of weights; one instance fits {}{}, as tp {tp} x pp {pp}",
        model.name,
        weights_text(bytes as f64),
        gpus_text(gpus.into(), gpu_memory_bytes),
        if nodes > 1 { format!(" on {nodes} nodes") } else { String::new() },
    );
    Some(Advice { tp, pp, gpus, text })
}
