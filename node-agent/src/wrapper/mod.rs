//! The wrapper: the parent of a job's script. It sets the hooks, starts what the options ask to
//! start first, and keeps the script's arguments, signals, limits and exit status.

mod batch;
mod hooks;
mod lookout;
mod notes;
mod waiting;

pub use hooks::Hooks;
pub use notes::{Note, Notifier, fail_before_start, tell_job};

use crate::os::env::{self, Environment};
use crate::os::{self, raw};
use crate::site::Site;
use crate::slurm::{self, Job};
use crate::{record, say};
use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use slurm_vllm_plan::network::bypass_proxy;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::{names, text};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::ExitStatus;
use std::time::Duration;
use waiting::Waiting;

/// Its name in `ps`. Scripts end with `pkill -f vllm`, which must not match.
const NAME: &str = "slurm-job";
/// How long a script may go on waiting for a service that has ended.
const LONGEST_POINTLESS_WAIT: Duration = Duration::from_secs(60);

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
    let waiting = Waiting::begin()?;
    let mut options = Options::decode(environment.get(names::OPTIONS).map_or("", String::as_str))?;
    let site = Site::load()?;
    site.complete(&mut options);
    let is_outermost = environment.remove(names::OUTERMOST).is_some();
    let is_batch = is_outermost && !environment.contains_key("SLURM_STEP_ID");
    let hooks = Hooks::install(&site, &mut environment)?.marked();

    let id = slurm::own_job().context("this is not a Slurm job")?;
    if is_outermost {
        let job = Job::show(&id.to_string())?;
        let folder = options
            .log_dir
            .as_ref()
            .map_or_else(|| job.default_log_dir(), |folder| crate::log_dir(folder, id));
        environment.insert(names::LOG_DIR.into(), text::from_os(folder));
        if is_batch {
            batch::set_variables(&job, &options, &site, &mut environment)?;
        }
    }
    let folder = environment.get(names::LOG_DIR).map(|folder| env::path(folder));
    let ending =
        Script { words, environment, options, name: None, is_batch }.run(waiting, hooks)?;
    let served_in_a_step =
        || folder.is_some_and(|folder| record::paths(id, &folder).next().is_some());
    if is_outermost
        && !ending.caught
        && !served_in_a_step()
        && (is_batch || env::get("SLURM_JOB_NUM_NODES").as_deref() != Some("1"))
    {
        say(
            "WARNING: the job had --vllm options, but no `vllm serve` was taken over, so GPUs that were added for it sat idle.\n  \
             If it starts one, write `slurm-vllm serve -- vllm serve …`. If it only uses the DP_* variables, all is well.",
        );
    }
    ending.pass_on()
}

/// `slurm-vllm serve --model M -- COMMAND`: the same, with no plugin.
pub fn run_with_service(options: Options, name: Option<String>, words: &[String]) -> Result<i32> {
    let waiting = Waiting::begin()?;
    let mut environment = env::current();
    let hooks = Hooks::install(&Site::load()?, &mut environment)?.marked();
    Script { words, environment, options, name, is_batch: false }.run(waiting, hooks)?.pass_on()
}

struct Script<'a> {
    words: &'a [String],
    environment: Environment,
    options: Options,
    name: Option<String>,
    is_batch: bool,
}

struct Ending {
    status: ExitStatus,
    caught: bool,
}

impl Ending {
    fn pass_on(self) -> Result<i32> {
        match self.status.signal().and_then(|number| Signal::try_from(number).ok()) {
            Some(signal) => raw::die_of(signal),
            None => Ok(os::shell_status(self.status)),
        }
    }
}

impl Script<'_> {
    fn run(mut self, mut waiting: Waiting, hooks: Hooks) -> Result<Ending> {
        waiting.listen(&hooks.path().join(notes::SOCKET))?;
        let mut service = None;
        if self.options.starts_first() {
            let pid = self.start_service()?;
            match waiting.until_ready(pid) {
                Ok(variables) => self.add_variables(variables)?,
                Err(status) => return Ok(Ending { status, caught: true }),
            }
            service = Some(pid);
        }
        let started = self.start_script();
        let patience = self
            .options
            .timeout
            .map_or(LONGEST_POINTLESS_WAIT, |timeout| timeout.min(LONGEST_POINTLESS_WAIT));
        let status = match started {
            Ok(script) => {
                waiting.until_script_ends(script, service, self.is_batch.then_some(patience))
            }
            Err(error) => {
                say(&format!("error: cannot run {}: {error}", self.words[0]));
                ExitStatus::from_raw(if error.kind() == std::io::ErrorKind::NotFound {
                    127 << 8
                } else {
                    126 << 8
                })
            }
        };
        let caught = waiting.stop_services();
        if self.is_batch {
            waiting.end_leftovers();
        }
        Ok(Ending { status, caught })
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
        raw::start_with_signals(command.arg0(name).stdin(std::process::Stdio::null()), &[]);
        Ok(Pid::from_raw(command.spawn().context("cannot start the service")?.id() as i32))
    }

    fn add_variables(&mut self, variables: Vec<(String, String)>) -> Result<()> {
        let environment = &mut self.environment;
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

    fn start_script(&self) -> std::io::Result<Pid> {
        // As Slurm does, try the working directory after PATH.
        let program = &self.words[0];
        let search =
            format!("{}:.", self.environment.get("PATH").map_or("/usr/bin:/bin", String::as_str));
        let found = env::which(program, Some(&search)).map_or(program.clone(), text::from_os);
        let mut command = env::command(&[&[found], &self.words[1..]].concat(), &self.environment);
        raw::start_with_signals(command.arg0(text::to_os(program)), &[]);
        Ok(Pid::from_raw(command.spawn()?.id() as i32))
    }
}

/// The supervisor of what starts first, as the wrapper runs it.
pub fn run_first(name: Option<String>) -> Result<i32> {
    let mut options = Options::decode(&env::get(names::OPTIONS).unwrap_or_default())?;
    Site::load()?.complete(&mut options);
    crate::supervisor::serve(crate::call::Call::from_options(&options, &[])?, options, name)
}
