//! The environment and the command line of the Slurm command that has loaded the plugin.

use slurm_vllm_plan::text;
use std::collections::BTreeMap;

pub fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(text::from_os)
}

pub fn environment() -> BTreeMap<String, String> {
    std::env::vars_os().map(|(name, value)| (text::from_os(name), text::from_os(value))).collect()
}

/// The NUL-separated words of a file in `/proc/self`, which Slurm's own changes do not reach.
pub fn original(file: &str) -> Vec<String> {
    let bytes = std::fs::read(format!("/proc/self/{file}")).unwrap_or_default();
    let words = bytes.strip_suffix(b"\0").unwrap_or(&bytes).split(|byte| *byte == 0);
    words.map(text::from_bytes).collect()
}

pub fn arguments() -> Vec<String> {
    original("cmdline").into_iter().skip(1).collect()
}
