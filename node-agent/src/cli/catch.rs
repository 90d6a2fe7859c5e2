//! Where the hooks send a command that may start a server: it is taken over, or sent back.
//! They send Slurm's commands here too, in a job that no plugin acts on.

use crate::host::log;
use crate::host::os::env;
use crate::invocation::call::{Call, with_hidden_server_shown};
use crate::service;
use anyhow::{Context, Result};
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::vllm::command::ServerCommand;
use slurm_vllm_plan::vllm::flags::Flags;
use slurm_vllm_plan::{names, runtime, tasks, text};
use std::os::unix::process::CommandExt;
use tracing::debug;

/// `executable` is the file that was running, and `words` its command line.
pub fn run(executable: &str, words: &[String]) -> Result<i32> {
    let first = words.first().context("there is no command")?;
    if let Ok(client) = text::base_name(first).parse() {
        return crate::submit::front_end::run(client, Some(env::path(executable)), &words[1..]);
    }
    let in_container = runtime::is_container_runtime(first);
    let mut shown = with_hidden_server_shown(words);
    let same_file = |program: std::path::PathBuf| {
        program.canonicalize().ok() == env::path(executable).canonicalize().ok()
    };
    if !env::which(first, env::get("PATH").as_deref()).is_some_and(same_file) {
        shown[0] = executable.into();
    }
    let server = ServerCommand::of_process(&shown);
    // The job's Ray must not start again; with no other option, a server runs on it as written.
    let options = super::job_options()?;
    let options = Options::default().over(&options)?;
    let mut environment = env::current();
    // The log gets the program alone, since its arguments may hold a key.
    match (&server, options.is_empty()) {
        (None, _) => debug!("passing {executable} on: it does not itself run a server"),
        (_, true) => debug!("passing {executable} on: the job has no option for a server"),
        _ => {}
    }
    if let Some(server) = server.filter(|_| !options.is_empty()) {
        let flags = Flags::parse(&server.args);
        let call = match Call::new(server) {
            Ok(call) => call,
            Err(error) => {
                service::fail_before_start(&format!("error: {error:#}"), None, &flags);
                return Ok(1);
            }
        };
        match call.flags.reason_to_pass() {
            None => {
                log::warn_of_a_bad_level();
                debug!(in_container, "taking {executable} over: it runs a server");
                log::set_role("supervisor");
                // So that `pkill -x vllm` and `killall vllm` find the service.
                let _ = nix::sys::prctl::set_name(c"vllm");
                return service::serve(call, options, None);
            }
            Some("help") => debug!("passing {executable} on: it only prints help"),
            Some(flag) => {
                debug!("passing {executable} on: it has --{flag}");
                crate::channel::notes::tell_job(&format!(
                    "this server has --{flag}, so it runs as written and the --vllm options only set variables"
                ));
                show_added_gpus(&mut environment);
            }
        }
    }

    if in_container {
        // The hooks' files do not exist inside.
        env::remove_hooks(&mut environment);
    }
    environment.insert(names::PASS.into(), format!("{}:{}", std::process::id(), words.len()));
    let mut original =
        env::command(&[&[executable.to_owned()], &words[1..]].concat(), &environment);
    log::flush();
    Err(original.arg0(text::to_os(first)).exec()).with_context(|| format!("cannot run {first}"))
}

/// Shows a server that runs as written the GPUs that sizing added, unless the script has pinned it.
fn show_added_gpus(environment: &mut env::Environment) {
    let own = env::get(names::OWN_GPUS).and_then(|own| own.parse().ok());
    let is_unpinned = tasks::visible_gpus(env::get).map(|gpus| gpus.len()) == own;
    if let Some(all) =
        env::get("SLURM_VLLM_GPUS").filter(|all| is_unpinned && Some(all.split(',').count()) > own)
    {
        for name in tasks::GPU_VARIABLES.into_iter().chain(["GPU_DEVICE_ORDINAL"]) {
            environment.entry(name.into()).and_modify(|gpus| gpus.clone_from(&all));
        }
    }
}
