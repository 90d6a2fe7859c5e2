//! Where the hooks send a command that may start a server: it is taken over, or sent back. The
//! start of a container comes here too, as do Slurm's commands in a job that no plugin acts on.

use crate::host::os::env::{self, Environment};
use crate::host::{log, say, slurm};
use crate::invocation::call::Call;
use crate::invocation::container::{carry, relay};
use crate::service;
use anyhow::{Context, Result};
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::runtime::{self, Start};
use slurm_vllm_plan::vllm::command::{ServerCommand, Verb};
use slurm_vllm_plan::vllm::flags::Flags;
use slurm_vllm_plan::{names, tasks, text};
use std::os::unix::process::CommandExt;
use tracing::debug;

/// `executable` is the file that was running, and `words` its command line.
pub fn run(executable: &str, words: &[String]) -> Result<i32> {
    let first = words.first().context("there is no command")?;
    if let Ok(client) = text::base_name(first).parse() {
        return crate::submit::front_end::run(client, Some(env::path(executable)), &words[1..]);
    }
    let mut shown = words.to_vec();
    let same_file = |program: std::path::PathBuf| {
        program.canonicalize().ok() == env::path(executable).canonicalize().ok()
    };
    if !env::which(first, env::get("PATH").as_deref()).is_some_and(same_file) {
        shown[0] = executable.into();
    }
    let (mut environment, mut arguments) = (env::current(), words[1..].to_vec());
    // A runtime that is a script comes after its interpreter.
    if let Some(at) = words.iter().take(3).position(|word| runtime::is_program(word)) {
        let program = if at == 0 { runtime_program(first, executable) } else { words[at].clone() };
        let started = with_hooks(&[&[program], &words[at + 1..]].concat(), &mut environment)?;
        arguments.splice(at.., started.into_iter().skip(1));
    } else {
        let server = ServerCommand::of_process(&shown);
        let is_llm = server.as_ref().is_some_and(|server| server.verb == Verb::Llm);
        match judge(executable, server, Call::new)? {
            Verdict::Serve(call, options) => {
                // So that `pkill -x vllm` and `killall vllm` find the service.
                let _ = nix::sys::prctl::set_name(c"vllm");
                return service::serve(*call, *options, None);
            }
            // The script sees its link close, and makes its engine as written.
            Verdict::Pass(_) if is_llm => return Ok(0),
            Verdict::Pass(variables) => environment.extend(variables),
            Verdict::Failed => return Ok(1),
        }
    }
    let mark = format!("{}:{}", std::process::id(), arguments.len() + 1);
    environment.insert(names::PASS.into(), mark);
    let mut original =
        env::command(&[&[executable.to_owned()][..], &arguments].concat(), &environment);
    log::flush();
    Err(original.arg0(text::to_os(first)).exec()).with_context(|| format!("cannot run {first}"))
}

/// A runtime that is set-uid ignores `LD_PRELOAD`, so a link in the hooks' folder leads here.
pub fn through_link(name: &str, arguments: &[String]) -> Result<i32> {
    let program = text::from_os(slurm::program(name)?);
    run(&program, &[std::slice::from_ref(&program), arguments].concat())
}

/// What other nodes are to run: the program as it was named, if they can find that.
fn runtime_program(first: &str, executable: &str) -> String {
    let is_found = env::which(first, env::get("PATH").as_deref()).is_some();
    if is_found || !runtime::is_program(executable) { first } else { executable }.into()
}

/// A runtime's words, with the hooks if they start a container that may start a server.
fn with_hooks(words: &[String], environment: &mut Environment) -> Result<Vec<String>> {
    let private = env::get(names::HOOKS).map(|folder| env::path(&folder));
    let wanted =
        Start::read(words).zip(private).filter(|_| server_options().is_ok_and(|it| !it.is_empty()));
    let carried = wanted.map(|(start, private)| {
        debug!("carrying the hooks into a container of {}", start.name());
        let mut changed = environment.clone();
        let words = carry::hooks_in(&private, &start, words, &mut changed)?;
        relay::start_for_node(&private).map(|()| (words, changed))
    });
    match carried {
        Some(Ok((words, changed))) => {
            *environment = changed;
            return Ok(words);
        }
        Some(Err(error)) => {
            say(&format!("warning: a server in this container will not be taken over: {error:#}"))
        }
        None => {}
    }
    // The hooks' files do not exist inside.
    env::remove_hooks(environment);
    Ok(words.into())
}

/// The job's Ray must not start again; with no other option, a server runs on it as written.
fn server_options() -> Result<Options> {
    Ok(Options::default().over(&super::job_options()?)?)
}

pub enum Verdict {
    Serve(Box<Call>, Box<Options>),
    /// It runs as written, with these variables.
    Pass(Environment),
    /// That has been reported.
    Failed,
}

/// The log gets the `program` alone, since its arguments may hold a key.
pub fn judge(
    program: &str,
    server: Option<ServerCommand>,
    call: impl FnOnce(ServerCommand) -> Result<Call>,
) -> Result<Verdict> {
    let options = server_options()?;
    let pass = |why: &str, variables| {
        debug!("passing {program} on: {why}");
        Ok(Verdict::Pass(variables))
    };
    let Some(server) = server else {
        return pass("it does not itself run a server", Environment::new());
    };
    if options.is_empty() {
        return pass("the job has no option for a server", Environment::new());
    }
    if server.verb == Verb::Llm && !options.names_a_size() && options.backend.is_none() {
        return pass("no option changes the shape of an LLM", Environment::new());
    }
    let flags = Flags::parse(&server.args);
    let call = match call(server) {
        Ok(call) => call,
        Err(error) => {
            service::fail_before_start(&format!("error: {error:#}"), None, &flags);
            return Ok(Verdict::Failed);
        }
    };
    let is_left_out = options.only.as_deref().is_some_and(|only| !call.flags.is_named(only));
    match call.flags.reason_to_pass() {
        None if is_left_out && call.server.verb == Verb::Llm => {
            pass("the only option leaves it out", Environment::new())
        }
        None => {
            log::warn_of_a_bad_level();
            let in_container = call.container.is_some();
            debug!(in_container, "taking {program} over: it runs a server");
            log::set_role("supervisor");
            Ok(Verdict::Serve(Box::new(call), Box::new(options)))
        }
        Some("help") => pass("it only prints help", Environment::new()),
        Some(flag) => {
            crate::channel::notes::tell_job(&format!(
                "this server has --{flag}, so it runs as written and the --vllm options only set variables"
            ));
            pass(&format!("it has --{flag}"), added_gpus(&call.env))
        }
    }
}

/// Shows a server that runs as written the GPUs that sizing added, unless the script has pinned it.
fn added_gpus(environment: &Environment) -> Environment {
    let own = env::get(names::OWN_GPUS).and_then(|own| own.parse().ok());
    let visible = tasks::visible_gpus(|name| environment.get(name).cloned());
    let is_unpinned = visible.map(|gpus| gpus.len()) == own;
    let all = environment.get("SLURM_VLLM_GPUS");
    let all = all.filter(|all| is_unpinned && Some(all.split(',').count()) > own);
    let names = tasks::GPU_VARIABLES.into_iter().chain(["GPU_DEVICE_ORDINAL"]);
    let set = names.filter(|name| environment.contains_key(*name));
    set.filter_map(|name| Some((name.into(), all?.clone()))).collect()
}
