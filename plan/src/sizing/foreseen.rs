//! A script's servers as commands that can be planned before the job runs.

use super::hints::{Hints, Server};
use super::script::is_known;
use crate::runtime;
use crate::text::base_name;
use crate::vllm::command::{ServerCommand, Verb};
use crate::vllm::config::Config;

/// Stands for a model whose name the script computes.
const MODEL: &str = "MODEL";
/// Programs that start a server in an environment of their own.
const OWN_ENVIRONMENT: [&str; 7] = ["conda", "mamba", "micromamba", "uv", "uvx", "pixi", "poetry"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Foreseen {
    /// Of what runs it, only a container is kept: `srun` or `nohup` would do something.
    pub command: ServerCommand,
    /// Whether that command leads to the vLLM which the script will run.
    pub is_exact: bool,
    /// The flags that are left out, since only the running script knows their values.
    pub computed: Vec<String>,
    pub config: Option<Config>,
    pub folder: Option<String>,
    pub search_path: Option<String>,
    /// Its GPUs, and those of the script's other programs.
    pub pin: Option<Vec<u32>>,
    pub claimed: Vec<u32>,
}

impl Hints {
    /// `script_gpus` are the GPUs a node that the script asked for.
    pub fn foresee(&self, script_gpus: Option<u32>) -> Vec<Foreseen> {
        let foresee = |server: &Server| {
            let (mut args, computed) = known_words(&server.args);
            args.extend(server.assumed_sizes(script_gpus));
            let found = server.command.clone().and_then(runnable);
            let verb = server.command.as_ref().map_or(Verb::Serve, |command| command.verb);
            let plain = || ServerCommand { verb, ..ServerCommand::plain(Vec::new()) };
            Foreseen {
                is_exact: found.is_some(),
                command: ServerCommand { args, ..found.unwrap_or_else(plain) },
                computed,
                config: server.config.clone(),
                folder: server.folder.clone(),
                search_path: server.search_path.clone(),
                pin: server.pin.clone(),
                claimed: self.claimed.iter().copied().collect(),
            }
        };
        self.servers.iter().map(foresee).collect()
    }
}

fn runnable(mut command: ServerCommand) -> Option<ServerCommand> {
    let container = command.runner.iter().position(|word| runtime::is_program(word));
    let dropped = Vec::from_iter(command.runner.drain(..container.unwrap_or(command.runner.len())));
    let mut kept = command.runner.iter().chain(&command.python).chain(&command.entry);
    let is_elsewhere = dropped.iter().any(|word| OWN_ENVIRONMENT.contains(&base_name(word)));
    (!is_elsewhere && kept.all(|word| is_known(word))).then_some(command)
}

/// The words without the flags that have an unknown value, and the names of those.
fn known_words(args: &[String]) -> (Vec<String>, Vec<String>) {
    let (mut kept, mut computed) = (Vec::new(), Vec::new());
    for group in args.chunk_by(|_, next| !next.starts_with('-')) {
        let flag = group[0].split('=').next().unwrap_or_default();
        if group.iter().all(|word| is_known(word)) {
            kept.extend_from_slice(group);
        } else if !flag.starts_with('-') {
            kept.push(if is_known(&group[0]) { group[0].clone() } else { MODEL.into() });
        } else if flag == "--model" {
            kept.extend([flag.into(), MODEL.into()]);
        } else if is_known(flag) {
            computed.push(flag.into());
        }
    }
    (kept, computed)
}
