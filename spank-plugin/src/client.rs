//! In sbatch, salloc and srun: checks the options, and hands a new job to `slurm-vllm submit`.

use crate::process::{arguments, environment, original, variable};
use crate::settings::Settings;
use crate::spank::{self, Client};
use crate::{Outcome, given, script_copy, step, tripwire};
use slurm_vllm_plan::command_line;
use slurm_vllm_plan::script_shape::ScriptShape;
use slurm_vllm_plan::{names, text};
use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

/// Whether this is the second run of the command, with the flags that sizing added.
static SIZED: AtomicBool = AtomicBool::new(false);
/// Slurm parses options once for each component of a heterogeneous job.
static COMPONENTS: AtomicU32 = AtomicU32::new(0);

/// What Slurm exports for the flags that sizing adds. A nested job's `srun` would ask for as much.
const FILLED_IN: [&str; 8] = [
    "SLURM_NTASKS_PER_NODE",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPUS_PER_GPU",
    "SLURM_MEM_PER_NODE",
    "SLURM_MEM_PER_GPU",
];

pub fn init() -> Outcome {
    if variable(names::SIZED) == Some(std::process::id().to_string()) {
        spank::set_variable(names::SIZED, None);
        SIZED.store(true, Relaxed);
        return Ok(());
    }
    let client = spank::client();
    if variable(names::OPTIONS).is_some() {
        let is_step = client == Client::Srun && variable("SLURM_JOB_ID").is_some();
        for (name, value) in inherited_changes(&environment(), is_step) {
            spank::set_variable(&name, value.as_deref());
        }
        if is_step {
            step::widen_if_asked(&arguments());
            step::forget_filled_cpus();
        }
    }
    if client == Client::Sbatch {
        script_copy::keep_piped_script(&arguments())?;
    }
    Ok(())
}

/// What must change in the environment of one of our jobs before a Slurm command reads it. A step
/// inherits the options through our own variable, so Slurm's copies of them are removed. A new job
/// inherits nothing.
fn inherited_changes(
    environment: &BTreeMap<String, String>,
    is_step: bool,
) -> Vec<(String, Option<String>)> {
    let is_removed = if is_step { names::is_option_carrier } else { names::belongs_to_one_job };
    let mut changes: Vec<_> = environment
        .keys()
        .filter(|name| is_removed(name))
        .map(|name| (name.clone(), None))
        .collect();
    // The hooks are files on this node alone.
    for path in names::HOOK_PATHS {
        if let (Some(value), Some(hooks)) = (environment.get(path), environment.get(names::HOOKS)) {
            changes.push((path.into(), names::without_hooks(value, hooks)));
        }
    }
    if !is_step {
        changes.push((names::SLURM_BIN.into(), None));
        if environment.contains_key("SLURM_JOB_ID") {
            let sizes = ScriptShape::LOWERED.into_iter().chain(FILLED_IN);
            changes.extend(sizes.map(|name| (name.into(), None)));
        }
        if environment.contains_key(names::DRIVER_IP) {
            changes.push(("VLLM_HOST_IP".into(), None));
        }
    }
    changes
}

pub fn options_parsed(settings: &Settings) -> Outcome {
    let component = COMPONENTS.fetch_add(1, Relaxed);
    let options = given::options()?;
    let client = spank::client();
    let is_step = client == Client::Srun
        && (variable("SLURM_JOB_ID").is_some() || spank::slurm_option("jobid").is_some());
    if options.is_empty() && !(is_step && variable(names::OPTIONS).is_some()) {
        return Ok(());
    }
    if component > 0 && !options.is_empty() {
        return Err(slurm_vllm_plan::slurm::HETEROGENEOUS.into());
    }
    options.check()?;
    if client == Client::Srun && (is_step || SIZED.load(Relaxed)) {
        return step::prepare(&options);
    }
    if !SIZED.load(Relaxed) {
        return submit(settings, client, &options.encode());
    }
    if client == Client::Sbatch {
        tripwire::set(client)?;
    }
    Ok(())
}

/// Becomes `slurm-vllm submit`, which sizes the job and becomes this command again.
fn submit(settings: &Settings, client: Client, options: &str) -> Outcome {
    let entries = original("environ");
    let pairs = entries.iter().filter_map(|entry| entry.split_once('='));
    let mut environment: BTreeMap<String, String> =
        pairs.map(|(name, value)| (name.into(), value.into())).collect();
    if environment.contains_key(names::OPTIONS) {
        for (name, value) in inherited_changes(&environment, false) {
            environment.remove(&name);
            environment.extend(value.map(|value| (name, value)));
        }
    }
    environment.insert(names::OPTIONS.into(), options.into());
    environment.extend(settings.config().map(|path| (names::CONFIG.into(), path.into())));

    let agent = settings.agent()?;
    let mut command = Command::new(&agent);
    command.args(["submit", "--client", client.name(), "--program"]).arg(std::env::current_exe()?);
    command.arg(format!("--option-words={}", spank::option_words()));
    if !spank::can_read_options() {
        command.arg("--unreadable");
    }
    for name in command_line::READ.iter().filter(|name| **name != "wrap") {
        command.args(
            spank::slurm_option(name)
                .map(|value| text::to_os(&format!("--current={name}={value}"))),
        );
    }
    command.arg("--").args(original("cmdline").iter().map(|word| text::to_os(word)));
    command
        .env_clear()
        .envs(environment.iter().map(|(name, value)| (text::to_os(name), text::to_os(value))));
    Err(format!("cannot run {}: {}", agent.display(), command.exec()).into())
}

/// salloc has no wrapper to remove the hooks that `submit` made for its shell.
pub fn exit() {
    if let (true, Client::Salloc, Some(hooks)) =
        (SIZED.load(Relaxed), spank::client(), variable(names::HOOKS))
    {
        let _ = std::fs::remove_dir_all(text::to_os(&hooks));
    }
}
