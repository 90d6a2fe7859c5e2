//! A server's command as it was called: its words, its environment and its configuration file.

use super::container::stub::Stub;
use super::container::{Container, Origin};
use crate::host::os::{self, env, mounts};
use anyhow::{Context, Result, bail, ensure};
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::runtime::Start;
use slurm_vllm_plan::service::{RayCluster, Request, Workload};
use slurm_vllm_plan::sizing::Foreseen;
use slurm_vllm_plan::vllm::command::ServerCommand;
use slurm_vllm_plan::vllm::config::{self, Config};
use slurm_vllm_plan::vllm::flags::Flags;
use slurm_vllm_plan::{names, text};
use std::path::PathBuf;
use std::process::Stdio;

#[derive(Clone)]
pub struct Call {
    /// Without the words that start its container.
    pub server: ServerCommand,
    pub flags: Flags,
    /// The server's, without the hooks and the variables through which our own parts talk.
    pub env: env::Environment,
    /// On the host. A container has a directory of its own.
    pub cwd: PathBuf,
    pub container: Option<Container>,
}

fn without_ours(mut environment: env::Environment) -> env::Environment {
    env::remove_hooks(&mut environment);
    let is_private =
        |name: &str| names::belongs_to_one_job(name) && !names::TASK_VARIABLES.contains(&name);
    environment.retain(|name, _| !is_private(name));
    environment
}

impl Call {
    pub fn new(server: ServerCommand) -> Result<Self> {
        Self::without_config(server)?.with_config()
    }

    /// The call that `stub` has made in the container of `origin`.
    pub fn in_container(
        server: ServerCommand,
        stub: &mut Stub,
        mut origin: Origin,
    ) -> Result<Self> {
        origin.env = without_ours(origin.env);
        let (flags, cwd) = (Flags::parse(&server.args), env::path(&origin.cwd));
        let (env, container) = (without_ours(stub.hello.env.clone()), stub.container(origin)?);
        Self { server, flags, env, cwd, container: Some(container) }.with_config()
    }

    fn with_config(mut self) -> Result<Self> {
        if let Some(path) = self.flags.config_path().map(String::from) {
            let text = self
                .read(&path)
                .with_context(|| format!("cannot read {path}, which --config names"))?;
            self.flags.set_config(Config::parse(&path, &text::from_bytes(&text))?);
        }
        Ok(self)
    }

    /// The call that a script will make, as far as its text shows.
    pub fn foreseen(server: &Foreseen) -> Result<Self> {
        let mut call = Self::without_config(server.command.clone())?;
        call.flags.set_config(server.config.clone().unwrap_or_default());
        let search = server.search_path.iter().map(String::as_str).chain(call.variable("PATH"));
        call.env.insert("PATH".into(), Vec::from_iter(search).join(":"));
        let folder = server.folder.as_deref().map(env::path).filter(|folder| folder.is_dir());
        call.cwd = folder.unwrap_or(call.cwd);
        Ok(call)
    }

    fn without_config(mut server: ServerCommand) -> Result<Self> {
        let env = without_ours(env::current());
        let cwd = std::env::current_dir()
            .context("the working directory is gone; change to one that exists")?;
        let container = Start::find(&server.runner).map(|(at, start)| {
            let words = Vec::from_iter(server.runner.drain(..at + start.command).skip(at));
            Container::previewed(Origin::here(&words, env.clone()), start)
        });
        Ok(Self { flags: Flags::parse(&server.args), server, env, cwd, container })
    }

    /// The command after `--`, or the one that the `model` or `ray` option stands for.
    pub fn from_options(options: &Options, words: &[String]) -> Result<Self> {
        if options.starts_first() {
            return Self::new(first_server(options));
        }
        // What a container does with its words shows only when it runs.
        let in_shell = || {
            let (at, start) = Start::find(words)?;
            let server = ServerCommand::recognise(&shell_words::split(words.last()?).ok()?)?;
            Some(ServerCommand { runner: words[..at + start.command].to_vec(), ..server })
        };
        let server =
            ServerCommand::recognise(words).or_else(|| ServerCommand::guess_in_image(words));
        let Some(server) = server.or_else(in_shell) else {
            bail!(
                "no server to start; end the command with `-- vllm serve MODEL …`, or give {}",
                options.flag("model")
            );
        };
        Self::new(server)
    }

    pub fn workload(&self, options: &Options) -> Result<Workload> {
        if options.ray {
            let cluster =
                RayCluster { runner: self.server.runner.clone(), options: options.clone() };
            return Ok(Workload::Ray(Box::new(cluster)));
        }
        let mut request = Request::new(self.server.clone(), self.flags.clone(), options)?;
        // A server that the options leave out still runs on the same network.
        request.options.iface = request.options.iface.take().or(options.iface.clone());
        Ok(Workload::Server(Box::new(request)))
    }

    /// Refuses a container of which the nodes cannot run copies.
    pub fn check_container(&self, options: &Options) -> Result<()> {
        let Some(container) = &self.container else { return Ok(()) };
        container.start.check_understood()?;
        if let Some(path) = self.flags.value("uds") {
            ensure!(
                !mounts::is_containers_own(&container.host_path(path)),
                "--uds names {path}, which only the script's own {} container can see; put it in a folder that the container binds",
                container.start.name()
            );
        }
        let needs_port =
            !self.flags.has("uds") && !options.starts_first() && !self.server.verb.is_offline();
        ensure!(
            !(container.has_private_network() && needs_port && self.published().is_none()),
            "the server's {} container has a private network, in which nothing outside can serve; {}",
            container.start.name(),
            container.start.runtime.network_fix()
        );
        Ok(())
    }

    /// The host's address and port that lead to the server's, in a container's private network.
    pub fn published(&self) -> Option<(Option<String>, u16)> {
        self.container.as_ref()?.published(self.flags.port()?)
    }

    /// They win over those before them.
    pub fn add_arguments(&mut self, words: &[&str]) {
        self.server.args.extend(words.iter().map(|word| word.to_string()));
        self.flags = self.flags.of_other(&self.server.args);
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.env.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// The script's variables outside any container.
    pub fn host_env(&self) -> &env::Environment {
        self.container.as_ref().map_or(&self.env, |container| &container.origin.env)
    }

    /// A variable as the server will see it, which may be through `env NAME=VALUE`.
    pub fn server_variable(&self, name: &str) -> Option<&str> {
        let by_option = self.container.iter().filter(|it| it.running.is_none());
        let by_option =
            by_option.flat_map(|it| it.start.values("env")).flat_map(|it| it.split(','));
        let words = by_option.chain(self.server.runner.iter().map(String::as_str));
        let assigned = words.filter_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        assigned.last().or(self.variable(name))
    }

    /// The keys that the server accepts.
    pub fn keys(&self) -> Vec<String> {
        match self.flags.values("api-key") {
            Some(keys) => keys.iter().filter(|key| !key.is_empty()).cloned().collect(),
            None => self.server_variable("VLLM_API_KEY").map(String::from).into_iter().collect(),
        }
    }

    pub fn secrets(&self) -> Vec<String> {
        let variables = ["VLLM_API_KEY", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"];
        let values = variables
            .into_iter()
            .flat_map(|name| [self.variable(name), self.server_variable(name)])
            .flatten();
        values.map(String::from).chain(self.flags.secrets()).collect()
    }

    /// Where a path that the server is given lies on the host.
    pub fn host_path(&self, path: &str) -> PathBuf {
        match &self.container {
            Some(container) => container.host_path(path),
            None => self.cwd.join(env::path(path)).components().collect(),
        }
    }

    /// A command that runs where the server would: behind its runner, with its environment.
    pub fn beside_server(&self, words: &[String]) -> std::process::Command {
        let words = [&self.server.runner[..], words].concat();
        let (words, environment) = match &self.container {
            None => (words, self.env.clone()),
            Some(Container { running: Some(running), cwd, .. }) => {
                running.door.command(&words, &self.env, &text::from_os(cwd))
            }
            Some(Container { start, .. }) => {
                (start.runtime.copy(start, &[], &words), self.env.clone())
            }
        };
        let mut command = env::command(&words, &environment);
        command.stdin(Stdio::null());
        command
    }

    fn read(&self, path: &str) -> Result<Vec<u8>> {
        let on_host = os::read_limited(&self.host_path(path), config::MAX_BYTES);
        if on_host.is_err() && self.container.as_ref().is_some_and(|it| it.running.is_none()) {
            let limit = config::MAX_BYTES.to_string();
            let output =
                self.beside_server(&["head", "-c", &limit, path].map(String::from)).output()?;
            if output.status.success() {
                return Ok(output.stdout);
            }
        }
        Ok(on_host?)
    }
}

/// The server that the `model` or `ray` option stands for.
pub fn first_server(options: &Options) -> ServerCommand {
    let mut words =
        options.command.clone().filter(|words| !words.is_empty()).unwrap_or(vec!["vllm".into()]);
    words.extend((words.last().is_none_or(|last| last != "serve")).then(|| "serve".into()));
    let mut server = ServerCommand::recognise(&words).unwrap_or_else(|| {
        // A site's wrapper for vllm may have any name.
        let (runner, entry) = words.split_at(words.len().saturating_sub(2));
        let (runner, entry) = (runner.to_vec(), entry[..1].to_vec());
        ServerCommand { runner, entry, ..ServerCommand::plain(Vec::new()) }
    });
    server.args = options.model.iter().chain(options.args.iter().flatten()).cloned().collect();
    server
}
