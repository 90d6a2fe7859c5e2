//! The environment and the command line of the Slurm command that has loaded the plugin.

use crate::Outcome;
use crate::settings::Settings;
use slurm_vllm_plan::{names, text};
use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::process::Command;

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

pub fn original_environment() -> BTreeMap<String, String> {
    let entries = original("environ");
    let pairs = entries.iter().filter_map(|entry| entry.split_once('='));
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

/// Becomes `command`, with this Slurm command's own words after its arguments.
pub fn become_program(
    mut command: Command,
    settings: &Settings,
    mut environment: BTreeMap<String, String>,
) -> Outcome {
    environment.extend(settings.config().map(|path| (names::CONFIG.into(), path.into())));
    command.args(original("cmdline").iter().map(|word| text::to_os(word)));
    command
        .env_clear()
        .envs(environment.iter().map(|(name, value)| (text::to_os(name), text::to_os(value))));
    let error = command.exec();
    Err(format!("cannot run {}: {error}", command.get_program().display()).into())
}
