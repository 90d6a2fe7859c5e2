//! Sizes a job for the plugin, then becomes the Slurm command again with the added flags, so that
//! Slurm's own checks and the site's filters see the final request.

mod partitions;
mod script;

use crate::host::hooks::Hooks;
use crate::host::os::{self, env};
use crate::host::site::Site;
use crate::host::{log, say};
use crate::invocation::call::Call;
use crate::invocation::model;
use anyhow::{Context, Result, bail, ensure};
use slurm_vllm_model::Location;
use slurm_vllm_plan::command_line::{self, CommandLine};
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::service::Workload;
use slurm_vllm_plan::sizing::{self, Ask, Hints, Sized, Surroundings};
use slurm_vllm_plan::slurm::records::Partition;
use slurm_vllm_plan::slurm::{CONTAINER, HETEROGENEOUS, uses_container};
use slurm_vllm_plan::{names, text};
use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use tracing::debug;

/// The most that is read of a script's child scripts and configuration files.
const MAX_FILE: u64 = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Client {
    Sbatch,
    Salloc,
    Srun,
}

impl std::str::FromStr for Client {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "sbatch" => Ok(Self::Sbatch),
            "salloc" => Ok(Self::Salloc),
            "srun" => Ok(Self::Srun),
            _ => bail!("give sbatch, salloc or srun"),
        }
    }
}

/// A Slurm command that the plugin has interrupted.
pub struct Submission {
    pub client: Client,
    /// The path of the command's executable.
    pub program: String,
    /// The first word of its command line.
    pub name: String,
    pub arguments: Vec<String>,
    /// How many words Slurm took for options, before the script or the command.
    pub option_words: usize,
    /// Slurm's options as it has read them, from the command line, the script and the environment.
    pub slurm_options: BTreeMap<String, String>,
    /// Whether this Slurm keeps those from plugins.
    pub are_options_hidden: bool,
    pub options: Options,
}

/// Returns only with an error.
pub fn run(mut submission: Submission) -> Result<i32> {
    let site = Site::load()?;
    site.complete(&mut submission.options);
    let line = command_line::scan(&submission.arguments, Some(submission.option_words));
    let (_, operands) = submission.flags_and_operands(&line);
    let script = match submission.client {
        Client::Sbatch => script::read(&line, operands)?,
        Client::Salloc | Client::Srun => shell_words::join(operands),
    };
    debug!(
        "sizing for {:?}, whose script or command has {} bytes",
        submission.client,
        script.len()
    );
    submission.refuse_unsupported(&line, &script)?;
    let sized = submission.size(&line, &script, &site)?;
    log::flush();
    sized.summary.iter().for_each(|summary| say(summary));
    sized.warnings.iter().for_each(|warning| say(&format!("warning: {warning}")));
    submission.run_again(sized, &site)
}

impl Submission {
    fn flags_and_operands(&self, line: &CommandLine) -> (&[String], &[String]) {
        self.arguments.split_at(line.operand.unwrap_or(self.arguments.len()))
    }

    fn slurm_option(&self, name: &str) -> Option<&str> {
        self.slurm_options.get(name).map(String::as_str)
    }

    /// The folder of Slurm's commands.
    fn slurm_bin(&self) -> String {
        env::path(&self.program).parent().map(text::from_os).unwrap_or_default()
    }

    /// The job's working directory.
    fn folder(&self) -> PathBuf {
        let here = std::env::current_dir().unwrap_or_default();
        self.slurm_option("chdir").map_or(here.clone(), |folder| here.join(env::path(folder)))
    }

    fn refuse_unsupported(&self, line: &CommandLine, script: &str) -> Result<()> {
        let (flags, operands) = self.flags_and_operands(line);
        let is_heterogeneous = match self.client {
            Client::Sbatch => {
                operands.first().is_some_and(|word| word == ":")
                    || script::has_directive(script, &["hetjob", "packjob"])
            }
            Client::Salloc | Client::Srun => operands.iter().any(|word| word == ":"),
        };
        ensure!(!is_heterogeneous, HETEROGENEOUS);
        let has_tasks = |name: &str| line.typed.get(name).is_some_and(|tasks| tasks != "1");
        match self.client {
            Client::Sbatch => {
                let is_in_container = uses_container(flags, env::get)
                    || self.slurm_option("container").is_some()
                    || script::has_directive(script, &["--container-image", "--container-name"]);
                ensure!(!is_in_container, CONTAINER);
            }
            Client::Salloc => ensure!(
                !self.options.starts_first(),
                "salloc has no script to start a service for; in its shell, run `slurm-vllm serve --model MODEL -- COMMAND`"
            ),
            Client::Srun => ensure!(
                !self.options.starts_first()
                    || !(has_tasks("ntasks") || has_tasks("ntasks-per-node")),
                "a service that starts first runs its command once; use sbatch, and call srun from the script"
            ),
        }
        Ok(())
    }

    fn read_hints(&self, line: &CommandLine, script: &str) -> Hints {
        let mut variables = Surroundings::exported(env::current(), self.slurm_option("export"));
        let here = std::env::current_dir().unwrap_or_default();
        variables.insert("SLURM_SUBMIT_DIR".into(), text::from_os(&here));
        let (_, operands) = self.flags_and_operands(line);
        let surroundings = Surroundings {
            folder: text::from_os(self.folder()),
            variables,
            arguments: operands.iter().skip(1).cloned().collect(),
            read: &|path| {
                Some(text::from_bytes(&os::read_limited(&env::path(path), MAX_FILE).ok()?))
            },
        };
        Hints::read_in(script, &self.options, &surroundings)
    }

    fn log_request(&self, hints: &Hints) {
        // `--export` may give a variable's value, and that may be a key.
        let asked = || self.slurm_options.iter().filter(|(name, _)| *name != "export");
        debug!("Slurm's options: {:?}", BTreeMap::from_iter(asked()));
        debug!("{}", hints.describe(&self.options));
    }

    fn size(&self, line: &CommandLine, script: &str, site: &Site) -> Result<Sized> {
        let (options, policy) = (&self.options, site.policy());
        let hints = self.read_hints(line, script);
        self.log_request(&hints);
        let mut ask = Ask::new(&self.slurm_options, &line.typed)?;
        ask.is_interactive = self.client != Client::Sbatch;
        let is_for_another_cluster = self.slurm_option("clusters").is_some();
        let seen = if self.are_options_hidden {
            Err("this Slurm does not show a plugin the job's options".into())
        } else if is_for_another_cluster {
            Err("it is for another cluster".into())
        } else {
            partitions::find(&ask, site, &self.slurm_bin())?
        };
        match &seen {
            Ok(partitions) => {
                partitions.iter().for_each(|one| debug!("{}", partitions::describe(one)))
            }
            Err(cause) => debug!("the nodes are not known: {cause}"),
        }
        debug!("the site's settings: {policy:?}");
        let sized = match &seen {
            Ok(partitions) => sizing::size(options, &hints, &ask, partitions, policy)?,
            Err(cause) => sizing::unsized_job(options, &hints, &ask, policy, cause),
        };
        match &sized.flags[..] {
            [] => debug!("adding no flags"),
            flags => debug!("adding {}", flags.join(" ")),
        }
        // Another cluster has files of its own.
        if !is_for_another_cluster {
            let memory = |partition: &Partition| site.partitions.get(&partition.name)?.gpu_memory;
            check_model(options, &self.folder(), seen.iter().flatten().filter_map(memory).max())?;
        }
        Ok(sized)
    }

    /// Becomes the Slurm command, with the flags that sizing has added.
    fn run_again(&self, sized: Sized, site: &Site) -> Result<i32> {
        let mut environment = env::current();
        environment.insert(names::SIZED.into(), std::process::id().to_string());
        environment.insert(names::SLURM_BIN.into(), self.slurm_bin());
        if let (Some(shape), Client::Sbatch) = (sized.script_shape, self.client) {
            environment.insert(names::SCRIPT_SHAPE.into(), shape.to_string());
        }
        let filled_cpus = sized.flags.iter().find_map(|flag| flag.strip_prefix("--cpus-per-task="));
        if let (Some(cpus), None) = (filled_cpus, self.slurm_option("cpus-per-task")) {
            environment.insert(names::FILLED_CPUS.into(), cpus.into());
        }
        if self.client == Client::Salloc {
            // Its shell runs on this host, where no wrapper installs the hooks. The plugin removes
            // them when salloc ends.
            std::mem::forget(Hooks::install(site, &mut environment)?);
        } else {
            environment.remove(names::OPTIONS);
        }
        let words = [std::slice::from_ref(&self.program), &sized.flags, &self.arguments].concat();
        let error = env::command(&words, &environment).arg0(text::to_os(&self.name)).exec();
        Err(error).with_context(|| format!("cannot run {}", self.program))
    }
}

/// Only a managed service's model is known before the job runs.
fn check_model(options: &Options, folder: &Path, gpu_memory_bytes: Option<u64>) -> Result<()> {
    let Some(name) = &options.model else {
        return Ok(());
    };
    let mut call = match Call::from_options(options, &[]) {
        Ok(call) => call,
        Err(error) => {
            say(&format!("warning: {error:#}"));
            return Ok(());
        }
    };
    call.cwd = folder.into();
    let Workload::Server(request) = call.workload(options)? else { return Ok(()) };
    // The job puts its own numbers in.
    if ["%a", "%A", "%j"].iter().any(|pattern| name.contains(pattern)) {
        return Ok(());
    }
    let location = model::locate(&call);
    if let Location::Missing(reason) = &location {
        // The compute nodes may have storage that this host does not.
        let parent_is_here = call.host_path(name).parent().is_some_and(|parent| parent.exists());
        ensure!(model::is_path(name) && !parent_is_here, "{reason}");
        say(&format!("warning: {reason} (unless only the compute nodes have it)"));
    }
    if let Some(found) = model::read(&call, &location) {
        model::check_unplanned(&found, &request, gpu_memory_bytes)?
            .iter()
            .for_each(|warning| say(warning));
    }
    Ok(())
}
