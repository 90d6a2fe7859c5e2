//! Our own lines on standard error.

use slurm_vllm_plan::text;
use std::io::Write;

/// Our own lines, each with our name in front.
pub fn labelled(lines: &str) -> String {
    lines.lines().map(|line| format!("slurm-vllm: {line}\n")).collect()
}

pub fn say(lines: &str) {
    let _ = std::io::stderr().write_all(&text::to_bytes(&labelled(lines)));
}
