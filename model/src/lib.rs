//! Finds a model, and checks before any GPU is allocated that a shape can serve it.
//!
//! Only what vLLM is certain to fail on is refused. Nothing here uses the network.

mod config;
mod json;
mod location;
mod offline;
mod shape;
mod weights;

pub use config::Model;
pub use location::{Location, Query, locate};
pub use offline::fetches_nothing;
pub use shape::advise::{Advice, advise};
pub use shape::check::{Finding, Use, check};
pub use shape::cut::{OddBlocks, check_cut, needs_cut};
pub use shape::memory::parse_memory;
pub use weights::weight_files;

/// Fetches a hub model once, with the engine's own Python. Its docstring gives the exit statuses.
pub const DOWNLOAD_SCRIPT: &str = include_str!("../python/download.py");
