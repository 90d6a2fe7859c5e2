//! In each task, as the user, just before its command: sets the variables and wraps the command.

use crate::settings::Settings;
use crate::spank::{self, Spank};
use crate::{Outcome, given, tripwire};
use slurm_vllm_plan::handoff::StepFacts;
use slurm_vllm_plan::options::{Options, TABLE};
use slurm_vllm_plan::submission::task::{self, Position, Start, Task, Variables};
use slurm_vllm_plan::{names, text};

const BATCH_STEP: u32 = 0xffff_fffb;
const EXTERN_STEP: u32 = 0xffff_fffc;

pub fn init(spank: &Spank, settings: &Settings) -> Outcome {
    let step = spank.step_id();
    let is_batch = step == Some(BATCH_STEP);
    let typed = typed_options(spank, is_batch)?;
    let inherited = spank.variable(names::OPTIONS).filter(|_| !is_batch);
    if step == Some(EXTERN_STEP) || (typed.is_empty() && inherited.is_none()) {
        return Ok(());
    }
    typed.check()?;
    let options = typed.over(&Options::decode(&inherited.unwrap_or_default())?)?;
    let position = match is_batch {
        true => Position::BATCH_SCRIPT,
        false => Position {
            is_first: spank.task_id() == Some(0),
            is_alone: spank.task_count() == Some(1),
            local_id: spank.local_task_id().unwrap_or(0),
            local_count: spank.local_task_count().unwrap_or(1),
        },
    };
    let facts: StepFacts = match spank.variable(names::STEP).filter(|_| !is_batch) {
        Some(facts) => facts.parse()?,
        None => StepFacts::default(),
    };
    if let Some(refusal) = facts.refusal {
        return if position.is_first { Err(refusal.into()) } else { spank::end_process(1) };
    }
    for name in TABLE.iter().flat_map(|spec| names::option_carriers(spec.name)) {
        spank.set_variable(&name, None);
    }
    tripwire::remove(spank);
    let mut variables = InSlurm(spank);
    if is_batch {
        task::check_batch_script(&mut variables)?;
    }
    if let Some(config) = settings.config() {
        spank.set_variable(names::CONFIG, Some(config));
    }
    let table = spank.variable(names::TABLE).filter(|_| !is_batch).map(|table| table.parse());
    let command = spank.command();
    let task =
        Task { typed: &typed, options: &options, facts: &facts, position, command: &command };
    task.set_variables(&mut variables, table.transpose()?.as_ref());
    match task.start() {
        Start::AsItIs => return Ok(()),
        Start::Never => spank::end_process(0),
        Start::UnderWrapper => {}
    }
    let wrapper = text::from_os(settings.agent()?);
    if !spank.prepend_to_command(&[&wrapper, "run", "--"]) {
        // Before 23.11 the command cannot grow, so its first word travels in a variable.
        let program = command.first().ok_or("the task has no command")?;
        spank.set_variable(names::WRAPPED, Some(&format!("{}:{program}", std::process::id())));
        spank.replace_program(&wrapper);
    }
    Ok(())
}

/// The options given on this step's own command. Some forms of `sbatch --export` lose the
/// variable that Slurm reads them from, but not its copy.
fn typed_options(spank: &Spank, is_batch: bool) -> slurm_vllm_plan::Result<Options> {
    let mut options = given::options()?;
    if is_batch && options.is_empty() {
        for spec in TABLE {
            if let Some(value) = spank.variable(&names::option_carriers(spec.name)[0]) {
                options.set(spec.name, &value)?;
            }
        }
    }
    Ok(options)
}

struct InSlurm<'a>(&'a Spank);

impl Variables for InSlurm<'_> {
    fn get(&self, name: &str) -> Option<String> {
        self.0.variable(name)
    }

    fn set(&mut self, name: &str, value: Option<&str>) {
        self.0.set_variable(name, value)
    }
}
