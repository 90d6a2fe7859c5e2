//! The start of a task that came through `slurm-vllm sbatch` or `srun`: what the plugin would
//! have done on the node.

use super::become_wrapper;
use crate::host::os::env::{self, Environment};
use crate::host::table::{self, Maker};
use crate::host::{log, say, slurm};
use crate::invocation::handoff::{self, Handoff};
use anyhow::{Context, Result, ensure};
use slurm_vllm_plan::handoff::StepFacts;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::submission::task::{self, Position, Start, Task};
use slurm_vllm_plan::tasks::Table;
use slurm_vllm_plan::{names, text};
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

/// `words` are the job file, in Slurm's spool folder, and the script's arguments.
pub fn batch_script(words: &[String]) -> Result<i32> {
    let file = env::path(&words[0]);
    ensure!(
        file.ends_with("slurm_script") && slurm::own_job().is_some(),
        "this file is what `slurm-vllm sbatch` made of a script, and runs only as a batch job; use the script itself"
    );
    let content = text::from_bytes(&std::fs::read(&file)?);
    let (handoff, script) = handoff::read_job_file(&content)?;
    // The file is the user's, for this run of this job. So `$0` is the script, as it is without us.
    std::fs::set_permissions(&file, Permissions::from_mode(0o700))
        .and_then(|()| std::fs::write(&file, text::to_bytes(script)))
        .with_context(|| format!("cannot write the script to {}", file.display()))?;

    let mut environment = env::current();
    handoff.restore(&mut environment);
    task::check_batch_script(&mut environment)?;
    let (options, facts) = (&Options::decode(&handoff.typed)?, &StepFacts::default());
    let task =
        Task { typed: options, options, facts, position: Position::BATCH_SCRIPT, command: words };
    task.set_variables(&mut environment, None);
    become_wrapper(words, &environment)
}

/// `command` is the task's own.
pub fn step_task(command: &[String]) -> Result<i32> {
    let mut environment = env::current();
    let position = Position::of(&environment);
    match prepare(command, position, &mut environment) {
        Ok(Start::UnderWrapper) => become_wrapper(command, &environment),
        Ok(Start::AsItIs) => Ok(become_command(command, &environment)),
        Ok(Start::Never) => Ok(0),
        // What every task would say, only the first does.
        Err(error) if error.is::<slurm_vllm_plan::Refusal>() && !position.is_first => Ok(1),
        Err(error) => Err(error),
    }
}

fn prepare(command: &[String], position: Position, environment: &mut Environment) -> Result<Start> {
    let handoff = environment.get(names::HANDOFF).context("`slurm-vllm srun` starts this")?;
    let handoff = Handoff::decode(handoff)?;
    handoff.restore(environment);
    let typed = Options::decode(&handoff.typed)?;
    let options = typed.over(&Options::decode(&handoff.inherited)?)?;
    let facts = StepFacts { is_pty: handoff.is_pty, ..StepFacts::default() };
    let task = Task { typed: &typed, options: &options, facts: &facts, position, command };
    if task.start() == Start::Never {
        return Ok(Start::Never);
    }
    let job = slurm::own_job().context("this is not a Slurm job")?;
    let inherited = environment.get(names::TABLE).and_then(|table| table.parse::<Table>().ok());
    let table = match inherited.filter(|table| table.job == job && typed.is_empty()) {
        Some(table) => table,
        // Only now are the step's nodes known.
        None => {
            let hosts = environment.get("SLURM_STEP_NODELIST").filter(|_| !typed.is_empty());
            table::for_step(job, &options, hosts.map(String::as_str), Maker::EachTask)?
        }
    };
    environment.insert(names::TABLE.into(), table.to_string());
    task.set_variables(environment, Some(&table));
    Ok(task.start())
}

/// Returns the status that Slurm has for a command that it cannot run.
fn become_command(words: &[String], environment: &Environment) -> i32 {
    log::flush();
    let error = env::task_command(words, environment).exec();
    say(&format!("error: cannot run {}: {error}", words[0]));
    error.raw_os_error().unwrap_or(1)
}
