//! A server's command as it was called: its words, its environment and its configuration file.

use crate::host::os::{self, env};
use anyhow::{Context, Result, bail};
use slurm_vllm_plan::options::Options;
use slurm_vllm_plan::runtime::{APPTAINER, container_options, container_parts};
use slurm_vllm_plan::service::{RayCluster, Request, Workload};
use slurm_vllm_plan::sizing::Foreseen;
use slurm_vllm_plan::text;
use slurm_vllm_plan::vllm::command::{self, ServerCommand};
use slurm_vllm_plan::vllm::config::{self, Config};
use slurm_vllm_plan::vllm::flags::Flags;
use std::path::PathBuf;
use std::process::Stdio;

#[derive(Clone)]
pub struct Call {
    pub server: ServerCommand,
    pub flags: Flags,
    /// Without the hooks, and without the variables through which our own parts talk.
    pub env: env::Environment,
    pub cwd: PathBuf,
    /// The text of the container's `--env-file`s.
    env_files: String,
}

impl Call {
    pub fn new(server: ServerCommand) -> Result<Self> {
        let mut call = Self::without_config(server)?;
        if let Some(path) = call.flags.config_path().map(String::from) {
            let text = call
                .read(&path)
                .with_context(|| format!("cannot read {path}, which --config names"))?;
            call.flags.set_config(Config::parse(&path, &text::from_bytes(&text))?);
        }
        Ok(call)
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

    fn without_config(server: ServerCommand) -> Result<Self> {
        let mut environment = env::current();
        env::remove_hooks(&mut environment);
        let is_private = |name: &str| {
            slurm_vllm_plan::names::belongs_to_one_job(name)
                && !slurm_vllm_plan::names::TASK_VARIABLES.contains(&name)
        };
        environment.retain(|name, _| !is_private(name));
        let cwd = std::env::current_dir()
            .context("the working directory is gone; change to one that exists")?;
        let env_files = container_options(&server.runner, &["--env-file"])
            .into_iter()
            .filter_map(|path| os::read_limited(&env::path(path), config::MAX_BYTES).ok())
            .map(|bytes| text::from_bytes(&bytes) + "\n")
            .collect();
        let flags = Flags::parse(&server.args);
        Ok(Self { flags, server, env: environment, cwd, env_files })
    }

    /// The command after `--`, or the one that the `model` or `ray` option stands for.
    pub fn from_options(options: &Options, words: &[String]) -> Result<Self> {
        if !options.starts_first() {
            let words = with_hidden_server_shown(words);
            let Some(server) = ServerCommand::recognise(&words) else {
                bail!(
                    "no server to start; end the command with `-- vllm serve MODEL …`, or give {}",
                    options.flag("model")
                );
            };
            return Self::new(server);
        }
        let mut words = options
            .command
            .clone()
            .filter(|words| !words.is_empty())
            .unwrap_or(vec!["vllm".into()]);
        words.extend((words.last().is_none_or(|last| last != "serve")).then(|| "serve".into()));
        let mut server = ServerCommand::recognise(&words).unwrap_or_else(|| {
            // A site's wrapper for vllm may have any name.
            let (runner, entry) = words.split_at(words.len().saturating_sub(2));
            ServerCommand {
                runner: runner.to_vec(),
                python: Vec::new(),
                entry: entry[..1].to_vec(),
                args: Vec::new(),
            }
        });
        server.args = options.model.iter().chain(options.args.iter().flatten()).cloned().collect();
        Self::new(server)
    }

    pub fn workload(&self, options: &Options) -> Result<Workload> {
        if self.server.runner.iter().any(|word| word.starts_with("instance://")) {
            bail!(
                "an Apptainer instance exists on one node only; name its image instead of instance://…"
            );
        }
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

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.env.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// A variable as the server will see it, inside its container if it has one.
    pub fn server_variable(&self, name: &str) -> Option<&str> {
        let runner = &self.server.runner;
        let by_option = container_options(runner, &["--env"]);
        let in_files = self.env_files.lines().map(|line| line.trim().trim_start_matches("export "));
        let assignments = in_files
            .chain(by_option.into_iter().flat_map(|list| list.split(',')))
            .filter_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
            .map(|value| value.trim_matches(['"', '\'']));
        let command = container_parts(runner).map_or(&runner[..], |(_, image)| &runner[image..]);
        let by_env = command.iter().filter_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        let assigned = assignments.chain(by_env).last();
        let for_container = APPTAINER
            .variable_prefixes
            .iter()
            .find_map(|prefix| self.variable(&format!("{prefix}{name}")));
        let cleaning = ["--cleanenv", "-e", "--containall", "-C", "--compat"];
        let is_clean = !container_options(runner, &cleaning).is_empty();
        match self.server.in_container() {
            true => assigned.or(for_container).or(self.variable(name).filter(|_| !is_clean)),
            false => assigned.or(self.variable(name)),
        }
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

    /// The container's binds, as the host's path and the container's.
    pub fn binds(&self) -> Vec<(String, String)> {
        let runner = &self.server.runner;
        if !self.server.in_container() {
            return Vec::new();
        }
        let lists = container_options(runner, &["-B", "--bind"])
            .into_iter()
            .chain(APPTAINER.bind_variables.into_iter().filter_map(|name| self.variable(name)));
        let bind = |entry: &str| {
            let mut parts = entry.split(':');
            let source = parts.next().filter(|source| !source.is_empty())?;
            Some((source.to_owned(), parts.next().unwrap_or(source).to_owned()))
        };
        let mount = |entry: &str| {
            let field = |names: &[&str]| {
                let mut fields = entry.split(',').filter_map(|field| field.split_once('='));
                fields.find(|(name, _)| names.contains(name)).map(|(_, path)| path.to_owned())
            };
            field(&["source", "src"]).zip(field(&["destination", "dst", "target"]))
        };
        let mounts = container_options(runner, &["--mount"]).into_iter().filter_map(mount);
        lists.flat_map(|list| list.split(',')).filter_map(bind).chain(mounts).collect()
    }

    /// The container's image, if it is a file or a folder on this node.
    pub fn image(&self) -> Option<PathBuf> {
        let (_, image) = container_parts(&self.server.runner)?;
        Some(self.cwd.join(env::path(&self.server.runner[image]))).filter(|path| path.exists())
    }

    /// Where a path that the server is given lies on the host.
    pub fn host_path(&self, path: &str) -> PathBuf {
        let path = env::path(path);
        let bound = self.binds().into_iter().filter_map(|(source, target)| {
            let rest = path.strip_prefix(env::path(&target)).ok()?;
            Some((target.len(), env::path(&source).join(rest)))
        });
        self.cwd.join(bound.max().map_or(path.clone(), |(_, path)| path)).components().collect()
    }

    /// A command that runs where the server would: behind its runner, with its environment.
    pub fn beside_server(&self, words: &[String]) -> std::process::Command {
        let mut command = env::command(&[&self.server.runner[..], words].concat(), &self.env);
        command.stdin(Stdio::null());
        command
    }

    fn read(&self, path: &str) -> Result<Vec<u8>> {
        let on_host = os::read_limited(&self.host_path(path), config::MAX_BYTES);
        if on_host.is_err() && self.server.in_container() {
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

/// `words` with the server spelled out, where an image's run script or a plain `bash -c` hides it.
pub fn with_hidden_server_shown(words: &[String]) -> Vec<String> {
    let Some((verb, image)) =
        container_parts(words).filter(|_| ServerCommand::recognise(words).is_none())
    else {
        return words.to_vec();
    };
    let from_run_script = || {
        let mut environment = env::current();
        env::remove_hooks(&mut environment);
        let inspect =
            [words[0].as_str(), "inspect", "--runscript", &words[image]].map(String::from);
        let output = env::command(&inspect, &environment)
            .stdin(std::process::Stdio::null())
            .output()
            .ok()?;
        let entry = command::server_of_run_script(&text::from_bytes(&output.stdout))?;
        Some(
            [
                &words[..verb],
                &["exec".into()],
                &words[verb + 1..=image],
                &entry,
                &words[image + 1..],
            ]
            .concat(),
        )
    };
    // Inspecting a remote image would download it a second time.
    let may_hide = words[verb] == "run" && !words[image].contains("://");
    command::unwrap_plain_shell(words)
        .or_else(|| may_hide.then(from_run_script).flatten())
        .unwrap_or(words.to_vec())
}
