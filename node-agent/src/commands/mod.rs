//! The commands that report on services, or on what would run.

pub mod doctor;
mod free;
pub mod generate;
pub mod logs;
pub mod plan;
mod services;
pub mod status;
pub mod stop;
pub mod url;

use anyhow::Result;
use std::io::Write;

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone.
fn print(line: &str) -> Result<()> {
    Ok(std::io::stdout().write_all(&slurm_vllm_plan::text::to_bytes(&format!("{line}\n")))?)
}

fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(&serde_json::to_string_pretty(value)?)
}
