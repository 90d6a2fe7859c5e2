//! Starts the script, and the service that is to be there before it.

use super::witness::ScriptGroup;
use crate::host::os::env::{self, Environment};
use crate::host::os::raw;
use crate::host::say;
use anyhow::{Context, Result};
use nix::unistd::Pid;
use slurm_vllm_control::ending::Exit;
use slurm_vllm_plan::names;
use slurm_vllm_plan::network::bypass_proxy;
use slurm_vllm_plan::options::Options;
use std::os::unix::process::CommandExt;

pub struct Script {
    pub words: Vec<String>,
    pub environment: Environment,
    pub options: Options,
    /// The name that the user gave the managed service.
    pub service_name: Option<String>,
}

impl Script {
    /// `environment` is the script's, outside any container.
    pub fn start_service(&self, mut environment: Environment) -> Result<Pid> {
        // The options may hold a key, so they stay out of the command line.
        environment.insert(names::OPTIONS.into(), self.options.encode());
        let words: Vec<String> = ["/proc/self/exe".into(), "first".into()]
            .into_iter()
            .chain(self.service_name.clone())
            .collect();
        let mut command = env::command(&words, &environment);
        // A script's `pkill -f vllm` is meant for servers, and not for their Ray.
        let name = if self.options.ray { "slurm-ray" } else { "slurm-vllm" };
        raw::start_with_signals(command.arg0(name).stdin(std::process::Stdio::null()));
        Ok(Pid::from_raw(command.spawn().context("cannot start the service")?.id() as i32))
    }

    /// Gives the script what it needs to reach the managed service or the Ray cluster.
    pub fn add_variables(&mut self, variables: Vec<(String, String)>) -> Result<()> {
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

    /// The error is the status that a shell has for a command that it cannot run.
    pub fn start(&self, group: ScriptGroup) -> Result<Pid, Exit> {
        let program = &self.words[0];
        let mut command = env::task_command(&self.words, &self.environment);
        raw::start_with_signals(&mut command);
        if group == ScriptGroup::Own {
            command.process_group(0);
        }
        command.spawn().map(|child| Pid::from_raw(child.id() as i32)).map_err(|error| {
            say(&format!("error: cannot run {program}: {error}"));
            Exit::Status(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 })
        })
    }
}
