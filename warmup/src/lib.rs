//! What a node agent does to shorten vLLM's start.
//!
//! Everything here blocks or uses plain threads, and all of it is optional: a caller that gets an
//! error starts vLLM as it would have anyway.
#![forbid(unsafe_code)]

pub mod cache;
pub mod cpus;
pub mod read_ahead;
pub mod share;

#[cfg(test)]
mod testing;
