//! `slurm-vllm sbatch`, `srun` and `salloc`: what Slurm's commands do with the plugin, without it.
//!
//! Such a job has no option that a plugin would know, so even a plugin that is installed while it
//! waits leaves it alone.

use super::request::{Request, SiteCommand};
use super::submission::working_directory;
use super::{program_copy, sbatch, script, srun};
use crate::host::hooks::Hooks;
use crate::host::os::env::{self, Environment};
use crate::host::site::Site;
use anyhow::{Result, ensure};
use slurm_vllm_plan::names;
use slurm_vllm_plan::slurm::HETEROGENEOUS;
use slurm_vllm_plan::submission::command_line::{CommandLine, PREFIX};
use slurm_vllm_plan::submission::{Client, step};
use std::path::PathBuf;

/// Becomes the site's command, or returns an error. `caught` is as for [`SiteCommand::find`].
pub fn run(client: Client, caught: Option<PathBuf>, words: &[String]) -> Result<i32> {
    let command = SiteCommand::find(client, caught)?;
    let is_in_our_job = env::get(names::FRONT_END).is_some();
    let may_have_ours = words.iter().any(|word| word.starts_with(PREFIX));
    if client != Client::Sbatch && !may_have_ours && !is_in_our_job {
        return command.run(words, None);
    }
    let line = command.scan(words);
    let is_typed = line.ours().next().is_some();
    if is_typed && !is_in_our_job && command.has_our_plugin() {
        return command.run(words, None);
    }
    ensure!(!is_heterogeneous_with_ours(&command, &line, words), HETEROGENEOUS);
    let script = match client {
        Client::Sbatch if line.only_informs() => String::new(),
        Client::Sbatch if is_typed => script::read_first(&line, words)?,
        Client::Sbatch if script::can_be_previewed(&line, words) => {
            script::read_first(&line, words).unwrap_or_default()
        }
        _ => String::new(),
    };
    let is_written = Request::directives_of(&line, &script).line.ours().next().is_some();
    if !is_in_our_job && !is_typed && (!is_written || command.has_our_plugin()) {
        return command.run(words, None);
    }

    let mut environment = env::current();
    let is_step =
        client == Client::Srun && (environment.contains_key("SLURM_JOB_ID") || line.has("jobid"));
    match is_step {
        true => step::enter(&mut environment, &line),
        false => step::leave_job(&mut environment),
    }
    // The command must not be caught again.
    env::remove_hooks(&mut environment);
    environment.remove(names::FRONT_END);
    if line.only_informs() || !(is_typed || is_written || environment.contains_key(names::OPTIONS))
    {
        return command.run(&line.without_ours(words), Some(&environment));
    }
    let request = Request::new(client, words, line, script, &environment)?;
    let words = match is_step {
        true => srun::words(&request, step_programs(&request)?, &mut environment)?,
        false => new_job(&request, &mut environment)?,
    };
    command.run(&words, Some(&environment))
}

fn is_heterogeneous_with_ours(command: &SiteCommand, line: &CommandLine, words: &[String]) -> bool {
    let has_ours = |line: &CommandLine| line.ours().next().is_some();
    line.operands(words).strip_prefix(&[":".into()]).is_some_and(|later| {
        has_ours(line) || later.split(|word| word == ":").any(|part| has_ours(&command.scan(part)))
    })
}

/// A job of ours runs the program that it began with.
fn step_programs(request: &Request) -> Result<Vec<PathBuf>> {
    match env::get(names::FRONT_END).and(env::get(names::PROGRAM)) {
        Some(program) => Ok(vec![env::path(&program)]),
        None => program_copy::for_nodes(&working_directory(&request.slurm_options)),
    }
}

/// Sizes the job, and returns the words for the site's command.
pub(super) fn new_job(request: &Request, environment: &mut Environment) -> Result<Vec<String>> {
    crate::host::log::warn_of_a_bad_level();
    let site = Site::load()?;
    let submission = request.submission(&site);
    submission.refuse_unsupported()?;
    if request.client == Client::Sbatch {
        sbatch::check(request)?;
    }
    let seen = submission.partitions()?;
    program_copy::check_architecture(seen.as_deref().unwrap_or_default())?;
    let programs = program_copy::for_nodes(&working_directory(&request.slurm_options))?;
    let flags = submission.grow(&seen, environment)?;
    let rest = match request.client {
        Client::Sbatch => sbatch::words(request, &programs, &site, environment)?,
        Client::Srun => srun::words(request, programs, environment)?,
        Client::Salloc => {
            environment.insert(names::OPTIONS.into(), request.typed.encode());
            environment.insert(names::FRONT_END.into(), "1".into());
            // The hooks catch Slurm's commands only in a job, so they let this salloc pass.
            environment.remove("SLURM_JOB_ID");
            // Its shell runs on this host, where no wrapper installs the hooks.
            Hooks::install(programs[0].clone(), &site, environment)?.leave_to_successor()?;
            request.line.without_ours(&request.words)
        }
    };
    Ok([flags, rest].concat())
}
