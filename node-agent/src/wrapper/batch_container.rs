//! Runs a batch script in the container that `sbatch --container-image` asked for.
//!
//! Had pyxis put the batch step there, nothing of ours would be left outside. So it gets the
//! options on a step that only holds the container, and the script joins that as pyxis's own tasks
//! do. The script is still the wrapper's child, in the batch step, with its signals and its GPUs.

use super::script::Script;
use crate::host::os::env::{self, Environment};
use crate::host::os::{processes, raw};
use crate::invocation::container::{self, Origin, carry, relay};
use anyhow::{Context, Result};
use nix::unistd::Pid;
use slurm_vllm_plan::runtime::{Start, pyxis};
use slurm_vllm_plan::submission::container::carriers;
use slurm_vllm_plan::tasks::GPU_VARIABLES;
use slurm_vllm_plan::{names, text};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Stdio};

/// It is deaf to the signals for steps, and ends with its standard input.
const HOLD: &str = "trap '' HUP INT QUIT TERM USR1 USR2; echo $$; read -r line; exit 0";
const JOIN: &str = "enroot-nsenter";

/// The `srun` that holds the container.
pub struct Holder(Child);

impl Holder {
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id() as i32)
    }
}

impl Drop for Holder {
    /// pyxis saves and removes the container as the step ends.
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

/// Starts the container of `words`, and changes `script` to run in it.
pub fn enter(words: &[String], hooks: &Path, script: &mut Script) -> Result<Holder> {
    let start = Start::read(words).context("the job's container options were not understood")?;
    let origin = Origin::here(words, script.environment.clone());
    let hook = carry::prepare(hooks, &origin)?;
    relay::start_for_node(hooks)?;
    let mounts =
        pyxis::mounts(&start, [&hook.folder, &script.words[0]].map(|it| format!("{it}:{it}:ro")));
    let held = [words, &Vec::from_iter(mounts), &["sh", "-c", HOLD].map(String::from)].concat();
    let flags = [crate::service::own_step_flags()?, vec!["--input=all".into()]].concat();
    let (argv, given) = container::on_this_node(held, (origin.env.clone(), &origin.cwd), &flags)?;
    let mut srun = env::command(&argv, &given);
    raw::start_with_signals(srun.stdin(Stdio::piped()).stdout(Stdio::piped()));
    raw::start_in_new_session(&mut srun);
    let mut holder = Holder(srun.spawn().context("cannot run srun")?);
    let lines = holder.0.stdout.take().into_iter().flat_map(|out| BufReader::new(out).lines());
    let inside = lines.map_while(Result::ok).find_map(|line| line.trim().parse().ok());
    let inside = Pid::from_raw(
        inside.context("pyxis could not start the job's container, as it says above")?,
    );

    let search = format!("{}:/usr/bin:/usr/local/bin", origin.env.get("PATH").map_or("", |it| it));
    let join = env::which(JOIN, Some(&search)).context(
        "Enroot's enroot-nsenter is not on PATH; add the folder that has `enroot` to PATH",
    )?;
    let is_its_own = |kind: &&str| processes::has_other_namespace(inside, kind);
    let cwd =
        text::from_os(std::fs::read_link(format!("/proc/{inside}/cwd")).unwrap_or("/".into()));
    let mut joining = vec![text::from_os(join), "--target".into(), inside.to_string()];
    joining.extend(["--user".into(), "--mount".into(), "--workdir".into(), cwd]);
    joining.extend(
        ["net", "ipc", "uts"].into_iter().filter(is_its_own).map(|kind| format!("--{kind}")),
    );
    script.words.splice(..0, joining);

    let environment = &mut script.environment;
    *environment = with_images_variables(origin.env, &given, processes::environment(inside));
    environment.remove(names::PROGRAM);
    // As ever, the steps of a script that has Slurm's commands inside inherit its container.
    for option in &start.options {
        let [carrier, _] = carriers(&option.name);
        environment.insert(carrier, option.value.clone().unwrap_or_default());
    }
    environment.extend(hook.variables(&hook.folder).map(|(name, value)| (name.into(), value)));
    for (name, entry) in hook.entries(&hook.folder) {
        env::prepend(environment, name, entry);
    }
    Ok(holder)
}

/// `own` with what pyxis has changed on the way from `given` to `inside`. Slurm's changes describe
/// the holder's step.
fn with_images_variables(
    mut own: Environment,
    given: &Environment,
    inside: Environment,
) -> Environment {
    let is_slurms = |name: &str| {
        ["SLURM", "_SLURM", "SRUN_", "PMI"].iter().any(|start| name.starts_with(start))
            || GPU_VARIABLES.contains(&name)
            || ["GPU_DEVICE_ORDINAL", "TMPDIR"].contains(&name)
    };
    let is_dropped = |name: &str| ["LANG", "LANGUAGE", "LC_ALL"].contains(&name);
    own.retain(|name, _| !is_dropped(name) || inside.contains_key(name));
    own.extend(
        inside.into_iter().filter(|(name, it)| !is_slurms(name) && given.get(name) != Some(it)),
    );
    own
}
