//! The command line, and the commands that report on services or on what would run.

pub(crate) mod arguments;
mod catch;
mod doctor;
mod free;
mod generate;
mod logs;
mod plan;
mod services;
mod status;
mod stop;
mod table;
mod url;

use crate::host::os::{self, env};
use crate::host::say;
use crate::host::site::Site;
use crate::{agent, wrapper};
use anyhow::Result;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::{names, text};
use std::io::Write;

/// Returns the status to exit with.
pub fn main() -> i32 {
    run().unwrap_or_else(|error| {
        let is_closed_pipe = error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe);
        if !is_closed_pipe {
            say(&format!("error: {error:#}"));
        }
        1
    })
}

fn run() -> Result<i32> {
    let words: Vec<String> = std::env::args_os().map(text::from_os).collect();
    let own_id = format!("{}:", std::process::id());
    if let Some(program) =
        os::env::get(names::WRAPPED).as_deref().and_then(|value| value.strip_prefix(&own_id))
    {
        return wrapper::run_in_task(&[&[program.to_owned()], &words[1..]].concat());
    }
    // These take other programs' words as they are, and are in the path of every start.
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [_, "run", "--", _, ..] => wrapper::run_in_task(&words[3..]),
        [_, "catch", executable, ..] => catch::run(executable, &words[3..]),
        [_, "first", ..] => run_first(words.get(2).cloned()),
        [_, "agent"] => agent::run(),
        [_, "anchor"] => agent::anchor::run(),
        [_, role @ ("witness" | "guard")] => wrapper::run_witness(role == "guard"),
        [_, "keep"] => agent::keeper::run(),
        _ => arguments::run(),
    }
}

/// The supervisor of what starts first, as the wrapper runs it.
fn run_first(name: Option<String>) -> Result<i32> {
    let mut options = Options::decode(&env::get(names::OPTIONS).unwrap_or_default())?;
    Site::load()?.complete(&mut options);
    crate::service::serve(
        crate::invocation::call::Call::from_options(&options, &[])?,
        options,
        name,
    )
}

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone.
fn print(line: &str) -> Result<()> {
    Ok(std::io::stdout().write_all(&slurm_vllm_plan::text::to_bytes(&format!("{line}\n")))?)
}

fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(&serde_json::to_string_pretty(value)?)
}
