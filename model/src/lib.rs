//! Finds a model, and checks before any GPU is allocated that a shape can serve it.
//!
//! Only what vLLM is certain to fail on is refused. Nothing here uses the network.

mod advise;
mod check;
mod config;
mod count;
mod cut;
mod family;
mod hub;
mod json;
mod locate;
mod memory;
mod near_miss;
mod offline;
mod weights;

pub use advise::{Advice, advise};
pub use check::{Finding, Use, check};
pub use config::Model;
pub use cut::{OddBlocks, check_cut, needs_cut};
pub use locate::{Location, Query, locate};
pub use memory::parse_memory;
pub use offline::fetches_nothing;
pub use weights::weight_files;

/// Fetches a hub model once, with the engine's own Python. Its docstring gives the exit statuses.
pub const DOWNLOAD_SCRIPT: &str = include_str!("../python/download.py");
