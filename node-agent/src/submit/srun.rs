//! Has srun start this program in each task, in front of the task's own command.

use super::request::Request;
use super::{pyxis_step, script, submission};
use crate::host::os::env::Environment;
use crate::host::say;
use crate::host::table::{self, Maker};
use crate::invocation::handoff::{self, Handoff};
use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::submission::{step, task};
use slurm_vllm_plan::tasks::Table;
use slurm_vllm_plan::vllm::command::ServerCommand;
use slurm_vllm_plan::{names, text};
use std::os::fd::IntoRawFd;
use std::path::PathBuf;

/// The words for srun, after any that sizing adds.
pub fn words(
    request: &Request,
    programs: Vec<PathBuf>,
    environment: &mut Environment,
) -> Result<Vec<String>> {
    let Request { typed, line, .. } = request;
    let option = |name: &str| request.slurm_options.get(name).cloned();
    let prepared = step::prepare(typed, &request.words, line, environment, option)?;
    let mut words = line.slurms_words(&request.words, &[]);
    words.extend(prepared.slurm_options.iter().map(|(name, value)| format!("--{name}={value}")));
    // Without it in srun's environment, a plugin leaves the step alone.
    let inherited = environment.remove(names::OPTIONS).unwrap_or_default();
    let Some((command, arguments)) = request.operands().split_first() else {
        return Ok(words);
    };
    let job = option("jobid").and_then(|job| job.parse().ok()).filter(|_| typed.is_empty());
    let has_table = |job| {
        let table = environment.get(names::TABLE).and_then(|table| table.parse::<Table>().ok());
        table.is_some_and(|table| table.job == job)
    };
    if let Some(job) = job.filter(|job| !has_table(*job)) {
        let options = Options::decode(&inherited)?;
        let table = table::for_step(job, &options, None, Maker::One)?;
        let for_all = table.job_variables(&options);
        environment.extend(for_all.into_iter().map(|(name, value)| (name.into(), value)));
        environment.insert(names::TABLE.into(), table.to_string());
    }
    if let Some(start) = prepared.pyxis.filter(|_| !has_components(request)) {
        let options = typed.over(&Options::decode(&inherited)?)?;
        if !typed.is_empty() && ServerCommand::of_task(request.operands()).is_none() {
            say(
                "warning: without the plugin, the options on a step in a pyxis container give it no DP_* variables",
            );
        }
        let program = programs.first().map(text::from_os);
        environment.extend(program.map(|program| (names::PROGRAM.into(), program)));
        words.extend(pyxis_step::words(start, line, request.operands(), &options, environment)?);
        leave_tasks_alone(environment);
        return Ok([&words, request.operands()].concat());
    }
    if let Some(kind) = out_of_reach(request, prepared.facts.in_container) {
        ensure!(
            typed.is_empty(),
            "without the plugin, the --vllm options do not work on a step {kind}; give them to sbatch or salloc"
        );
        if !prepared.facts.in_container {
            say(&format!(
                "warning: without the plugin, a step {kind} gets no DP_RANK or other variable of one task"
            ));
        }
        leave_tasks_alone(environment);
        return Ok([&words, &request.words[line.end..]].concat());
    }

    // Slurm would name the step after bash. But a name also replaces the job's in `--output=%x`.
    let has_name = line.has("job-name")
        || match option("jobid") {
            Some(_) => {
                ["output", "error"].into_iter().filter_map(option).any(|it| it.contains("%x"))
            }
            None => environment.contains_key("SLURM_JOB_NAME"),
        };
    words.extend((!has_name).then(|| format!("--job-name={}", text::base_name(command))));
    let mut known = environment.clone();
    known.retain(|name, _| name != "SLURM_JOB_NAME" || !has_name);
    let mut handoff = Handoff::new(typed.encode(), inherited, &known);
    handoff.is_pty = prepared.facts.is_pty;
    environment.insert(names::HANDOFF.into(), handoff.encode());
    environment.insert(names::START.into(), handoff::task_start(&programs));
    match option("multi-prog") {
        Some(_) => words.push(wrapped_configuration(command)?),
        None => words.extend(handoff::task_words().into_iter().chain([command.clone()])),
    }
    Ok([&words, arguments].concat())
}

/// For a step whose tasks start with nothing of ours before them.
fn leave_tasks_alone(environment: &mut Environment) {
    environment.retain(|name, _| !names::PER_TASK.contains(&name.as_str()));
    task::forget_origin(environment);
}

/// The kind of step, if nothing can be put in front of its command.
fn out_of_reach(request: &Request, in_container: bool) -> Option<&'static str> {
    if has_components(request) {
        Some("of several components")
    } else if request.slurm_options.contains_key("bcast") {
        Some("with --bcast")
    } else {
        in_container.then_some("in an OCI container")
    }
}

fn has_components(request: &Request) -> bool {
    request.operands().iter().any(|word| word == ":")
}

/// The path of a copy of a `--multi-prog` file, which lasts as long as srun.
fn wrapped_configuration(path: &str) -> Result<String> {
    let file = submission::read_file(path)
        .with_context(|| format!("cannot read {path}, which --multi-prog names"))?;
    let copy = step::prefix_programs(&file, &shell_words::join(handoff::task_words()));
    let copy = script::in_memory(&text::to_bytes(&copy))?;
    fcntl(&copy, FcntlArg::F_SETFD(FdFlag::empty()))?;
    Ok(format!("/proc/{}/fd/{}", std::process::id(), copy.into_raw_fd()))
}
