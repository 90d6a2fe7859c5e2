//! In each task, as the user, just before its command: sets the variables and wraps the command.

use crate::settings::Settings;
use crate::spank::{self, Spank};
use crate::{Outcome, given, tripwire};
use slurm_vllm_plan::handoff::StepFacts;
use slurm_vllm_plan::options::{Options, TABLE};
use slurm_vllm_plan::script_shape::ScriptShape;
use slurm_vllm_plan::slurm::hostlist;
use slurm_vllm_plan::tasks::{self, Table, Task};
use slurm_vllm_plan::vllm::command::ServerCommand;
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
    let is_first = is_batch || spank.task_id() == Some(0);
    let facts: StepFacts = match spank.variable(names::STEP).filter(|_| !is_batch) {
        Some(facts) => facts.parse()?,
        None => StepFacts::default(),
    };
    if let Some(refusal) = facts.refusal {
        return if is_first { Err(refusal.into()) } else { spank::end_process(1) };
    }
    clean_environment(spank);
    if is_batch {
        // A step that submitted this job leaves its id, and the wrapper would take this for a step.
        spank.set_variable("SLURM_STEP_ID", None);
        // Without its recorded size, the script would run on the nodes that were added for vLLM.
        spank
            .variable(names::SCRIPT_SHAPE)
            .map(|shape| shape.parse::<ScriptShape>())
            .transpose()?;
    }
    spank.set_variable(names::OPTIONS, Some(&options.encode()));
    if let Some(config) = settings.config() {
        spank.set_variable(names::CONFIG, Some(config));
    }
    if let Some(table) = spank.variable(names::TABLE).filter(|_| !is_batch) {
        set_task_variables(spank, &table.parse()?, &options);
    }

    let command = spank.command();
    let serves = ServerCommand::of_task(&command).is_some();
    let alone = is_batch || spank.task_count() == Some(1) || (facts.is_pty && is_first);
    let is_bound = ["SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND"]
        .iter()
        .any(|name| spank.variable(name).is_some());
    if serves && is_bound && spank.local_task_count() > Some(1) {
        // The one server replaces every task, so it is not held to the GPUs bound to this one.
        tasks::GPU_VARIABLES
            .into_iter()
            .chain(["SLURM_STEP_GPUS"])
            .for_each(|name| spank.set_variable(name, None));
    } else if let Some(own) = spank.variable(names::OWN_GPUS).and_then(|own| own.parse().ok()) {
        for (name, value) in tasks::keep_gpus(own, |name| spank.variable(name)) {
            spank.set_variable(name, Some(&value));
        }
    }
    if facts.in_container || !(alone || serves || typed.starts_first()) {
        return Ok(());
    }
    if !is_first {
        // The first task starts the one service, on all nodes.
        spank::end_process(0);
    }
    spank.set_variable(names::OUTERMOST, (!typed.is_empty()).then_some("1"));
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

/// Removes what held only where the step was started.
fn clean_environment(spank: &Spank) {
    for name in TABLE.iter().flat_map(|spec| names::option_carriers(spec.name)) {
        spank.set_variable(&name, None);
    }
    tripwire::remove(spank);
    spank.set_variable(names::STEP, None);
    // srun has already taken the hooks off their search paths.
    spank.set_variable(names::HOOKS, None);
    let driver_ip = spank.variable(names::DRIVER_IP);
    if driver_ip.is_some() && driver_ip == spank.variable("VLLM_HOST_IP") {
        spank.set_variable("VLLM_HOST_IP", None);
    }
}

fn set_task_variables(spank: &Spank, table: &Table, options: &Options) {
    let hosts = spank.variable("SLURM_STEP_NODELIST").and_then(|list| hostlist::expand(&list).ok());
    let counts =
        spank.variable("SLURM_STEP_TASKS_PER_NODE").and_then(|list| hostlist::expand_counts(&list));
    let task = Task {
        node: spank.variable("SLURMD_NODENAME").unwrap_or_default(),
        local_id: spank.local_task_id().unwrap_or(0),
        local_count: spank.local_task_count().unwrap_or(1),
        gpus: tasks::visible_gpus(|name| spank.variable(name)).unwrap_or_default(),
        step: hosts.into_iter().flatten().zip(counts.into_iter().flatten()).collect(),
    };
    // Options that do not fit have been refused where they were given; they never fail a step.
    let own = table.task_variables(options, &task).unwrap_or_default();
    for (name, value) in table.job_variables(options).into_iter().chain(own) {
        spank.set_variable(name, Some(&value));
    }
}
