//! The wrapper: the parent of a job's script. It sets the hooks, starts what the options ask to
//! start first, and keeps the script's arguments, signals, limits and exit status.

mod activity;
mod batch;
mod ending;
mod knocks;
mod lookout;
mod signals;
mod steps;
mod supervisors;
mod waiting;

pub use signals::run_witness;

use crate::host::hooks::Hooks;
use crate::host::os::env::{self, Environment};
use crate::host::os::{self, raw};
use crate::host::record;
use crate::host::say;
use crate::host::site::Site;
use crate::host::slurm::{self, Job};
use anyhow::{Context, Result};
use ending::Ending;
use nix::unistd::Pid;
use slurm_vllm_control::ending::Exit;
use slurm_vllm_plan::network::bypass_proxy;
use slurm_vllm_plan::options::{DEFAULT_TIMEOUT, Options};
use slurm_vllm_plan::{names, text};
use std::os::unix::process::CommandExt;
use steps::Steps;
use waiting::Waiting;

/// Its name in `ps`. Scripts end with `pkill -f vllm`, which must not match.
const NAME: &str = "slurm-job";
/// Of a larger script, the last command is not looked for.
const MAX_SCRIPT: u64 = 1 << 20;

/// Wraps the command of a task, as the plugin has arranged.
pub fn run_in_task(words: &[String]) -> Result<i32> {
    let mut environment = env::current();
    environment.remove(names::WRAPPED);
    if std::env::args_os().next().is_none_or(|name| name != NAME) {
        let again = [&["/proc/self/exe".into(), "run".into(), "--".into()], words].concat();
        return Err(env::command(&again, &environment).arg0(NAME).exec())
            .context("cannot start the wrapper");
    }
    let _ = nix::sys::prctl::set_name(c"slurm-job");
    let mut options = Options::decode(environment.get(names::OPTIONS).map_or("", String::as_str))?;
    let site = Site::load()?;
    slurm::expand_model(&mut options)?;
    site.complete(&mut options);
    let is_outermost = environment.remove(names::OUTERMOST).is_some();
    let is_batch = is_outermost && !environment.contains_key("SLURM_STEP_ID");
    let id = slurm::own_job().context("this is not a Slurm job")?;

    // Before any signal is held back, since the controller may be away for long.
    let (mut ending, mut added) = (Ending::new(&options), Vec::new());
    if is_outermost {
        let patience = options.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let job = slurm::retry(patience, say, || Job::show(&id.to_string()))?;
        let folder = options
            .log_dir
            .as_deref()
            .map_or_else(|| job.default_log_dir(), crate::host::record::log_dir);
        environment.insert(names::LOG_DIR.into(), text::from_os(folder));
        ending.time_limit = job.time_left().map(|left| record::now() + left.as_secs());
        if is_batch {
            added = batch::set_variables(&job, &options, &site, &mut environment)?;
            let script = os::read_limited(&env::path(&words[0]), MAX_SCRIPT);
            ending.set_script(text::from_bytes(&script.unwrap_or_default()));
        }
    }
    let hooks = || Ok(Hooks::install(&site, &mut environment)?.kept());
    let mut waiting = Waiting::begin(ending, is_batch, hooks)?;
    let folder = environment.get(names::LOG_DIR).map(|folder| env::path(folder));
    waiting.steps = folder.filter(|_| is_batch).map(|folder| Steps::follow(id, folder, added));

    let exit = Script { words, environment, options, name: None }.run(&mut waiting)?;
    if is_batch {
        waiting.end_leftovers();
        if exit != Exit::Status(0) {
            leave_lost_node_to_slurm(&mut waiting, id);
        }
    }
    if is_outermost
        && waiting.ending.policy.services.is_empty()
        && (is_batch || env::get("SLURM_JOB_NUM_NODES").as_deref() != Some("1"))
    {
        say(
            "WARNING: the job had --vllm options, but no `vllm serve` was taken over, so GPUs that were added for it sat idle.\n  \
             If it starts one, write `slurm-vllm serve -- vllm serve …`. If it only uses the DP_* variables, all is well.",
        );
    }
    pass_on(exit, waiting)
}

/// `slurm-vllm serve --model M -- COMMAND`: the same, with no plugin.
pub fn run_with_service(options: Options, name: Option<String>, words: &[String]) -> Result<i32> {
    let mut environment = env::current();
    let hooks = || Ok(Hooks::install(&Site::load()?, &mut environment)?.kept());
    let mut waiting = Waiting::begin(Ending::new(&options), false, hooks)?;
    let exit = Script { words, environment, options, name }.run(&mut waiting)?;
    pass_on(exit, waiting)
}

/// Takes `waiting`, whose files must go first.
fn pass_on(exit: Exit, waiting: Waiting) -> Result<i32> {
    drop(waiting);
    match exit {
        Exit::Signal(number) => raw::die_of(number),
        Exit::Status(status) => Ok(status),
    }
}

fn leave_lost_node_to_slurm(waiting: &mut Waiting, job: u32) {
    let Some(node) = waiting.lost_node.take() else { return };
    let asking = std::thread::spawn(move || crate::host::requeue::await_verdict(job, &node, say));
    waiting.until_terminated(|| asking.is_finished());
}

struct Script<'a> {
    words: &'a [String],
    environment: Environment,
    options: Options,
    name: Option<String>,
}

impl Script<'_> {
    /// Returns how the job is to end.
    fn run(mut self, waiting: &mut Waiting) -> Result<Exit> {
        if self.options.starts_first() {
            match waiting.until_ready(self.start_service()?) {
                Ok(variables) => self.add_variables(variables)?,
                Err(exit) => return Ok(exit),
            }
        }
        let has_own_group = signals::leads_a_group();
        let own = match self.start_script(has_own_group) {
            Ok(script) => waiting.until_script_ends(script, has_own_group),
            Err(error) => {
                say(&format!("error: cannot run {}: {error}", self.words[0]));
                Exit::Status(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 })
            }
        };
        waiting.stop_services();
        let exit = waiting.ending.policy.status(own);
        if own == Exit::Status(0) && exit != own && waiting.ending.policy.services.last_has_failed()
        {
            say("the script ended with status 0, but its service had failed, so the status is 1");
        }
        Ok(exit)
    }

    fn start_service(&self) -> Result<Pid> {
        // The options may hold a key, so they stay out of the command line.
        let mut environment = self.environment.clone();
        environment.insert(names::OPTIONS.into(), self.options.encode());
        let words: Vec<String> = ["/proc/self/exe".into(), "first".into()]
            .into_iter()
            .chain(self.name.clone())
            .collect();
        let mut command = env::command(&words, &environment);
        // A script's `pkill -f vllm` is meant for servers, and not for their Ray.
        let name = if self.options.ray { "slurm-ray" } else { "slurm-vllm" };
        raw::start_with_signals(command.arg0(name).stdin(std::process::Stdio::null()));
        Ok(Pid::from_raw(command.spawn().context("cannot start the service")?.id() as i32))
    }

    fn add_variables(&mut self, variables: Vec<(String, String)>) -> Result<()> {
        let environment = &mut self.environment;
        let is_replaced = |(name, value): &(String, String)| {
            name == "OPENAI_API_KEY"
                && environment.get(name).is_some_and(|own| !own.is_empty() && own != value)
        };
        if variables.iter().any(is_replaced) {
            say(
                "the script's OPENAI_API_KEY is now the service's key; to reach OpenAI too, export yours under another name",
            );
        }
        environment.extend(variables);
        if self.options.ray {
            environment.remove("RAY_AUTH_TOKEN");
            // vLLM copies its variables to Ray's workers, whose loader would miss our library.
            let preload = environment.remove("LD_PRELOAD").unwrap_or_default();
            let rest = names::without_hooks(&preload, &environment[names::HOOKS]);
            environment.extend(rest.map(|rest| ("LD_PRELOAD".into(), rest)));
        }
        let Some(model) = &self.options.model else {
            return Ok(());
        };
        // The options were for the managed service; a server of the script's own runs as written.
        if environment.contains_key(names::OPTIONS) {
            let mut options = Options::default().over(&self.options)?;
            options.set("only", model)?;
            environment.insert(names::OPTIONS.into(), options.encode());
        }
        // A client would send its requests, and the key, to the site's proxy.
        let host = environment["OPENAI_BASE_URL"]
            .split('/')
            .nth(2)
            .and_then(|host| host.rsplit_once(':'))
            .map(|(host, _)| host.trim_matches(['[', ']']).to_owned());
        let direct = host.map(|host| bypass_proxy(environment, &host));
        environment.extend(direct.unwrap_or_default());
        Ok(())
    }

    fn start_script(&self, has_own_group: bool) -> std::io::Result<Pid> {
        // As Slurm does, try the working directory after PATH.
        let program = &self.words[0];
        let search =
            format!("{}:.", self.environment.get("PATH").map_or("/usr/bin:/bin", String::as_str));
        let found = env::which(program, Some(&search)).map_or(program.clone(), text::from_os);
        let mut command = env::command(&[&[found], &self.words[1..]].concat(), &self.environment);
        raw::start_with_signals(command.arg0(text::to_os(program)));
        if has_own_group {
            command.process_group(0);
        }
        Ok(Pid::from_raw(command.spawn()?.id() as i32))
    }
}
