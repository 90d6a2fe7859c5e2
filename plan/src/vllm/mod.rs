//! What we know of vLLM: its command line, its configuration files and its releases.

pub mod command;
pub mod config;
pub mod flags;
pub mod log;
pub mod news;
pub mod version;
mod yaml;
