//! `slurm-vllm`: the commands that users type, and the parts that run inside a job.

mod agent;
mod call;
mod catch;
mod cli;
mod commands;
mod keeper;
mod lease;
mod model;
mod os;
mod record;
mod requeue;
mod site;
mod slurm;
mod software;
mod submit;
mod supervisor;
mod table;
mod wire;
mod wrapper;

use anyhow::Result;
use slurm_vllm_plan::{names, text};
use std::io::Write;
use std::path::PathBuf;

fn main() {
    let status = run().unwrap_or_else(|error| {
        let is_closed_pipe = error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe);
        if !is_closed_pipe {
            say(&format!("error: {error:#}"));
        }
        1
    });
    std::process::exit(status);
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
        [_, "first", ..] => wrapper::run_first(words.get(2).cloned()),
        [_, "agent"] => agent::run(),
        [_, "anchor"] => agent::anchor::run(),
        [_, role @ ("witness" | "guard")] => wrapper::run_witness(role == "guard"),
        [_, "keep"] => keeper::run(),
        _ => cli::run(),
    }
}

/// Our own lines, each with our name in front.
fn labelled(lines: &str) -> String {
    lines.lines().map(|line| format!("slurm-vllm: {line}\n")).collect()
}

fn say(lines: &str) {
    let _ = std::io::stderr().write_all(&text::to_bytes(&labelled(lines)));
}

/// The folder that the `log-dir` option names, with `~` and Slurm's patterns filled in.
fn log_dir(option: &str) -> PathBuf {
    let home = os::env::get("HOME")
        .zip(option.strip_prefix("~/"))
        .map(|(home, rest)| format!("{home}/{rest}"));
    let path = os::env::path(&slurm::expand(home.as_deref().unwrap_or(option)));
    std::path::absolute(&path).unwrap_or(path)
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
