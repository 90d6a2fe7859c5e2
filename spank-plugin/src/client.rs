//! In sbatch, salloc and srun: checks the options, and hands a new job to `slurm-vllm submit`.

use crate::process::{arguments, become_program, environment, original_environment, variable};
use crate::settings::Settings;
use crate::{Outcome, given, script_copy, spank, step, tripwire};
use slurm_vllm_plan::submission::command_line::{self, Boundary};
use slurm_vllm_plan::submission::{self, Client, in_force};
use slurm_vllm_plan::{names, text};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

/// Whether this is the second run of the command, with the flags that sizing added.
static SIZED: AtomicBool = AtomicBool::new(false);
/// Slurm parses options once for each component of a heterogeneous job.
static COMPONENTS: AtomicU32 = AtomicU32::new(0);

pub fn init() -> Outcome {
    if variable(names::SIZED) == Some(std::process::id().to_string()) {
        spank::set_variable(names::SIZED, None);
        SIZED.store(true, Relaxed);
        return Ok(());
    }
    let client = spank::client();
    if variable(names::OPTIONS).is_some() {
        let (before, mut after) = (environment(), environment());
        if client == Some(Client::Srun) && variable("SLURM_JOB_ID").is_some() {
            let line = command_line::scan(Client::Srun, &arguments(), Boundary::Earliest);
            submission::step::enter(&mut after, &line);
        } else {
            submission::step::leave_job(&mut after);
        }
        let names = before.keys().chain(after.keys());
        for name in names.filter(|name| before.get(*name) != after.get(*name)) {
            spank::set_variable(name, after.get(name).map(String::as_str));
        }
    }
    if client == Some(Client::Sbatch) {
        script_copy::keep_piped_script(&arguments())?;
    }
    Ok(())
}

pub fn options_parsed(settings: &Settings) -> Outcome {
    let component = COMPONENTS.fetch_add(1, Relaxed);
    let options = given::options()?;
    let Some(client) = spank::client() else {
        return match options.is_empty() {
            true => Ok(()),
            false => Err("the --vllm options work only with sbatch, salloc and srun".into()),
        };
    };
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
        return step::prepare(&options, settings);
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
    let mut environment = original_environment();
    submission::step::leave_job(&mut environment);
    environment.insert(names::OPTIONS.into(), options.into());
    let mut command = Command::new(settings.agent()?);
    command.args(["submit", "--client", client.name(), "--program"]).arg(std::env::current_exe()?);
    command.arg(format!("--option-words={}", spank::option_words()));
    if !spank::can_read_options() {
        command.arg("--unreadable");
    }
    for name in in_force::READ {
        command.args(
            spank::slurm_option(name)
                .map(|value| text::to_os(&format!("--current={name}={value}"))),
        );
    }
    command.arg("--");
    become_program(command, settings, environment)
}
