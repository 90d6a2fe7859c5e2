//! In srun: prepares a step of a job that has our options.

use crate::process::{arguments, variable};
use crate::settings::Settings;
use crate::spank::{self, Spank};
use crate::{Outcome, given, tripwire};
use slurm_vllm_plan::command_line::{self, CommandLine};
use slurm_vllm_plan::handoff::{StepFacts, TABLE_REFUSED};
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::script_shape::ScriptShape;
use slurm_vllm_plan::tasks::Table;
use slurm_vllm_plan::vllm::command::ServerCommand;
use slurm_vllm_plan::{names, text};
use std::process::{Command, Stdio};

/// The script's own size, if nodes were added and no step around this one has asked for them.
fn script_shape() -> Option<ScriptShape> {
    variable(names::ADDED_NODES).and(variable(names::SCRIPT_SHAPE))?.parse().ok()
}

/// Whether a step asks for more nodes or tasks than the script had, or has options of ours.
fn is_larger(words: &[String], line: &CommandLine, shape: &ScriptShape) -> bool {
    let exceeds = |name, had: u32| {
        line.typed.get(name).is_some_and(|value| value.parse::<u32>().map_or(true, |n| n > had))
    };
    let own_options =
        words[..line.operand.unwrap_or(words.len())].iter().any(|word| word.starts_with("--vllm-"));
    own_options || exceeds("nodes", shape.nodes) || exceeds("ntasks", shape.tasks)
}

/// Whether a step may run on the nodes that were added.
fn is_wide(words: &[String], line: &CommandLine, shape: &ScriptShape) -> bool {
    is_larger(words, line, shape)
        || ["nodelist", "nodefile", "relative"].iter().any(|name| line.typed.contains_key(name))
}

/// The wrapper lowered these to the script's own size; a wide step must not be held to it.
pub fn widen_if_asked(words: &[String]) {
    let line = command_line::scan(words, None);
    let shape = variable(names::SCRIPT_SHAPE).and_then(|shape| shape.parse().ok());
    let names_gpus = line.typed.keys().any(|name| name.starts_with("gpus") || *name == "gres");
    if names_gpus || shape.is_some_and(|shape| is_larger(words, &line, &shape)) {
        spank::set_variable(names::OWN_GPUS, None);
    }
    if !script_shape().is_some_and(|shape| is_wide(words, &line, &shape)) {
        return;
    }
    for name in ScriptShape::LOWERED.into_iter().chain([names::ADDED_NODES]) {
        spank::set_variable(name, None);
    }
    // With CPUs a task but no task count, a step can wait for the agents' step to end.
    let counted =
        words.iter().any(|word| word.starts_with("--ntasks") || word.starts_with("--gpus"))
            || line.typed.contains_key("ntasks")
            || ["SLURM_NTASKS_PER_NODE", "SLURM_NTASKS_PER_GPU"]
                .into_iter()
                .any(|n| variable(n).is_some());
    if let Some(nodes) = line.typed.get("nodes").filter(|n| !counted && n.parse::<u32>().is_ok()) {
        spank::set_variable("SLURM_NTASKS", Some(nodes));
    }
}

/// From 23.11 on, steps inherit the job's CPUs a task. Those that sizing filled in are a whole
/// node's share, so no step could have more tasks than the job.
pub fn forget_filled_cpus() {
    let filled = variable(names::FILLED_CPUS);
    if filled.is_none() || filled != variable("SLURM_CPUS_PER_TASK") {
        return;
    }
    spank::set_variable("SLURM_CPUS_PER_TASK", None);
    if let Some(list) = variable("SLURM_TRES_PER_TASK") {
        let is_cpus = |entry: &str| entry.starts_with("cpu=") || entry.starts_with("cpu:");
        let others = list.split(',').filter(|entry| !is_cpus(entry)).collect::<Vec<_>>().join(",");
        spank::set_variable("SLURM_TRES_PER_TASK", Some(&*others).filter(|rest| !rest.is_empty()));
    }
}

pub fn prepare(typed: &Options) -> Outcome {
    let words = arguments();
    let line = command_line::scan(&words, Some(spank::option_words()));
    if let (Some(shape), Some(added)) = (script_shape(), variable(names::ADDED_NODES))
        && !is_wide(&words, &line, &shape)
    {
        let excluded =
            spank::slurm_option("exclude").map_or(added.clone(), |own| format!("{own},{added}"));
        spank::set_slurm_option("exclude", &excluded);
    }
    let command = &words[line.operand.unwrap_or(words.len())..];
    let serves = ServerCommand::of_task(command).is_some();
    let is_pty = spank::slurm_option("pty").is_some();
    // All tasks but the first end at once. With a WaitTime, Slurm would then kill the first.
    if (serves || is_pty || typed.starts_first()) && spank::slurm_option("wait").is_none() {
        spank::set_slurm_option("wait", "0");
    }
    let in_container = slurm_vllm_plan::slurm::uses_container(&words, variable)
        || spank::slurm_option("container").is_some();
    tell_tasks(&StepFacts { is_pty, in_container, refusal: None });
    match (in_container, serves || typed.starts_first()) {
        (true, true) => Err(slurm_vllm_plan::slurm::CONTAINER.into()),
        (true, false) => {
            eprintln!(
                "slurm-vllm: this step gets the variables only: {}",
                slurm_vllm_plan::slurm::CONTAINER
            );
            Ok(())
        }
        _ => Ok(()),
    }
}

fn tell_tasks(facts: &StepFacts) {
    spank::set_variable(names::STEP, Some(&facts.to_string()));
}

/// The step exists: makes the table that its tasks look themselves up in, unless the job has one.
pub fn created(spank: &Spank, settings: &Settings) -> Outcome {
    let typed = given::options()?;
    let inherited = variable(names::OPTIONS);
    let Some(job) = spank.job_id().filter(|_| !typed.is_empty() || inherited.is_some()) else {
        return Ok(());
    };
    let has_table = variable(names::TABLE)
        .and_then(|table| table.parse::<Table>().ok())
        .is_some_and(|table| table.job == job);
    if !typed.is_empty() || !has_table {
        match make_table(settings, job, spank.step_id(), &typed, inherited.as_deref()) {
            Ok(table) => spank::set_variable(names::TABLE, Some(&table)),
            Err(refusal) => tell_tasks(&StepFacts {
                refusal: Some(refusal.to_string()),
                ..StepFacts::default()
            }),
        }
    }
    Ok(tripwire::set(spank::Client::Srun)?)
}

fn make_table(
    settings: &Settings,
    job: u32,
    step: Option<u32>,
    typed: &Options,
    inherited: Option<&str>,
) -> Result<String, Box<dyn std::error::Error>> {
    let options = typed.over(&Options::decode(inherited.unwrap_or(""))?)?;
    let mut command = Command::new(settings.agent()?);
    command
        .args(["table", "--job", &job.to_string()])
        .env(names::OPTIONS, text::to_os(&options.encode()));
    command.envs(settings.config().map(|path| (names::CONFIG, path)));
    if !typed.is_empty() {
        command.arg("--check").env("SLURM_STEP_ID", step.unwrap_or(0).to_string());
    }
    let output = command.stdin(Stdio::null()).output()?;
    let printed = |bytes: &[u8]| text::from_bytes(bytes.trim_ascii());
    match output.status.code() {
        Some(0) => Ok(printed(&output.stdout)),
        Some(TABLE_REFUSED) => Err(printed(&output.stdout).into()),
        _ => {
            let (status, said) = (output.status, printed(&output.stderr));
            Err(format!("`slurm-vllm table` failed ({status}): {said}").into())
        }
    }
}
