//! In srun: prepares a step of a job that has our options.

use crate::process::{arguments, become_program, environment, original_environment, variable};
use crate::settings::Settings;
use crate::spank::{self, Spank};
use crate::{Outcome, given, tripwire};
use slurm_vllm_plan::handoff::{StepFacts, TABLE_REFUSED};
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::submission::command_line::{self, Boundary};
use slurm_vllm_plan::submission::{Client, step};
use slurm_vllm_plan::tasks::Table;
use slurm_vllm_plan::{names, text};
use std::process::{Command, Stdio};

pub fn prepare(typed: &Options, settings: &Settings) -> Outcome {
    let words = arguments();
    let line = command_line::scan(Client::Srun, &words, Boundary::Known(spank::option_words()));
    let prepared = step::prepare(typed, &words, &line, &environment(), spank::slurm_option)?;
    if prepared.pyxis.is_some() && variable(names::ENTERED) != Some(std::process::id().to_string())
    {
        return enter_container(typed, settings);
    }
    for (name, value) in prepared.slurm_options {
        spank::set_slurm_option(name, &value);
    }
    tell_tasks(&prepared.facts);
    Ok(())
}

/// Becomes `slurm-vllm enter`, which has the hooks carried in and becomes srun again. Nothing of
/// this is left to the node, so pyxis may come before or after us in plugstack.conf.
fn enter_container(typed: &Options, settings: &Settings) -> Outcome {
    let mut environment = original_environment();
    environment.insert(names::HANDOFF.into(), typed.encode());
    let mut command = Command::new(settings.agent()?);
    command.arg("enter").arg(std::env::current_exe()?).arg(spank::option_words().to_string());
    become_program(command, settings, environment)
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
    Ok(tripwire::set(Client::Srun)?)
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
