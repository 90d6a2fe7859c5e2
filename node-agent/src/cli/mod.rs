//! The command line, and the commands that report on services or on what would run.

mod arguments;
mod catch;
mod contained;
mod doctor;
mod free;
mod generate;
mod logs;
mod plan;
mod scale;
mod script_path;
mod serve;
mod services;
mod status;
mod stop;
mod table;
mod text_table;
mod url;

use crate::host::hooks::{RUNTIME_LINK, SHOWING_LINKS};
use crate::host::os::env;
use crate::host::{log, say};
use crate::invocation::container::{door, relay};
use crate::submit::front_end;
use crate::{agent, submit, wrapper};
use anyhow::{Context, Result};
use arguments::{Command, CommandLine};
use clap::Parser;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::{names, text};
use std::io::Write;

/// Returns the status to exit with.
pub fn main() -> i32 {
    let outcome = run();
    log::flush();
    outcome.unwrap_or_else(|error| {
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
        env::get(names::WRAPPED).as_deref().and_then(|value| value.strip_prefix(&own_id))
    {
        let command = [&[program.to_owned()], &words[1..]].concat();
        return play("wrapper", || wrapper::run_in_task(&command));
    }
    // Through a link in the hooks' folder, or one of the user's.
    let name = words.first().map_or("", |first| text::base_name(first));
    if let Ok(client) = name.parse() {
        return play("submit", || front_end::run(client, None, &words[1..]));
    } else if name == RUNTIME_LINK {
        return play("catch", || catch::through_link(name, &words[1..]));
    } else if SHOWING_LINKS.contains(&name) {
        return script_path::run(name, &words[1..]);
    } else if let Some(client) = words.get(1).and_then(|verb| verb.parse().ok()) {
        return play("submit", || front_end::run(client, None, &words[2..]));
    }
    // These roles skip clap: they take other programs' words as they are, and every start waits
    // for them.
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [_, "run", "--", _, ..] => play("wrapper", || wrapper::run_in_task(&words[3..])),
        [_, "batch", _, ..] => play("wrapper", || wrapper::start::batch_script(&words[2..])),
        [_, "task", _, ..] => play("task", || wrapper::start::step_task(&words[2..])),
        [_, "catch", executable, ..] => play("catch", || catch::run(executable, &words[3..])),
        [_, "first", ..] => play("supervisor", || serve::run_managed(words.get(2).cloned())),
        [_, "enter", program, options, ..] => {
            play("submit", || submit::pyxis_step::enter(program, options, &words[4..]))
        }
        [_, "relay"] => relay::run_for_node(),
        [_, "step-relay"] => relay::run_for_step(),
        [_, "called"] => play("catch", contained::called),
        [_, "within", _, ..] => door::run_within(&words[2..]),
        [_, "agent"] => play("agent", agent::run),
        [_, "anchor"] => play("anchor", agent::anchor::run),
        [_, "extra"] => agent::holder::run(),
        [_, "sweep"] => crate::host::sweeper::run(),
        [_, "keep"] => play("keeper", agent::keeper::run),
        [_, "clean"] => crate::host::os::cleaner::run(),
        [_, "witness"] => wrapper::run_witness(wrapper::OnWrapperDeath::Exit),
        [_, "guard"] => wrapper::run_witness(wrapper::OnWrapperDeath::KillGroup),
        _ => run_command(&words),
    }
}

fn play(role: &'static str, run: impl FnOnce() -> Result<i32>) -> Result<i32> {
    log::start(role);
    run()
}

fn run_command(words: &[String]) -> Result<i32> {
    let (start, rest) = words.split_at(words.len().min(2));
    let (mut rest, is_plan) = (rest.to_vec(), start.ends_with(&["plan".into()]));
    let slurm_words =
        if is_plan { plan::script::take_slurm_options(&mut rest) } else { Vec::new() };
    let line = match CommandLine::try_parse_from(
        start.iter().chain(&rest).map(|word| text::to_os(word)),
    ) {
        Err(error) if error.use_stderr() && words.get(1).is_some_and(|verb| verb == "serve") => {
            serve::fail(error.to_string().trim_end(), words);
            return Ok(error.exit_code());
        }
        line => line.unwrap_or_else(|error| error.exit()),
    };
    let role = match line.command {
        // Their callers show what they print on standard error as the cause of a failure.
        Command::Table(_) | Command::Address(_) => None,
        Command::Serve(_) => Some("supervisor"),
        Command::Submit(_) => Some("submit"),
        _ => Some("command"),
    };
    if let Some(role) = role {
        log::start(role);
        log::warn_of_a_bad_level();
    }
    match line.command {
        Command::Serve(arguments) => serve::run(arguments).or_else(|error| {
            serve::fail(&format!("error: {error:#}"), words);
            Ok(1)
        }),
        Command::Plan(arguments) => plan::run(&arguments, slurm_words),
        Command::Status(arguments) => status::run(&arguments),
        Command::Url(arguments) => url::run(&arguments),
        Command::Logs(arguments) => logs::run(&arguments),
        Command::Stop(arguments) => stop::run(&arguments),
        Command::Scale(arguments) => scale::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Submit(arguments) => interrupted(arguments)?.resume(),
        Command::Sbatch(_) | Command::Srun(_) | Command::Salloc(_) => {
            unreachable!("these skip clap")
        }
        Command::Table(arguments) => table::print(&arguments),
        Command::Address(arguments) => answer_step(table::address(&arguments)),
        Command::Generate(arguments) => generate::run(&arguments),
    }
}

fn interrupted(arguments: arguments::Submit) -> Result<submit::Interrupted> {
    let (name, words) = arguments.words.split_first().context("there is no command")?;
    let current = arguments.current.iter().filter_map(|pair| pair.split_once('='));
    let current = current.map(|(name, value)| (name.into(), value.into())).collect();
    Ok(submit::Interrupted {
        client: arguments.client,
        program: arguments.program,
        name: name.clone(),
        arguments: words.into(),
        option_words: arguments.option_words,
        slurm_options: current,
        are_options_hidden: arguments.unreadable,
        options: job_options()?,
    })
}

/// The options that the plugin or a wrapper has passed down.
fn job_options() -> Result<Options> {
    Ok(Options::decode(&env::get(names::OPTIONS).unwrap_or_default())?)
}

/// Answers [`crate::host::slurm::run_on`]. The cause of a failure goes to standard output as well,
/// where the lines of `srun` and of the log do not mix with it.
fn answer_step(answer: Result<String>) -> Result<i32> {
    let status = i32::from(answer.is_err());
    print(&answer.unwrap_or_else(|error| format!("{error:#}")))?;
    Ok(status)
}

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone.
fn print(line: &str) -> Result<()> {
    Ok(std::io::stdout().write_all(&text::to_bytes(&format!("{line}\n")))?)
}

fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(&serde_json::to_string_pretty(value)?)
}
