//! The wrapper: the parent of a job's script. It sets the hooks, starts what the options ask to
//! start first, and keeps the script's arguments, signals, limits and exit status.
//!
//! `control::ending` makes its decisions, and [`driver`] carries them out.

mod activity;
mod attempts;
mod batch;
mod batch_container;
mod driver;
mod messages;
mod podman;
mod pyxis_steps;
mod script;
mod snapshot_log;
pub mod start;
mod state_files;
mod supervisors;
mod uncaught;
mod witness;

pub use witness::{OnWrapperDeath, run_witness};

use crate::host::briefing::Briefing;
use crate::host::os::env;
use crate::host::os::{self, raw};
use crate::host::site::Site;
use crate::host::{record, requeue, say, slurm};
use anyhow::{Context, Result};
use driver::{Batch, Driver};
use script::Script;
use slurm_vllm_control::ending::Exit;
use slurm_vllm_plan::options::{DEFAULT_TIMEOUT, Options};
use slurm_vllm_plan::{names, text};
use std::os::unix::process::CommandExt;

/// Its name in `ps`. Scripts end with `pkill -f vllm`, which must not match.
const NAME: &str = "slurm-job";
/// Of a larger script, the last command is not looked for.
const MAX_SCRIPT: u64 = 1 << 20;

/// What a task's wrapper runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Task {
    BatchScript,
    /// The command of an `srun` that was itself given our options.
    OwnStep,
    /// The command of a step that has inherited its job's options.
    InheritedStep,
}

fn become_wrapper(words: &[String], environment: &env::Environment) -> Result<i32> {
    let again = [&["/proc/self/exe".into(), "run".into(), "--".into()], words].concat();
    Err(env::command(&again, environment).arg0(NAME).exec()).context("cannot start the wrapper")
}

/// Wraps the command of a task, as the plugin or [`start`] has arranged.
pub fn run_in_task(words: &[String]) -> Result<i32> {
    let mut environment = env::current();
    environment.remove(names::WRAPPED);
    if std::env::args_os().next().is_none_or(|name| name != NAME) {
        return become_wrapper(words, &environment);
    }
    let _ = nix::sys::prctl::set_name(c"slurm-job");
    let mut options = Options::decode(environment.get(names::OPTIONS).map_or("", String::as_str))?;
    let site = Site::load()?;
    slurm::expand_model(&mut options)?;
    site.complete(&mut options);
    let task = match environment.remove(names::OUTERMOST) {
        None => Task::InheritedStep,
        Some(_) if slurm::own_step_id().is_some() => Task::OwnStep,
        Some(_) => Task::BatchScript,
    };
    let id = slurm::own_job().context("this is not a Slurm job")?;
    tracing::debug!("wrapping {}: {task:?} of job {id}", words[0]);

    // This comes before any signal is held back, since the controller may be away for long.
    let (mut time_limit, mut batch, mut briefing) = (None, None, None);
    if task != Task::InheritedStep {
        let patience = options.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let job = &briefing.insert(slurm::retry(patience, say, || Briefing::ask(id))?).job;
        let log_dir =
            options.log_dir.as_deref().map_or_else(|| job.default_log_dir(), record::log_dir);
        environment.insert(names::LOG_DIR.into(), text::from_os(&log_dir));
        time_limit = job.time_left().map(|left| record::now() + left.as_secs());
        if task == Task::BatchScript {
            let added = batch::set_variables(job, &options, &site, &mut environment)?;
            let bytes = os::read_limited(&env::path(&words[0]), MAX_SCRIPT).unwrap_or_default();
            batch = Some(Batch { job: id, log_dir, added, text: text::from_bytes(&bytes) });
        }
    }
    let script = Script { words: words.into(), environment, options, service_name: None };
    let mut driver = Driver::start(script, &site, batch, time_limit, briefing)?;
    let exit = driver.run()?;

    if task == Task::BatchScript {
        driver.end_leftovers()?;
        if let Some(node) = driver.lost_node().filter(|_| exit != Exit::Status(0)) {
            let asking = std::thread::spawn(move || requeue::wait_for_slurm(id, &node, say));
            driver.until_terminated(|| asking.is_finished());
        }
    }
    let may_have_grown = match task {
        Task::BatchScript => true,
        Task::OwnStep => env::get("SLURM_JOB_NUM_NODES").as_deref() != Some("1"),
        Task::InheritedStep => false,
    };
    if may_have_grown && !driver.has_seen_a_service() {
        say(
            "WARNING: the job had --vllm options, but no `vllm serve`, `vllm run-batch` or `LLM(…)` was taken over, so GPUs that were added for it sat idle.\n  \
             If it starts one, write `slurm-vllm serve -- vllm serve …`. If it only uses the DP_* variables, all is well.",
        );
    }
    Ok(end_with(exit, driver))
}

/// `slurm-vllm serve --model M -- COMMAND`: the same, with no plugin.
pub fn run_with_service(options: Options, name: Option<String>, words: &[String]) -> Result<i32> {
    let script =
        Script { words: words.into(), environment: env::current(), options, service_name: name };
    let mut driver = Driver::start(script, &Site::load()?, None, None, None)?;
    Ok(end_with(driver.run()?, driver))
}

/// Takes the driver, since its files would stay behind if this process died of a signal first.
fn end_with(exit: Exit, driver: Driver) -> i32 {
    drop(driver);
    match exit {
        Exit::Signal(number) => raw::die_of(number),
        Exit::Status(status) => status,
    }
}
