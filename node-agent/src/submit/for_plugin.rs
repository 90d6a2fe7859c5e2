//! Sizes a job for the plugin, then becomes the Slurm command again with the added flags.

use super::request::{Request, SiteCommand};
use super::submission::Submission;
use super::{front_end, script};
use crate::host::hooks::Hooks;
use crate::host::os::{self, env};
use crate::host::site::Site;
use anyhow::{Context, Result};
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::submission::command_line::{self, Boundary, CommandLine};
use slurm_vllm_plan::submission::{Client, container};
use slurm_vllm_plan::{names, text};
use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;

/// A Slurm command that the plugin has interrupted.
pub struct Interrupted {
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

impl Interrupted {
    /// Returns only with an error.
    pub fn resume(mut self) -> Result<i32> {
        let site = Site::load()?;
        let (client, arguments) = (self.client, &self.arguments);
        let line = command_line::scan(client, arguments, Boundary::Known(self.option_words));
        let script = match client {
            Client::Sbatch => script::read_again(&line, arguments)?,
            Client::Salloc | Client::Srun => String::new(),
        };
        let mut environment = env::current();
        let directives = Request::directives_of(&line, &script).line;
        if client == Client::Sbatch
            && container::start_of(&[&directives, &line], &environment).is_some()
        {
            return self.with_container(line, script);
        }
        site.complete(&mut self.options);
        let submission = Submission {
            client,
            arguments,
            line: &line,
            script: &script,
            slurm_options: &self.slurm_options,
            are_options_hidden: self.are_options_hidden,
            slurm_bin: env::path(&self.program).parent().map(text::from_os).unwrap_or_default(),
            options: self.options,
            site: &site,
        };
        submission.refuse_unsupported()?;
        let flags = submission.grow(&submission.partitions()?, &mut environment)?;
        environment.insert(names::SIZED.into(), std::process::id().to_string());
        if client == Client::Salloc {
            // Its shell runs on this host, where no wrapper installs the hooks.
            Hooks::install(os::own_path()?, &site, &mut environment)?.leave_to_successor()?;
        } else {
            environment.remove(names::OPTIONS);
        }
        let words = [std::slice::from_ref(&self.program), &flags, arguments].concat();
        let error = env::command(&words, &environment).arg0(text::to_os(&self.name)).exec();
        Err(error).with_context(|| format!("cannot run {}", self.program))
    }

    /// The plugin's part on the node might run inside the script's container. So such a job is
    /// submitted as it would be without the plugin.
    fn with_container(&self, line: CommandLine, mut script: String) -> Result<i32> {
        if line.has("wrap") {
            script = script::read_first(&line, &self.arguments)?;
        }
        let mut environment = env::current();
        environment.remove(names::OPTIONS);
        let request = Request::new(self.client, &self.arguments, line, script, &environment)?;
        let words = front_end::new_job(&request.with(self.options.clone()), &mut environment)?;
        SiteCommand::find(self.client, Some(env::path(&self.program)))?
            .run(&words, Some(&environment))
    }
}
