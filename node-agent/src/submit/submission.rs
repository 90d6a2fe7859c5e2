//! A new job with our options, and its size.

use crate::host::os::env::Environment;
use crate::host::os::{self, env};
use crate::host::site::Site;
use crate::host::{log, partitions, say};
use crate::invocation::call::Call;
use crate::invocation::model;
use anyhow::{Context, Result, ensure};
use slurm_vllm_model::Location;
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::service::Workload;
use slurm_vllm_plan::sizing::extra::{self, ExtraJob, INHERITED};
use slurm_vllm_plan::sizing::{self, Ask, Hints, Sized, Surroundings};
use slurm_vllm_plan::slurm::records::Partition;
use slurm_vllm_plan::slurm::{HETEROGENEOUS, OCI_CONTAINER};
use slurm_vllm_plan::submission::Client;
use slurm_vllm_plan::submission::command_line::CommandLine;
use slurm_vllm_plan::submission::directives::Directives;
use slurm_vllm_plan::{names, text};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use tracing::debug;

/// The most that is read of a script's child scripts and configuration files.
const MAX_FILE: u64 = 1 << 20;

pub fn read_file(path: &str) -> Option<String> {
    Some(text::from_bytes(&os::read_limited(&env::path(path), MAX_FILE).ok()?))
}

/// A job's working directory, given its `--chdir`.
pub fn working_directory(slurm_options: &BTreeMap<String, String>) -> PathBuf {
    let here = std::env::current_dir().unwrap_or_default();
    slurm_options.get("chdir").map_or(here.clone(), |folder| here.join(env::path(folder)))
}

pub struct Submission<'a> {
    pub client: Client,
    /// The words after the command's name, and what they say.
    pub arguments: &'a [String],
    pub line: &'a CommandLine,
    /// For sbatch, the script's text.
    pub script: &'a str,
    /// Slurm's options, from the command line, the script and the environment.
    pub slurm_options: &'a BTreeMap<String, String>,
    /// Whether this Slurm keeps those from plugins.
    pub are_options_hidden: bool,
    /// The folder of Slurm's commands.
    pub slurm_bin: String,
    pub options: Options,
    pub site: &'a Site,
}

/// The partitions that a job may run in, or why they are not known.
pub type Seen = Result<Vec<Partition>, String>;

impl Submission<'_> {
    fn slurm_option(&self, name: &str) -> Option<&str> {
        self.slurm_options.get(name).map(String::as_str)
    }

    pub fn refuse_unsupported(&self) -> Result<()> {
        let operands = self.line.operands(self.arguments);
        let directives = Directives::read(self.script);
        let is_heterogeneous = match self.client {
            Client::Sbatch => {
                operands.first().is_some_and(|word| word == ":")
                    || ["hetjob", "packjob"].iter().any(|word| directives.has_word(word))
            }
            Client::Salloc | Client::Srun => operands.iter().any(|word| word == ":"),
        };
        ensure!(!is_heterogeneous, HETEROGENEOUS);
        let has_tasks = |name: &str| self.line.typed.get(name).is_some_and(|tasks| tasks != "1");
        match self.client {
            Client::Sbatch => ensure!(self.slurm_option("container").is_none(), OCI_CONTAINER),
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

    pub fn hints(&self) -> Hints {
        let mut variables = Surroundings::exported(env::current(), self.slurm_option("export"));
        let here = std::env::current_dir().unwrap_or_default();
        variables.insert("SLURM_SUBMIT_DIR".into(), text::from_os(&here));
        let operands = self.line.operands(self.arguments);
        let surroundings = Surroundings {
            folder: text::from_os(working_directory(self.slurm_options)),
            variables,
            arguments: operands.iter().skip(1).cloned().collect(),
            read: &read_file,
        };
        let code = match self.client {
            Client::Sbatch => self.script,
            Client::Salloc | Client::Srun => &shell_words::join(operands),
        };
        debug!("sizing for {:?}, whose script or command has {} bytes", self.client, code.len());
        let hints = Hints::read_in(code, &self.options, &surroundings);
        // `--export` and `--wrap` may hold a key.
        let asked = self.slurm_options.iter().filter(|(name, _)| {
            *name != "export"
                && slurm_vllm_plan::submission::in_force::READ.contains(&name.as_str())
        });
        debug!("Slurm's options: {:?}", BTreeMap::from_iter(asked));
        debug!("{}", hints.describe(&self.options));
        hints
    }

    fn ask(&self) -> Result<Ask> {
        let mut ask = Ask::new(self.slurm_options, &self.line.typed)?;
        ask.is_interactive = self.client != Client::Sbatch;
        Ok(ask)
    }

    pub fn partitions(&self) -> Result<Seen> {
        let seen = if self.are_options_hidden {
            Err("this Slurm does not show a plugin the job's options".into())
        } else if self.slurm_option("clusters").is_some() {
            Err("it is for another cluster".into())
        } else {
            partitions::find(&self.ask()?, self.site, &self.slurm_bin)?
        };
        match &seen {
            Ok(all) => all.iter().for_each(|one| debug!("{}", partitions::describe(one))),
            Err(cause) => debug!("the nodes are not known: {cause}"),
        }
        Ok(seen)
    }

    pub fn size(&self, hints: &Hints, seen: &Seen) -> Result<Sized> {
        let (options, ask, policy) = (&self.options, self.ask()?, self.site.policy());
        debug!("the site's settings: {policy:?}");
        self.site.check_range(options)?;
        if options.range().is_some() {
            self.check_extra_jobs(hints, &ask, seen.is_ok()).with_context(|| {
                format!(
                    "the extra jobs' options will not do; correct them with {}",
                    options.flag("extra-jobs")
                )
            })?;
        }
        let sized = match seen {
            Ok(partitions) => sizing::size(options, hints, &ask, partitions, policy)?,
            Err(cause) => sizing::unsized_job(options, hints, &ask, policy, cause),
        };
        match &sized.flags[..] {
            [] => debug!("adding no flags"),
            flags => debug!("adding {}", flags.join(" ")),
        }
        // Another cluster has files of its own.
        if self.slurm_option("clusters").is_none() {
            let memory = |it: &Partition| self.site.partitions.get(&it.name)?.gpu_memory;
            let memory = seen.iter().flatten().filter_map(memory).max();
            check_model(options, &working_directory(self.slurm_options), memory)?;
        }
        Ok(sized)
    }

    /// The service checks them again when it starts, which may be days from now.
    fn check_extra_jobs(&self, hints: &Hints, ask: &Ask, sees_nodes: bool) -> Result<()> {
        let given =
            |(name, _, _): (&'static str, _, _)| Some((name, self.slurm_option(name)?.to_owned()));
        let home = INHERITED.into_iter().filter_map(given).collect();
        let job = ExtraJob::new(&self.options, &home, ask.gpu_kind(), read_file)?;
        if !sees_nodes {
            return Ok(());
        }
        let seen = partitions::find(&job.ask, self.site, &self.slurm_bin)?;
        Ok(job.sized(extra::shape(&self.options, hints, ask), seen.as_deref().ok()).map(drop)?)
    }

    /// Sizes the job, tells the user, and leaves in `environment` what the job must know of that.
    /// Returns the flags to put first on the command line.
    pub fn grow(&self, seen: &Seen, environment: &mut Environment) -> Result<Vec<String>> {
        let sized = self.size(&self.hints(), seen)?;
        log::flush();
        sized.summary.iter().for_each(|summary| say(summary));
        sized.warnings.iter().for_each(|warning| say(&format!("warning: {warning}")));
        environment.insert(names::SLURM_BIN.into(), self.slurm_bin.clone());
        if let (Some(shape), Client::Sbatch) = (sized.script_shape, self.client) {
            environment.insert(names::SCRIPT_SHAPE.into(), shape.to_string());
        }
        let filled_cpus = sized.flags.iter().find_map(|flag| flag.strip_prefix("--cpus-per-task="));
        if let (Some(cpus), None) = (filled_cpus, self.slurm_option("cpus-per-task")) {
            environment.insert(names::FILLED_CPUS.into(), cpus.into());
        }
        Ok(sized.flags)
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
