//! Hands a request and an inventory to [`crate::layout`], which decides.

use super::{Inventory, Request};
use crate::Result;
use crate::layout::{self, Arrangement, Conditions};

pub fn arrange(request: &Request, inventory: &Inventory) -> Result<Arrangement> {
    let conditions = Conditions {
        vllm: inventory.software.vllm,
        has_ray: inventory.software.ray.is_some(),
        own_ray: inventory.own_ray,
        site_layout: inventory.site_layout,
        experts: inventory.experts,
        all2all_backend: inventory.env.get("VLLM_ALL2ALL_BACKEND").map(String::as_str),
    };
    let gpus: Vec<&[String]> = inventory.nodes.iter().map(|node| &node.gpus[..]).collect();
    let mut arrangement = layout::arrange(&request.demand(), &conditions, &gpus)?;
    arrangement.notes.splice(..0, request.notes.iter().cloned());
    Ok(arrangement)
}
