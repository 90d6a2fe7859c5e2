//! Data parallel without `ep` cuts each expert over all the GPUs of the group. This says whether a
//! model can be cut that finely, and whether it has to be.

use crate::config::Model;
use crate::shape::check::{Finding, Use, is_too_large};

/// The finest block to which newer vLLM can refine FP8 scales.
const FINEST_BLOCK: u32 = 32;

/// What vLLM can do with a piece that is no multiple of the checkpoint's FP8 block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OddBlocks {
    Fails,
    /// It makes smaller blocks, down to a limit.
    Refines,
    /// A chosen `--moe-backend` may pad any piece.
    MayPad,
}

/// `pcp` is the prefill context parallel size, over which experts are cut as well.
pub fn check_cut(model: &Model, usage: &Use, pcp: u32, odd_blocks: OddBlocks) -> Option<Finding> {
    let size = model.expert_size.filter(|_| usage.instances > 1 && !usage.ep)?;
    let own = usage.tp.max(1).saturating_mul(pcp.max(1));
    let is_whole = |ways: u32| {
        size.is_multiple_of(ways)
            && model.fp8_block.is_none_or(|block| (size / ways).is_multiple_of(block))
    };
    let ways = own.saturating_mul(usage.instances);
    if is_whole(ways) {
        return None;
    }
    let (piece, block) = (size / ways, model.fp8_block.unwrap_or(1));
    let odd = format!("pieces of {piece} are no multiple of its FP8 block of {block}");
    let (fails, cause) = match odd_blocks {
        _ if !size.is_multiple_of(ways) => {
            (true, format!("{ways} does not divide their size of {size}"))
        }
        OddBlocks::Fails => (true, odd),
        OddBlocks::Refines if !piece.is_multiple_of(FINEST_BLOCK) => (true, odd),
        _ => (false, format!("{odd}, which only some kernels of newer vLLM can load")),
    };
    let fix = if is_whole(own) { "use layout=replicas, or add ep" } else { "add ep" };
    let text = format!(
        "data parallel cuts each expert of {} over {ways} GPUs, and {cause}; {fix}",
        model.name
    );
    let is_sure = fails && model.known_layout && !usage.overridden;
    Some(if is_sure { Finding::Refuse(text) } else { Finding::Warn(text) })
}

/// Whether one instance seems too small for the weights, so that only sharing the experts helps.
pub fn needs_cut(model: &Model, usage: &Use) -> bool {
    model.has_experts && is_too_large(model, &Use { instances: 1, ..usage.clone() })
}
